//! Every failure is an error that names the peer.

use std::time::Duration;

use estafet::{ANY_SOURCE, Error, PeerErrorKind, Result, init, init_with};
use estafet_tests::{Job, case, noise};
use rustix::process::{Pid, Resource, Rlimit, Signal, getpid, kill_process, setrlimit};

use crate::{
    METHODS, UNNOTICED, all_threads_are, assert_lost, await_signal, die, own_rank, say, signal, swap_pids,
    swap_with_all, until,
};

#[test]
fn a_death_fails_all_that_depends_on_it_and_nothing_else() {
    for (btl, method) in METHODS {
        Job::of(3)
            .around_rank(UNNOTICED)
            .mca("btl", btl)
            .mca("pml_rendezvous", method)
            .run(|| {
                let world = init().unwrap();
                swap_with_all(&world, 8);
                match world.rank() {
                    0 => {
                        let pending = [
                            world.isend(1, 1, vec![0u8; 1 << 20]),
                            world.issend(1, 1, vec![0]),
                            world.irecv(1, 1, vec![0]),
                            world.irecv(ANY_SOURCE, 1, vec![0]),
                        ];
                        signal(&world, 1);
                        for request in pending {
                            _ = assert_lost(request.unwrap().wait(), 1, PeerErrorKind::Died);
                        }
                        assert_eq!(world.recv(1, 2, &mut [0u8; 20]).unwrap().len, 10);
                        assert_lost(world.recv(1, 3, &mut vec![0u8; 1 << 20]), 1, PeerErrorKind::Died);
                        assert_lost(world.send(1, 1, b"late"), 1, PeerErrorKind::Died);
                        assert_lost(world.probe(1, 1), 1, PeerErrorKind::Died);
                        signal(&world, 2);
                    }
                    1 => {
                        await_signal(&world, 0);
                        world.send(0, 2, b"last words").unwrap();
                        let _offered = world.isend(0, 3, vec![0u8; 1 << 20]);
                        die();
                    }
                    _ => await_signal(&world, 0),
                }
            })
            .quiet();
    }
}

#[test]
fn a_death_in_the_middle_of_a_transfer_is_an_error() {
    for ((btl, method), victim) in METHODS.into_iter().flat_map(|method| [(method, 0), (method, 1)]) {
        Job::of(2)
            .around_rank(UNNOTICED)
            .mca("btl", btl)
            .mca("pml_rendezvous", method)
            .case(victim)
            .run(|| {
                let world = init().unwrap();
                let victim = case().parse().unwrap();
                let mut bytes = vec![0u8; 32 << 20];
                swap_with_all(&world, 8);
                if world.rank() == victim {
                    std::thread::spawn(|| {
                        std::thread::sleep(Duration::from_millis(50));
                        die();
                    });
                }
                let transfer = || {
                    Some(if world.rank() == 0 {
                        world.send(1, 1, &bytes)
                    } else {
                        world.recv(0, 1, &mut bytes).map(drop)
                    })
                };
                assert_lost(std::iter::from_fn(transfer).find(Result::is_err).unwrap(), victim, PeerErrorKind::Died);
            })
            .quiet();
    }
}

#[test]
fn a_peer_that_ends_unconnected_or_closes_early_is_noticed_by_a_receive() {
    Job::of(3).run_on_each(|| {
        let world = init().unwrap();
        match world.rank() {
            0 => {
                assert_lost(world.recv::<u8>(1, 1, &mut []), 1, PeerErrorKind::Unreachable);
                signal(&world, 2);
                assert_lost(world.recv::<u8>(2, 1, &mut []), 2, PeerErrorKind::Closed);
            }
            1 => {}
            _ => world.recv::<u8>(ANY_SOURCE, 99, &mut []).map(drop).unwrap(),
        }
    });
}

