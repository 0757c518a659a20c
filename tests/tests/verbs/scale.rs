//! More peers than queue pairs.

use estafet::{PeerErrorKind, World, init};
use estafet_tests::noise;
use estafet_tests::ranks::{UNNOTICED, assert_lost, await_signal, die, signal};

use crate::job;
use crate::shim::{count, job_on};

/// Every rank sends every other a numbered series of inline, eager and long messages, all at once and with one tag.
fn all_to_all(world: &World, rounds: usize) {
    const LENGTHS: [usize; 6] = [8, 3000, 8, 40_000, 100, 13_000];
    let others = || (1..world.size()).map(|step| (world.rank() + step) % world.size());
    let message = |from: usize, to: usize, number: usize| {
        noise((number << 16) + (from << 8) + to, LENGTHS[number % LENGTHS.len()])
    };
    for numbers in (0..rounds).map(|round| round * LENGTHS.len()..(round + 1) * LENGTHS.len()) {
        let all = || numbers.clone().flat_map(|number| others().map(move |other| (other, number)));
        let sends =
            Vec::from_iter(all().map(|(to, number)| world.isend(to, 0, message(world.rank(), to, number)).unwrap()));
        for (from, number) in all() {
            let expected = message(from, world.rank(), number);
            let mut bytes = vec![0; expected.len()];
            assert_eq!(world.recv(from, 0, &mut bytes).unwrap().len, expected.len());
            assert!(bytes == expected);
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    }
}

fn stay_under_four(rounds: usize) {
    let world = init().unwrap();
    all_to_all(&world, rounds);
    let peers = world.size() - 1;
    world.close().unwrap();
    assert!(count(c"most_queue_pairs") <= 4 && count(c"queue_pairs_made") > peers);
}

#[test]
fn all_to_all_keeps_to_the_limit_that_the_device_gives() {
    job_on("rxe0=mlx5", 8).run(|| stay_under_four(1)).quiet_but_for_delays();
}

mod long {
    use super::*;
    use crate::WAYS_TO_CONNECT;
    use crate::shim::Second;

    #[test]
    fn all_to_all_with_a_limit_of_four_loses_and_reorders_nothing() {
        for (way, has_second) in [(WAYS_TO_CONNECT[0], false), (WAYS_TO_CONNECT[1], false), (WAYS_TO_CONNECT[0], true)]
        {
            let _device = has_second.then(Second::new);
            let job = job_on("", 10).mca("btl_verbs_max_queue_pairs", "4").mca("btl_verbs_cpc_include", way);
            let running = estafet_tests::start(&mut job.command(|| stay_under_four(3)));
            running.within(std::time::Duration::from_secs(600)).finish().quiet_but_for_delays();
        }
    }

    #[test]
    fn a_receive_learns_of_the_death_of_a_peer_whose_link_was_closed_as_idle() {
        let job = job(4).mca("btl_verbs_heartbeat", "1s").mca("btl_verbs_ib_timeout", "15").around_rank(UNNOTICED);
        let body = || {
            let world = init().unwrap();
            if world.rank() > 0 {
                await_signal(&world, 0);
                signal(&world, 0);
                return match world.rank() {
                    1 => (await_signal(&world, 3), die()).1,
                    2 => await_signal(&world, 0),
                    _ => (await_signal(&world, 0), signal(&world, 1), await_signal(&world, 0)).2,
                };
            }
            for other in 1..4 {
                signal(&world, other);
                await_signal(&world, other);
            }
            signal(&world, 3);
            let text = assert_lost(world.recv::<u8>(1, 1, &mut []), 1, PeerErrorKind::Died);
            println!("{text}");
            (2..4).for_each(|other| signal(&world, other));
        };
        // It may have connected again, to see whether that peer lives, just before the death.
        let job = job.mca("btl_verbs_max_queue_pairs", "2").mca("btl_verbs_connect_timeout", "4s");
        assert!((0..5).any(|_| job.clone().run(body).ok().stdout.contains("had been closed as idle")));
    }
}
