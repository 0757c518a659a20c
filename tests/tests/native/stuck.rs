//! `estafet stuck`, and `pml_report_after`. Each job has hosts of its own, so that no other is seen.

use std::sync::mpsc;
use std::time::Duration;

use estafet::{PeerErrorKind, init};
use estafet_tests::{Job, TWO_HOSTS, estafet, finish, root};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{UNNOTICED, assert_lost, await_signal, barrier, die, signal, swap_pids};

fn job(ranks: usize) -> Job<'static> {
    Job::of(ranks).on_hosts(TWO_HOSTS, "a")
}

/// With its conclusions unfolded.
fn stuck(arguments: &[&str]) -> String {
    finish(estafet().arg("stuck").args(arguments)).quiet().stdout.replace("\n    ", " ")
}

/// Asks until the answer has `part`, and then it must have all `parts` too.
#[track_caller]
fn diagnose(part: &str, parts: &[&str]) -> String {
    let ask = || Some(stuck(&[])).inspect(|_| std::thread::sleep(Duration::from_millis(200)));
    let text = std::iter::from_fn(ask).find(|text| text.contains(part)).unwrap();
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in:\n{text}");
    text
}

/// Field case 48.
#[test]
fn a_wrong_tag_and_then_long_sends_head_to_head_are_explained_and_the_job_goes_on() {
    let job = job(2).run(|| {
        const SECRET: &[u8] = b"a payload that nobody may see";
        let world = init().unwrap();
        let long = vec![1u8; 1 << 20];
        if world.rank() == 1 {
            world.send(0, 41, SECRET).unwrap();
            await_signal(&world, 0);
            world.send::<u8>(0, 42, &[]).unwrap();
            world.send(0, 7, &long).unwrap();
            return assert_eq!(world.recv(0, 7, &mut long.clone()).unwrap().len, long.len());
        }
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let near_miss = "Near miss: rank 0 waits for tag 42 on communicator 0 from rank 1, and what it has";
                diagnose(near_miss, &["is tag 41", "unexpected from rank 1: tag 41 on communicator 0, 29 bytes"]);
                let json = stuck(&["--json"]);
                let rank = &serde_json::from_str::<Value>(&json).unwrap()["jobs"][0]["ranks"][0];
                let receive = &rank["operations"][0];
                assert!(
                    receive["tag"] == 42
                        && receive["stage"] == "posted"
                        && receive["age_seconds"].as_f64() >= Some(1.0)
                );
                assert!(rank["pid"] == std::process::id() && !json.contains("payload"), "{json}");
                signal(&world, 1);
                let cycle = "Wait cycle: rank 0 is in a send to rank 1 (tag 7), rank 1 is in a send to rank 0";
                diagnose(cycle, &["MPI_Sendrecv", "1 MiB, no receive yet", "links: sm to"]);
                world.recv(1, 7, &mut long.clone()).unwrap();
            });
            world.recv::<u8>(1, 42, &mut []).unwrap();
            world.send(1, 7, &long).unwrap();
        });
    });
    job.quiet();
}

#[test]
fn sixty_four_ranks_that_wait_for_one_which_computes_fit_on_a_screen() {
    let job = job(64).run(|| {
        let world = init().unwrap();
        if world.rank() == 0 {
            let text = diagnose("ranks 1-63: waiting", &[]);
            let text = if text.contains("Not calling") { text } else { diagnose("Not calling", &[]) };
            assert!(text.contains("rank 0 has not called the library") && text.contains("from its rank - 1: tag 99"));
            assert!(finish(estafet().arg("stuck")).stdout.lines().count() < 20, "{text}");
            assert_eq!(stuck(&["--all", &std::process::id().to_string()]).matches("): waiting for").count(), 63);
            finish(estafet().args(["stuck", "4194304"])).failed(&["found no such rank"]);
        } else {
            await_signal(&world, world.rank() - 1);
        }
        (world.rank() < 63).then(|| signal(&world, world.rank() + 1));
    });
    job.quiet_but_for_delays();
}

#[test]
fn a_rank_that_is_stopped_and_then_dead_is_named() {
    let job = job(2).around_rank(UNNOTICED).run(|| {
        let world = init().unwrap();
        let other = Pid::from_raw(swap_pids(&world)).unwrap();
        if world.rank() == 1 {
            await_signal(&world, 0);
            die();
        }
        kill_process(other, Signal::STOP).unwrap();
        diagnose("Stopped: rank 1 does not answer", &["2 ranks", &format!("ps {}", other.as_raw_pid())]);
        kill_process(other, Signal::CONT).unwrap();
        signal(&world, 1);
        assert_lost(world.recv::<u8>(1, 1, &mut []), 1, PeerErrorKind::Died);
        diagnose("Dead peer: rank 1 (pid ", &["out-of-memory killer", "lost to rank 1"]);
    });
    job.quiet();
}

