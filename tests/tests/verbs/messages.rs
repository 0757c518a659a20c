//! Messages through the Rust API.

use std::time::Duration;

use estafet::init;
use estafet_tests::noise;
use estafet_tests::ranks::{all_threads_are, await_signal, barrier, signal, swap_pids, swap_with_all, until};
use rustix::process::{Pid, Signal, kill_process};

use crate::{WAYS_TO_CONNECT, carrying, job};

#[test]
fn every_size_moves_by_every_protocol() {
    const SIZES: [usize; 9] = [0, 8, 174, 175, 12288, 12289, 100_001, (1 << 20) + 5, 9 << 20];
    for (method, counter) in [("get", "get_bytes"), ("put", "put_bytes"), ("copy", "copy_bytes")] {
        let job = job(2).mca("pml_rendezvous", method).mca("pml_show_counters", "1");
        let body = || {
            let world = init().unwrap();
            for len in SIZES {
                swap_with_all(&world, len);
            }
        };
        let ended = carrying(2 * SIZES.iter().sum::<usize>(), || job.run(body)).quiet();
        assert!(ended.counters(counter).iter().all(|&bytes| bytes > 1 << 20), "{}", ended.stderr);
    }
}

#[test]
fn ranks_that_all_dial_at_once_make_one_link_to_each_other() {
    for way in WAYS_TO_CONNECT {
        job(6)
            .mca("btl_verbs_cpc_include", way)
            .run(|| {
                let world = init().unwrap();
                swap_with_all(&world, 20_000);
                assert_eq!(world.counters().links, 6);
            })
            .quiet();
    }
}

#[test]
fn a_waiting_rank_sleeps_until_its_completion() {
    job(2)
        .run(|| {
            let world = init().unwrap();
            let other = swap_pids(&world);
            for _ in 0..3 {
                if world.rank() == 0 {
                    until(|| (0..20).all(|_| all_threads_are(other, 'S')));
                    signal(&world, 1);
                    await_signal(&world, 1);
                } else {
                    await_signal(&world, 0);
                    signal(&world, 0);
                }
            }
        })
        .quiet();
}

mod long {
    use super::*;

    /// Field case 25. The pause is several times as long as a dead peer takes to be noticed.
    #[test]
    fn senders_wait_for_a_stopped_receiver_with_four_buffers() {
        let job = crate::IMPATIENT.iter().fold(job(4), |job, (name, value)| job.mca(name, value));
        job.mca("btl_verbs_srq_size", "4")
            .mca("btl_verbs_ib_min_rnr_timer", "20")
            .run(|| {
                let world = init().unwrap();
                let len = |n: usize| [8, 3000, 20_000][n % 3];
                let mut pid = [0];
                barrier(&world);
                if world.rank() == 0 {
                    // Rank 1 comes last, since it stops this one.
                    for to in (1..4).rev() {
                        world.send(to, 1, &[std::process::id()]).unwrap();
                    }
                    for (n, from) in (0..200).flat_map(|n| (1..4).map(move |from| (n, from))) {
                        let mut bytes = vec![0; len(n)];
                        world.recv(from, 2, &mut bytes).unwrap();
                        assert!(bytes == noise(n + from, len(n)));
                    }
                    return;
                }
                world.recv(0, 1, &mut pid).unwrap();
                let tell =
                    |signal| (world.rank() == 1).then(|| kill_process(Pid::from_raw(pid[0]).unwrap(), signal).unwrap());
                tell(Signal::STOP);
                let send = |n| world.isend(0, 2, noise(n + world.rank(), len(n))).unwrap();
                let sends: Vec<_> = (0..200).map(send).collect();
                // The senders can still talk to each other.
                let around = |step| (world.rank() + step) % 3 + 1;
                let sent = world.isend(around(0), 3, noise(3, 5000)).unwrap();
                world.recv(around(1), 3, &mut [0u8; 5000]).unwrap();
                sent.wait().unwrap();
                std::thread::sleep(Duration::from_secs(10));
                tell(Signal::CONT);
                for send in sends {
                    drop(send.wait().unwrap());
                }
            })
            .quiet();
    }
}
