//! Queues, credit and closing.

use std::time::{Duration, Instant};

use estafet::{ANY_SOURCE, Request, init, wait_all};
use estafet_tests::{Job, Sandbox, noise};

use crate::{await_signal, signal, swap_with_all, until};

fn peak_memory() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// Field case 29.
#[test]
fn a_flood_that_nobody_receives_yet_takes_bounded_memory() {
    Job::of(2).around_rank(&["prlimit", "--data=268435456"]).run_on_each(|| {
        let world = init().unwrap();
        let before = peak_memory();
        let began = Instant::now();
        while world.rank() == 1 && began.elapsed() < Duration::from_secs(5) {
            assert_eq!(world.iprobe(0, 2).unwrap(), None);
        }
        let mut words = [0u64; 128];
        for n in 0..2_000_000 {
            if world.rank() == 0 {
                world.send(1, 1, &[n; 128]).unwrap();
            } else {
                world.recv(0, 1, &mut words).unwrap();
                assert_eq!(words, [n; 128]);
            }
        }
        assert!(peak_memory() - before < 16 << 20, "memory grew by {}", peak_memory() - before);
        assert!(world.rank() == 1 || world.counters().starved_sends > 0);
    });
}

/// Field case 30.
#[test]
fn with_a_tiny_budget_the_last_of_many_sends_can_be_received_first() {
    Job::of(2).mca("pml_peer_credit", "1k").run_on_each(|| {
        let world = init().unwrap();
        if world.rank() == 0 {
            let sends: Vec<_> = (0..10_000).map(|tag| world.isend(1, tag, noise(tag as usize, 200)).unwrap()).collect();
            return wait_all(&sends, None).unwrap();
        }
        for tag in (0..10_000).rev() {
            let mut bytes = [0; 200];
            world.recv(0, tag, &mut bytes).unwrap();
            assert!(bytes[..] == noise(tag as usize, 200));
        }
    });
}

/// Field case 31.
#[test]
fn deferred_work_finishes_with_the_smallest_pools() {
    let tiny =
        Job::of(3).mca("btl_sm_ring_size", "1k").mca("btl_sm_max_send_size", "256").mca("btl_sm_eager_limit", "256");
    tiny.mca("pml_peer_credit", "500")
        .mca("pml_rendezvous", "copy")
        .run(|| {
            let world = init().unwrap();
            let mut bytes = vec![0; 5000];
            match world.rank() {
                0 => {
                    for n in 0..300 {
                        drop(world.isend(1, 1, noise(n, n * 10)).unwrap());
                    }
                    world.recv(2, 1, &mut bytes).unwrap();
                    assert!(bytes == noise(2, 5000));
                }
                1 => {
                    await_signal(&world, 2);
                    for n in 0..300 {
                        assert!(world.recv(0, 1, &mut bytes).is_ok() && bytes[..n * 10] == noise(n, n * 10))
                    }
                }
                _ => {
                    world.send(0, 1, &noise(2, 5000)).unwrap();
                    signal(&world, 1);
                }
            }
        })
        .quiet();
}

/// Field case 32. The matcher's own tests count what each match costs.
#[test]
fn a_hundred_thousand_tags_match_in_reverse_and_the_oldest_eligible_receive_wins() {
    const DEPTH: u32 = 100_000;
    Job::of(2).run_on_each(|| {
        let world = init().unwrap();
        for unexpected in [false, true] {
            if world.rank() == 0 {
                await_signal(&world, 1);
                let send = |(tag, value)| world.isend(1, 100 + tag, vec![value]).unwrap();
                let repeats = (0..DEPTH).step_by(1000).map(|tag| (tag, !tag));
                let sends: Vec<_> = (0..DEPTH).rev().map(|tag| (tag, tag)).chain(repeats).map(send).collect();
                signal(&world, 1);
                wait_all(&sends, None).unwrap();
                continue;
            }
            let let_them_come = || {
                signal(&world, 0);
                await_signal(&world, 0);
            };
            let early = unexpected.then(let_them_come);
            let post = |from: Option<usize>, tag: u32| world.irecv(from, 100 + tag, vec![0u32]).unwrap();
            let first: Vec<_> =
                (0..DEPTH).map(|tag| post(if tag % 2000 == 0 { ANY_SOURCE } else { Some(0) }, tag)).collect();
            let second: Vec<_> =
                (0..DEPTH).step_by(1000).map(|tag| post((tag % 2000 == 0).then_some(0), tag)).collect();
            early.unwrap_or_else(let_them_come);
            let value = |receive: Request<u32>| receive.wait().unwrap().0[0];
            assert!(first.into_iter().map(value).eq(0..DEPTH));
            assert!(second.into_iter().map(value).eq((0..DEPTH).step_by(1000).map(|tag| !tag)));
        }
    });
}

