//! Field case 43 between hosts: a link that is cut is an error, and a rank that is slow is not.

use std::time::Duration;

use estafet::{ANY_SOURCE, PeerErrorKind, init, wait_all};
use estafet_tests::{Job, TWO_HOSTS, case, hosts_command, noise};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::{
    UNNOTICED, all_threads_are, assert_lost, await_signal, barrier, die, say, signal, swap_with_all, tcp_sockets, until,
};

const THREE_HOSTS: &str = "host a b c; wire a b e0 10.0.0.x/24; wire a c e1 10.0.1.x/24";

fn stop(pid: i32) {
    kill_process(Pid::from_raw(pid).unwrap(), Signal::STOP).unwrap();
    until(|| all_threads_are(pid, 'T'));
}

#[test]
fn a_cut_link_fails_what_depends_on_it_at_every_stage_and_nothing_else() {
    for stage in ["idle", "eager", "offered", "in mid-message", "with a shut window", "closing"] {
        let job = Job::of(3).on_hosts(THREE_HOSTS, "abc").around_rank(UNNOTICED).mca("btl_tcp_timeout", "2s");
        let job = job.mca("btl_tcp_rcvbuf", "64k").case(stage).run(|| {
            let world = init().unwrap();
            let mut pid = [0];
            if world.rank() == 2 {
                for _ in 0..2 {
                    await_signal(&world, 0);
                }
                return;
            }
            if world.rank() == 1 {
                let _receive = world.irecv(0, 2, vec![0u8; 1 << 30]).unwrap();
                world.send(0, 1, &[std::process::id()]).unwrap();
                loop {
                    world.progress();
                    std::thread::sleep(Duration::from_millis(5));
                }
            }
            signal(&world, 2);
            world.recv(1, 1, &mut pid).unwrap();
            let before = match &case()[..] {
                "offered" => world.isend(1, 3, vec![0u8; 1 << 20]).ok(),
                "in mid-message" => world.isend(1, 2, vec![0u8; 1 << 30]).ok(),
                "with a shut window" => {
                    stop(pid[0]);
                    for _ in 0..3 {
                        world.send(1, 3, &[0u8; 90_000]).unwrap();
                    }
                    None
                }
                _ => None,
            };
            assert!(
                before.is_none()
                    || wait_all(before.as_slice(), Some(std::time::Instant::now() + Duration::from_millis(50)))
                        .is_err()
            );
            hosts_command(&["filter", "b", "drop"]);
            hosts_command(&["filter", "a", "iifname e0 drop"]);
            if case() == "eager" || case() == "closing" {
                world.send(1, 3, b"into the void").unwrap();
            }
            if case() != "closing" {
                let result = before.map_or_else(|| world.recv::<u8>(1, 1, &mut []), |send| send.wait().map(|it| it.1));
                say(assert_lost(result, 1, PeerErrorKind::Died));
                assert_lost(world.recv::<u8>(ANY_SOURCE, 1, &mut []), 1, PeerErrorKind::Died);
            }
            signal(&world, 2);
            world.close().unwrap();
            kill_process(Pid::from_raw(pid[0]).unwrap(), Signal::KILL).unwrap();
        });
        let story = [" on b) is cut off: TCP to 10.0.0.2:", "no answer for 2s", "raise btl_tcp_timeout"];
        job.ok().saying(if stage == "closing" { &[] } else { &story });
    }
}

#[test]
fn a_path_that_drops_only_long_packets_is_an_error() {
    let job = Job::of(2).on_hosts(&format!("{TWO_HOSTS}; filter b 'meta length > 1000 drop'"), "ab");
    let job = job.mca("btl_tcp_timeout", "2s").run(|| {
        let world = init().unwrap();
        barrier(&world);
        match world.rank() {
            0 => say(assert_lost(world.ssend(1, 1, &[0u8; 5000]), 1, PeerErrorKind::Died)),
            _ => _ = assert_lost(world.recv(0, 1, &mut [0u8; 5000]), 0, PeerErrorKind::Died),
        }
    });
    job.ok().saying(&["no answer for 2s", "MTU"]);
}