#[test]
#[expect(unsafe_code)]
fn a_forked_child_neither_hides_a_death_nor_causes_one() {
    Job::of(2).around_rank(UNNOTICED).run_on_each(|| {
        let world = init().unwrap();
        swap_with_all(&world, 8);
        if world.rank() == 0 {
            let mut child = [0];
            world.recv(1, 1, &mut child).unwrap();
            assert_lost(world.recv::<u8>(1, 1, &mut []), 1, PeerErrorKind::Died);
            return kill_process(Pid::from_raw(child[0]).unwrap(), Signal::KILL).unwrap();
        }
        // SAFETY: the children only drop the world, or sleep, and never return.
        unsafe {
            if libc::fork() == 0 {
                drop(world);
                libc::_exit(0);
            }
            assert!(libc::wait(std::ptr::null_mut()) > 0);
            match libc::fork() {
                0 => libc::_exit(libc::sleep(600) as i32),
                child => world.ssend(0, 1, &[child]).unwrap(),
            }
        }
        die();
    });
}

#[test]
#[expect(unsafe_code)]
fn a_child_that_is_forked_after_the_close_may_drop_what_is_left() {
    Job::of(2).run_on_each(|| {
        let world = init().unwrap();
        let mut status = -1;
        swap_with_all(&world, 8);
        let left = world.isend(world.rank(), 1, vec![0u8]).unwrap();
        world.close().unwrap();
        // SAFETY: the child only drops a request, and never returns.
        unsafe {
            if libc::fork() == 0 {
                drop(left);
                libc::_exit(0);
            }
            libc::wait(&raw mut status);
        }
        assert_eq!(status, 0);
    });
}

#[test]
fn a_send_after_the_close_fails_also_to_a_rank_that_was_never_named() {
    Job::of(2).run_on_each(|| {
        let world = init().unwrap();
        let left = world.with_context(1);
        world.close().unwrap();
        assert!(left.send(1 - left.rank(), 1, &[0u8]).is_err());
    });
}

#[test]
fn a_stopped_rank_is_not_dead() {
    Job::of(2)
        .run(|| {
            let world = init().unwrap();
            let mut bytes = vec![0; 1 << 20];
            let pid = swap_pids(&world);
            if world.rank() == 1 {
                kill_process(getpid(), Signal::STOP).unwrap();
                world.recv(0, 1, &mut bytes).unwrap();
                return assert!(bytes == noise(1, 1 << 20));
            }
            until(|| all_threads_are(pid, 'T'));
            let send = [world.isend(1, 1, noise(1, 1 << 20)).unwrap()];
            let waited = estafet::wait_all(&send, Some(std::time::Instant::now() + Duration::from_secs(2)));
            kill_process(Pid::from_raw(pid).unwrap(), Signal::CONT).unwrap();
            assert!(matches!(waited, Err(Error::TimedOut)));
            for send in send {
                drop(send.wait().unwrap());
            }
        })
        .quiet();
}

#[test]
fn ranks_use_what_transport_they_have_in_common_or_say_that_there_is_none() {
    let job = Job::of(3).run(|| {
        let world = init_with(&[("btl", ["self,vader", "^sm", ""][own_rank()])]).unwrap();
        if world.rank() == 2 {
            return (0..2).for_each(|from| await_signal(&world, from));
        }
        signal(&world, 2);
        say(assert_lost(world.send(1 - world.rank(), 0, b"hello"), 1 - world.rank(), PeerErrorKind::Unreachable));
    });
    job.ok().saying(&["its transports are self,tcp and this rank's are self,sm", "`btl` parameter"]);
}

/// Opens files until only `spare` descriptors are left.
fn use_up_descriptors(spare: usize) -> Vec<std::fs::File> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let mut files = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
    files.truncate(files.len() - spare);
    files
}

/// Field case 60.
#[test]
fn one_spare_descriptor_serves_any_number_of_local_peers() {
    Job::of(16)
        .mca("btl", "self,sm")
        .run(|| {
            let world = init().unwrap();
            let _files = use_up_descriptors(1);
            swap_with_all(&world, 100_000);
        })
        .quiet();
}

/// Field case 60.
#[test]
fn a_lack_of_descriptors_at_either_end_is_an_error_with_the_remedy() {
    for short in [0, 1] {
        let job = Job::of(2).mca("btl", "sm").case(short).run(|| {
            let world = init().unwrap();
            let _files = (case() == world.rank().to_string()).then(|| use_up_descriptors(0));
            if world.rank() == 1 {
                let _ = world.recv::<u8>(0, 1, &mut []);
                return assert!(world.recv::<u8>(0, 2, &mut []).is_err());
            }
            std::thread::sleep(Duration::from_millis(300));
            let error = world.ssend::<u8>(1, 1, &[]).unwrap_err().to_string();
            assert!(error.contains("ulimit -n") && !error.contains("crash"), "{error}");
        });
        job.ok();
    }
}