#[test]
fn a_job_that_is_only_slow_is_not_stuck_and_a_rank_that_only_polls_is_in_the_library() {
    let job = job(2).run(|| {
        let world = init().unwrap();
        let mut goes_on = [1u8];
        if world.rank() == 1 {
            while goes_on == [1] {
                world.recv(0, 1, &mut goes_on).unwrap();
            }
            while world.iprobe(0, 2).unwrap().is_none() {
                std::thread::sleep(Duration::from_millis(20));
            }
            return;
        }
        let asker = std::thread::spawn(|| {
            std::thread::sleep(Duration::from_secs(2));
            diagnose("Not stuck: messages have moved", &[])
        });
        while !asker.is_finished() {
            world.send(1, 1, &goes_on).unwrap();
            std::thread::sleep(Duration::from_millis(100));
        }
        world.send(1, 1, &[0u8]).unwrap();
        diagnose("Not calling: rank 0", &["rank 1 waits for that", "probe for rank 0: tag 2"]);
        world.send::<u8>(1, 2, &[]).unwrap();
    });
    job.quiet();
}

#[test]
fn reports_from_two_hosts_are_merged() {
    let job = Job::of(2).on_hosts(TWO_HOSTS, "ab").run(|| {
        let world = init().unwrap();
        barrier(&world);
        let other = 1 - world.rank();
        let scratch = tempfile::tempdir().unwrap();
        let (tell, told) = mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                diagnose("Elsewhere", &["1 of 2 ranks", "--merge", "links: tcp to"]);
                tell.send(stuck(&["--json"])).unwrap();
                // The message would end the other's standstill.
                std::fs::write(format!("/run/asked-{}", world.rank()), "").unwrap();
                crate::until(|| std::fs::exists(format!("/run/asked-{other}")).unwrap());
                signal(&world, other);
            });
            await_signal(&world, other);
        });
        let ours = told.recv().unwrap();
        let mut theirs = vec![0; 1 << 16];
        world.send(other, 1, ours.as_bytes()).unwrap();
        let len = world.recv(other, 1, &mut theirs).unwrap().len;
        let file = scratch.path().join("all.json");
        std::fs::write(&file, [ours.as_bytes(), &theirs[..len], ours.as_bytes()].concat()).unwrap();
        let merged = stuck(&["--merge", file.to_str().unwrap()]);
        assert!(merged.contains("): 2 ranks\nWait cycle: rank 0 is in a receive from rank 1"), "{merged}");
    });
    job.quiet();
}

#[test]
fn a_saved_report_of_the_first_format_opens_and_damage_is_named() {
    let saved = root().join("tests/data/stuck-1.json");
    let scratch = tempfile::tempdir().unwrap();
    let text = std::fs::read_to_string(&saved).unwrap();
    let file = scratch.path().join("report");
    let merge = |text: &str| {
        std::fs::write(&file, text).unwrap();
        finish(estafet().args(["stuck", "--merge"]).arg(&file))
    };
    let listing = merge(&text).quiet().stdout;
    assert!(listing.contains("Near miss: rank 1 waits for tag 42"), "{listing}");
    assert_eq!(merge(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).quiet().stdout, listing);
    assert!(!merge(&text.replace("(pid", "\\u001b[2J(pid")).quiet().stdout.contains('\u{1b}'));
    merge(&text[..200]).failed(&["is not what `estafet stuck --json` prints"]);
    merge(r#"{"version": 2, "jobs": 7}"#).failed(&["format version 2"]);
}

#[test]
fn a_parameter_has_each_rank_report_each_standstill_once() {
    let job = Job::of(2).mca("pml_report_after", "1s").run(|| {
        let world = init().unwrap();
        barrier(&world);
        for tag in [5, 6] {
            if world.rank() == 0 {
                std::thread::sleep(Duration::from_secs(5));
                world.send(1, tag, &[0u8; 3]).unwrap();
            } else {
                world.recv(0, tag, &mut [0u8; 3]).unwrap();
            }
        }
    });
    let lines = ["estafet: no message has moved for 1s: rank 0 (pid", "outside the library for"];
    let said = job.ok().saying(&lines).stderr;
    let times = |tag| said.matches(&format!("receive from rank 0: tag {tag} on communicator 0, 3 bytes")).count();
    assert_eq!([times(5), times(6)], [1, 1], "{said}");
}