#[test]
fn a_rank_that_has_ended_on_another_host_is_named_connected_or_not() {
    let job = Job::of(3).on_hosts(TWO_HOSTS, "abb").around_rank(UNNOTICED).mca("btl_tcp_timeout", "2s").run(|| {
        let world = init().unwrap();
        match world.rank() {
            0 => {
                await_signal(&world, 1);
                assert_lost(world.recv::<u8>(1, 1, &mut []), 1, PeerErrorKind::Died);
                return say(assert_lost(world.recv::<u8>(2, 1, &mut []), 2, PeerErrorKind::Unreachable));
            }
            1 => world.ssend::<u8>(0, 99, &[]).unwrap(),
            // The launcher would tell of a death.
            _ => return,
        }
        die();
    });
    job.ok().saying(&["rank 2 (pid", " on b) cannot be reached: by TCP, 10.0.0.2:", "Connection refused"]);
}

/// The pause lasts three times the timeout. One rank is stopped with its window shut, and one before any dial.
#[test]
fn a_rank_that_is_stopped_or_computes_is_not_dead() {
    Job::of(4)
        .on_hosts(TWO_HOSTS, "abbb")
        .mca("btl_tcp_timeout", "2s")
        .mca("btl_tcp_rcvbuf", "64k")
        .run(|| {
            let world = init().unwrap();
            let mut pids = [0; 2];
            let mut bytes = vec![0; 90_000];
            let pause = || std::thread::sleep(Duration::from_secs(6));
            match world.rank() {
                0 => {
                    world.recv(1, 1, &mut pids).unwrap();
                    signal(&world, 3);
                    pids.into_iter().for_each(stop);
                    let sends: Vec<_> =
                        (0..120).map(|n| world.isend(1 + n % 3, 2, noise(n / 3, 90_000)).unwrap()).collect();
                    std::thread::spawn(move || {
                        pause();
                        pids.map(|pid| kill_process(Pid::from_raw(pid).unwrap(), Signal::CONT).unwrap())
                    });
                    return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
                }
                1 => {
                    world.recv(2, 1, &mut pids).unwrap();
                    world.send(0, 1, &[pids[0], getpid().as_raw_pid()]).unwrap();
                }
                2 => world.send(1, 1, &[getpid().as_raw_pid()]).unwrap(),
                _ => pause(),
            }
            world.probe(ANY_SOURCE, 2).unwrap();
            for n in 0..40 {
                assert!(world.recv(0, 2, &mut bytes).is_ok() && bytes == noise(n, 90_000));
            }
        })
        .quiet();
}

#[test]
fn a_cut_rail_is_an_error_if_it_held_data_and_otherwise_only_missed() {
    for state in ["idle", "busy"] {
        let job = Job::of(2).on_hosts(&format!("{TWO_HOSTS}; wire a b e1 10.0.1.x/24"), "ab");
        let job = job.mca("btl_tcp_timeout", "2s").case(state).run(|| {
            let world = init().unwrap();
            swap_with_all(&world, 1 << 20);
            until(|| tcp_sockets("established").len() == 2);
            barrier(&world);
            hosts_command(&["filter", ["a", "b"][world.rank()], "iifname e1 drop"]);
            barrier(&world);
            if case() == "idle" {
                until(|| tcp_sockets("established").len() == 1);
                barrier(&world);
                return swap_with_all(&world, 8 << 20);
            }
            let mut bytes = vec![0u8; 8 << 20];
            let result =
                if world.rank() == 0 { world.send(1, 1, &bytes) } else { world.recv(0, 1, &mut bytes).map(drop) };
            say(assert_lost(result, 1 - world.rank(), PeerErrorKind::Died));
        });
        job.ok().saying(if state == "busy" { &["is cut off: TCP to 10.0.1.2:"] } else { &[] });
    }
}

/// Field case 44, with a tenth of the packets lost, and unread bytes coming the other way.
#[test]
fn closing_delivers_all_through_a_lossy_link() {
    let lossy = "for h in a b; do filter $h 'tcp flags != syn numgen random mod 10 == 0 drop'; done";
    Job::of(2)
        .on_hosts(&format!("{TWO_HOSTS}; {lossy}"), "ab")
        .run(|| {
            let world = init().unwrap();
            let mut bytes = vec![0; 20_000];
            if world.rank() == 0 {
                return (0..20).for_each(|n| world.send(1, 1, &noise(n, 20_000)).unwrap());
            }
            while world.send(0, 1, b"never read").is_ok() {
                std::thread::sleep(Duration::from_millis(1));
            }
            for n in 0..20 {
                assert!(world.recv(0, 1, &mut bytes).is_ok() && bytes == noise(n, 20_000));
            }
            assert_lost(world.recv(0, 1, &mut bytes), 0, PeerErrorKind::Closed);
        })
        .quiet();
}
