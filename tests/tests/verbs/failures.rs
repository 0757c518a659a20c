//! Peers that die, and ports that cannot be used.

use std::time::Duration;

use estafet::{PeerErrorKind, Result, init, init_with};
use estafet_tests::ranks::{UNNOTICED, assert_lost, await_signal, die, own_rank, signal, swap_with_all};
use estafet_tests::{Job, case};
use rustix::process::{Pid, Signal, kill_process};

use crate::{IMPATIENT, WAYS_TO_CONNECT, job};

fn impatient(ranks: usize) -> Job<'static> {
    IMPATIENT.iter().fold(job(ranks), |job, (name, value)| job.mca(name, value)).around_rank(UNNOTICED)
}

#[test]
fn a_receive_learns_of_a_death_and_other_peers_go_on() {
    for way in WAYS_TO_CONNECT {
        impatient(3)
            .mca("btl_verbs_cpc_include", way)
            .run(|| {
                let world = init().unwrap();
                swap_with_all(&world, 8);
                match world.rank() {
                    0 => {
                        await_signal(&world, 2);
                        signal(&world, 1);
                        let text = assert_lost(world.recv::<u8>(1, 1, &mut []), 1, PeerErrorKind::Died);
                        assert!(text.contains("rxe0:1 reports \"transport retry counter exceeded"), "{text}");
                        signal(&world, 2);
                    }
                    1 => (await_signal(&world, 0), die()).1,
                    _ => (signal(&world, 0), await_signal(&world, 0)).1,
                }
            })
            .quiet();
    }
}

#[test]
#[expect(unsafe_code)]
fn a_forked_child_does_not_answer_for_a_dead_rank() {
    impatient(2)
        .run(|| {
            let world = init().unwrap();
            let mut child = [0];
            swap_with_all(&world, 8);
            if world.rank() == 0 {
                world.recv(1, 1, &mut child).unwrap();
                assert_lost(world.recv::<u8>(1, 1, &mut []), 1, PeerErrorKind::Died);
                return kill_process(Pid::from_raw(child[0]).unwrap(), Signal::KILL).unwrap();
            }
            // SAFETY: the child only sleeps, and never returns.
            match unsafe { libc::fork() } {
                // SAFETY: both calls are async-signal-safe.
                0 => unsafe { libc::_exit(libc::sleep(600) as i32) },
                child => world.ssend(0, 1, &[child]).unwrap(),
            }
            die();
        })
        .quiet();
}

#[test]
fn a_rank_without_the_device_is_reached_by_tcp() {
    let ended = job(3).mca("btl", "^sm").run(|| {
        let world = init_with(&[("btl_verbs_if_exclude", if own_rank() == 2 { "rxe0" } else { "mlx5_0" })]).unwrap();
        swap_with_all(&world, 100_000);
        assert_eq!(world.counters().rcache_misses > 0, world.rank() < 2);
    });
    assert_eq!(ended.ok().saying(&["falling back from verbs to TCP: at rank 2 "]).stderr.lines().count(), 1);
}

mod long {
    use super::*;

    #[test]
    fn a_death_in_the_middle_of_a_transfer_is_an_error() {
        for (method, victim) in [("get", 0), ("get", 1), ("put", 0), ("put", 1)] {
            impatient(2)
                .mca("btl_verbs_ib_retry_count", "7")
                .mca("pml_rendezvous", method)
                .case(victim)
                .run(|| {
                    let world = init().unwrap();
                    let victim = case().parse().unwrap();
                    let mut bytes = vec![0u8; 2 << 20];
                    swap_with_all(&world, 8);
                    if world.rank() == victim {
                        std::thread::spawn(|| (std::thread::sleep(Duration::from_millis(300)), die()));
                    }
                    let transfer = || {
                        Some(if world.rank() == 0 {
                            world.send(1, 1, &bytes)
                        } else {
                            world.recv(0, 1, &mut bytes).map(drop)
                        })
                    };
                    assert_lost(
                        std::iter::from_fn(transfer).find(Result::is_err).unwrap(),
                        victim,
                        PeerErrorKind::Died,
                    );
                })
                .quiet();
        }
    }

    /// Field case 17.
    #[test]
    fn too_low_a_limit_gives_one_notice_for_the_job_or_an_error() {
        let run = |btl, policy| {
            let job = job(4).around_job(&["prlimit", "--memlock=65536"]).mca("btl_verbs_fallback", policy);
            job.mca("btl", btl).run(|| swap_with_all(&init().unwrap(), 100_000))
        };
        const CAUSE: [&str; 2] =
            ["rxe0:1 cannot be used: its buffers need", "`ulimit -l` and rcache_size_limit let it pin 64 KiB"];
        let warned = run("^sm", "warn").ok().saying(&CAUSE).saying(&["falling back from verbs to TCP"]);
        assert_eq!(warned.stderr.lines().count(), 1);
        run("^sm", "quiet").quiet();
        run("^sm", "error").failed(&CAUSE).saying(&["btl_verbs_fallback"]);
        run("self,verbs", "warn").failed(&CAUSE);
        // Shared memory serves every pair, so nothing is lost.
        run("^ofi", "error").quiet();
    }
}