#[test]
fn eager_sends_complete_while_the_receiver_computes() {
    let scratch = tempfile::tempdir().unwrap();
    Job::of(2)
        .case(scratch.path().join("sent").display())
        .run(|| {
            let world = init().unwrap();
            let flag = std::path::PathBuf::from(estafet_tests::case());
            if world.rank() == 0 {
                for n in 0..500 {
                    world.send(1, 1, &noise(n, 4096)).unwrap();
                }
                return std::fs::write(flag, "").unwrap();
            }
            until(|| flag.exists());
            let mut bytes = [0; 4096];
            for n in 0..500 {
                assert!(world.recv(0, 1, &mut bytes).is_ok() && bytes[..] == noise(n, 4096));
            }
        })
        .quiet();
}

/// Field case 44.
#[test]
fn all_that_is_owed_arrives_after_an_immediate_close() {
    for longest in [8, 1 << 20] {
        Job::of(2).case(longest).run_on_each(|| {
            let world = init().unwrap();
            let longest = estafet_tests::case().parse().unwrap();
            if world.rank() == 0 {
                world.send(1, 1, &noise(0, 8)).unwrap();
                drop(world.isend(1, 1, noise(1, longest)).unwrap());
                return world.close().unwrap();
            }
            drop(world.isend(0, 5, b"never read".to_vec()).unwrap());
            drop(world.isend(0, 5, vec![0u8; 1 << 20]).unwrap());
            std::thread::sleep(Duration::from_secs(2));
            for (seed, len) in [8, longest].into_iter().enumerate() {
                let mut bytes = vec![0; len];
                world.recv(0, 1, &mut bytes).unwrap();
                assert!(bytes == noise(seed, len));
            }
        });
    }
}

/// Only a user without privileges meets the limit on descriptors in flight.
#[test]
fn sixty_four_ranks_all_dial_each_other_at_once() {
    Job::of(64)
        .unprivileged(&Sandbox::create())
        .run(|| {
            let world = init().unwrap();
            swap_with_all(&world, 100);
            assert_eq!(world.counters().links, 64);
        })
        .quiet();
}

#[test]
fn dropped_sends_free_their_buffers_although_their_rank_never_waits() {
    let scratch = tempfile::tempdir().unwrap();
    Job::of(2)
        .mca("pml_rendezvous", "get")
        .case(scratch.path().display())
        .run(|| {
            let world = init().unwrap();
            let before = peak_memory();
            let mut bytes = vec![1u8; 16 << 20];
            for round in 0..8 {
                let received = std::path::Path::new(&estafet_tests::case()).join(round.to_string());
                if world.rank() == 0 {
                    drop(world.isend(1, 1, bytes.clone()).unwrap());
                    until(|| received.exists());
                    // Long enough for the service thread to learn of it.
                    std::thread::sleep(Duration::from_millis(600));
                } else {
                    world.recv(0, 1, &mut bytes).unwrap();
                    std::fs::write(received, "").unwrap();
                }
            }
            assert!(peak_memory() - before < 100 << 20);
        })
        .quiet();
}

#[test]
fn a_long_message_does_not_wait_for_a_sender_that_computes() {
    let scratch = tempfile::tempdir().unwrap();
    Job::of(2)
        .case(scratch.path().join("received").display())
        .run(|| {
            let world = init().unwrap();
            let flag = std::path::PathBuf::from(estafet_tests::case());
            swap_with_all(&world, 8);
            if world.rank() == 0 {
                let _send = world.isend(1, 1, noise(1, 1 << 20)).unwrap();
                return until(|| flag.exists());
            }
            let mut bytes = vec![0; 1 << 20];
            world.recv(0, 1, &mut bytes).unwrap();
            std::fs::write(flag, "").unwrap();
            assert!(bytes == noise(1, 1 << 20) && world.counters().get_bytes == 1 << 20);
        })
        .quiet();
}
