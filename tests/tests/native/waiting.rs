//! Sleeping, threads, and waits inside waits.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use estafet::{ANY_SOURCE, Communicator, Error, init, wait_all, wait_any, wait_some};
use estafet_tests::{Job, case, noise};

use crate::{SIZES, all_threads_are, await_signal, signal, swap_pids, until};

/// Field case 5. A rank that took itself to have a CPU of its own would spin for an hour.
#[test]
fn crowded_ranks_give_way_without_being_told() {
    Job::of(8)
        .mca("progress_spin_time", "1h")
        .around_job(&["taskset", "-c", "0"])
        .run(|| {
            let world = init().unwrap();
            let mut token = [0usize];
            let rank = world.rank();
            let pair = world.with_context(1);
            for lap in 0..10_000 {
                if (rank, lap) != (0, 0) {
                    world.recv((rank + 7) % 8, 0, &mut token).unwrap();
                }
                assert_eq!(token[0], lap * 8 + rank);
                if (rank, lap) != (7, 9999) {
                    world.send((rank + 1) % 8, 0, &[token[0] + 1]).unwrap();
                }
            }
            let pid = (rank < 2).then(|| swap_pids(&pair));
            if rank == 0 {
                until(|| all_threads_are(pid.unwrap(), 'S'));
                signal(&pair, 1);
            } else if rank == 1 {
                await_signal(&pair, 0);
            }
        })
        .quiet();
}

/// Field case 6.
#[test]
fn an_idle_rank_sleeps_in_receive_and_in_probe_and_wakes() {
    Job::of(2).run_on_each(|| {
        let world = init().unwrap();
        let pid = swap_pids(&world);
        for round in 0..20 {
            if world.rank() == 0 {
                until(|| all_threads_are(pid, 'S'));
                signal(&world, 1);
                await_signal(&world, 1);
                continue;
            }
            if round % 2 == 1 {
                world.probe(0, 99).unwrap();
            }
            await_signal(&world, 0);
            signal(&world, 0);
        }
    });
}

#[test]
fn a_deadline_leaves_requests_pending_and_each_wait_names_those_that_ended() {
    Job::of(2)
        .run(|| {
            let world = init().unwrap();
            if world.rank() == 1 {
                for tag in [2, 0, 1] {
                    await_signal(&world, 0);
                    world.send(0, tag, &[tag]).unwrap();
                }
                return;
            }
            let soon = || Some(Instant::now() + Duration::from_millis(20));
            let receives = [0, 1, 2].map(|tag| world.irecv(1, tag, vec![9u32]).unwrap());
            assert!(matches!(wait_any(&receives, soon()), Err(Error::TimedOut)));
            signal(&world, 1);
            assert_eq!(wait_any(&receives, None).unwrap(), Some(2));
            signal(&world, 1);
            until(|| receives[0].test());
            assert_eq!(wait_some(&receives, None).unwrap(), [0, 2]);
            assert!(matches!(wait_all(&receives, soon()), Err(Error::TimedOut)));
            signal(&world, 1);
            assert_eq!(receives.map(|receive| receive.wait().unwrap().0[0]), [0, 1, 2]);
        })
        .quiet();
}

/// Field case 40, on real threads. The wait-sync's own tests check it under loom.
#[test]
fn every_thread_returns_from_every_kind_of_wait() {
    for (spin_time, background) in [("0us", "0"), ("5ms", "0"), ("0us", "1")] {
        Job::of(2)
            .mca("progress_background", background)
            .mca("progress_spin_time", spin_time)
            .run(|| {
                let world = init().unwrap();
                let lane = |context: u32| {
                    let lane = world.with_context(context);
                    let other = 1 - world.rank();
                    for round in 0..1000 {
                        let len = SIZES[round % 12];
                        let requests = [
                            lane.irecv(other, 0, vec![0; len]).unwrap(),
                            lane.issend(other, 0, noise(round, len)).unwrap(),
                        ];
                        match round % 4 {
                            0 => assert!(wait_any(&requests, None).unwrap().is_some()),
                            1 => assert!(!wait_some(&requests, None).unwrap().is_empty()),
                            2 => wait_all(&requests, None).unwrap(),
                            _ => {}
                        }
                        assert!(requests.into_iter().all(|request| request.wait().unwrap().0 == noise(round, len)));
                    }
                };
                std::thread::scope(|scope| (0..6).for_each(|context| _ = scope.spawn(move || lane(context))));
            })
            .quiet();
    }
}

/// Each callback posts the next, and waits for a message that is sent only after that one has run.
fn nest(world: &Communicator, depth: u32, results: mpsc::Sender<estafet::Result<u32>>) {
    let inner = world.clone();
    world.irecv::<u8>(1, depth, Vec::new()).unwrap().on_completion(move |_| {
        if depth > 1 {
            nest(&inner, depth - 1, results.clone());
        }
        inner.send(1, 0, &[depth - 1]).unwrap();
        results.send(inner.recv::<u8>(1, 100 + depth, &mut []).map(|_| depth)).unwrap();
    });
}

/// Field case 41.
#[test]
fn a_callback_may_wait_to_the_stated_depth_and_fails_at_once_beyond_it() {
    for allowed in [32, 2, 0] {
        Job::of(2)
            .mca("progress_nested_waits", &allowed.to_string())
            .case(allowed)
            .run(|| {
                let world = init().unwrap();
                let allowed = case().parse::<u32>().unwrap();
                let depth = (allowed + 1).min(32);
                if world.rank() == 1 {
                    for tag in (1..=depth).rev() {
                        world.send::<u8>(0, tag, &[]).unwrap();
                        world.recv(0, 0, &mut [0u32]).unwrap();
                    }
                    for tag in 1..=depth {
                        world.send::<u8>(0, 100 + tag, &[]).unwrap();
                    }
                    return (0..2).for_each(|_| signal(&world, 0));
                }
                let (sender, results) = mpsc::channel();
                nest(&world, depth, sender);
                std::thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(|| await_signal(&world, 1))));
                let results: Vec<_> = results.iter().collect();
                assert_eq!(results.len(), depth as usize);
                for (expected, result) in (1..).zip(results) {
                    match result {
                        Ok(level) => assert!(level == expected && depth - level < allowed),
                        Err(error) => assert!(
                            depth > allowed && expected == 1 && error.to_string().contains("progress_nested_waits")
                        ),
                    }
                }
            })
            .quiet();
    }
}

#[test]
fn a_chain_of_callbacks_without_end_starves_no_wait() {
    fn again(world: Communicator, stop: Arc<AtomicBool>) {
        let receive = world.irecv(0, 1, vec![0u8]).unwrap();
        receive.cancel();
        if !stop.load(Relaxed) {
            receive.on_completion(|_| again(world, stop));
        }
    }
    Job::of(1)
        .run(|| {
            let world = init().unwrap();
            let stop = Arc::new(AtomicBool::new(false));
            again(world.clone(), Arc::clone(&stop));
            signal(&world, 0);
            await_signal(&world, 0);
            stop.store(true, Relaxed);
        })
        .quiet();
}

#[test]
fn what_a_last_callback_sends_while_closing_is_delivered() {
    Job::of(2)
        .run(|| {
            let world = init().unwrap();
            if world.rank() == 1 {
                return assert_eq!(world.recv(ANY_SOURCE, 2, &mut vec![0u8; 1 << 20]).unwrap().len, 1 << 20);
            }
            let inner = world.clone();
            world.irecv(0, 1, vec![0u8]).unwrap().on_completion(move |_| drop(inner.isend(1, 2, vec![0u8; 1 << 20])));
        })
        .quiet();
}