#[test]
fn ranks_that_never_start_are_named() {
    let body = || match (&std::env::var("ESTAFET_RANK").unwrap()[..], &case()[..]) {
        ("2", "late") => std::thread::sleep(Duration::from_secs(600)),
        ("2", _) => {}
        _ => panic!("{}", init().unwrap_err()),
    };
    Job::of(3).run(body).failed(&["rank 2 ended without starting Estafet"]);
    Job::of(3).case("late").mca("bootstrap_timeout", "3s").run(body).failed(&[
        "1 of 3 ranks had not started",
        "(rank 2)",
        "bootstrap_timeout",
    ]);
}

#[test]
fn a_death_ends_a_waiting_wildcard_probe_as_well_as_the_receives() {
    Job::of(2).around_rank(UNNOTICED).run_on_each(|| {
        let world = init().unwrap();
        let pid = swap_pids(&world);
        if world.rank() == 1 {
            await_signal(&world, 0);
            until(|| all_threads_are(pid, 'S'));
            die();
        }
        let receive = world.irecv(ANY_SOURCE, 1, vec![0u8]).unwrap();
        signal(&world, 1);
        assert_lost(world.mprobe(ANY_SOURCE, 2), 1, PeerErrorKind::Died);
        assert_lost(receive.wait(), 1, PeerErrorKind::Died);
    });
}

#[test]
#[expect(unsafe_code)]
fn a_forked_child_neither_answers_for_its_parent_nor_keeps_it_listening() {
    Job::of(3).run_on_each(|| {
        let world = init().unwrap();
        let mut child = [0];
        match world.rank() {
            0 => {
                let message = world.mprobe(1, 1).unwrap();
                // SAFETY: the children only drop a message, or sleep, and never return.
                unsafe {
                    if libc::fork() == 0 {
                        drop(message);
                        libc::_exit(0);
                    }
                    assert!(libc::wait(std::ptr::null_mut()) > 0);
                    child[0] = libc::fork();
                    if child == [0] {
                        libc::_exit(libc::sleep(600) as i32);
                    }
                }
                world.send(1, 2, &[child[0], std::process::id() as i32]).unwrap();
                message.recv(&mut [0u8]).unwrap();
            }
            1 => {
                let send = world.issend(0, 1, vec![0u8]).unwrap();
                let mut pids = [0; 2];
                world.recv(0, 2, &mut pids).unwrap();
                send.wait().unwrap();
                until(|| !std::path::Path::new(&format!("/proc/{}", pids[1])).exists());
                world.send(2, 2, &pids[..1]).unwrap();
            }
            _ => {
                world.recv(ANY_SOURCE, 2, &mut child).unwrap();
                assert_lost(world.send(0, 1, b"late"), 0, PeerErrorKind::Unreachable);
                kill_process(Pid::from_raw(child[0]).unwrap(), Signal::KILL).unwrap();
            }
        }
    });
}

#[test]
#[expect(unsafe_code)]
fn a_forked_child_does_not_listen_for_a_parent_that_was_killed() {
    let scratch = tempfile::tempdir().unwrap();
    Job::of(2).around_rank(UNNOTICED).case(scratch.path().join("child").display()).run_on_each(|| {
        let world = init().unwrap();
        if world.rank() == 1 {
            // SAFETY: the child only sleeps, and never returns.
            match unsafe { libc::fork() } {
                // SAFETY: both calls are async-signal-safe.
                0 => unsafe { libc::_exit(libc::sleep(600) as i32) },
                child => std::fs::write(case(), child.to_string()).unwrap(),
            }
            die();
        }
        assert_lost(world.recv::<u8>(1, 1, &mut []), 1, PeerErrorKind::Unreachable);
        let child = std::fs::read_to_string(case()).unwrap().parse().unwrap();
        kill_process(Pid::from_raw(child).unwrap(), Signal::KILL).unwrap();
    });
}
