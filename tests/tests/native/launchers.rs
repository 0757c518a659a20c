//! One program under other people's launchers, and what goes wrong there.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use estafet::{ANY_SOURCE, PeerErrorKind, init, init_with};
use estafet_tests::launchers::{Launcher, script};
use estafet_tests::{Job, as_rank, estafet, finish};
use rustix::process::{Signal, getppid, kill_process};

use crate::{UNNOTICED, assert_lost, die, say, swap_with_all};

fn launched_rank() -> usize {
    std::env::var("PMIX_RANK").or(std::env::var("PMI_RANK")).unwrap().parse().unwrap()
}

#[test]
fn one_program_runs_under_each_launcher() {
    let rank = as_rank("", || {
        let world = init().unwrap();
        assert_eq!((world.rank(), world.size()), (launched_rank(), 3));
        for len in [8, 100_000] {
            swap_with_all(&world, len);
        }
        assert!(init().unwrap_err().to_string().contains("only once"));
        assert_eq!(init_with(&[("bootstrap_launcher", "none")]).unwrap().size(), 1);
    });
    for launcher in Launcher::all() {
        finish(&mut launcher.start(3, &rank)).quiet();
        let bench = finish(&mut launcher.start(3, estafet().args("bench -msglog 1 -iter 5 Allreduce".split(' '))));
        assert_eq!(bench.quiet().stdout.matches("# #processes = 3").count(), 1, "{launcher:?}");
    }
}

#[test]
fn launchers_join_hosts() {
    let rank = as_rank("", || swap_with_all(&init().unwrap(), 100_000));
    let shell = format!("'sh {} shell'", estafet_tests::root().join("tests/hosts.sh").display());
    for (Launcher(start), options) in Launcher::all().into_iter().zip([
        format!("--mca plm_rsh_agent {shell} --leave-session-attached --host a:2,b:2 -x TEST_CASE"),
        format!("--prtemca plm_ssh_agent {shell} --leave-session-attached --host a:2,b:2 --map-by node -x TEST_CASE"),
        "-launcher rsh -launcher-exec /run/shell -iface e0 -hosts a:2,b:2".into(),
    ]) {
        let start = format!("echo exec {shell} '\"$@\"' > /run/shell; chmod +x /run/shell; {start}");
        let mut job = Launcher(format!("{} {options}", start.replace("-iface lo", ""))).start(4, &rank);
        let ended = finish(&mut job).ok();
        assert_eq!(ended.stdout.matches("running 1 test").count(), 4);
    }
}

#[test]
fn a_rank_that_never_arrives_is_named_where_the_launcher_can_tell() {
    let rank = as_rank("", || match launched_rank() {
        2 => std::thread::sleep(Duration::from_secs(600)),
        _ => {
            let error = init_with(&[("bootstrap_timeout", "4s")]).unwrap_err();
            // The launcher must leave it time to say so.
            std::thread::sleep(Duration::from_millis(300));
            panic!("{error}")
        }
    });
    let named = "rank 2 on this host had not started Estafet after 4s";
    for (launcher, words) in Launcher::all().into_iter().zip([named, named, "no answer in 4s"]) {
        finish(&mut launcher.start(3, &rank)).failed(&["bring the ranks together", words, "raise bootstrap_timeout"]);
    }
}

/// The watchdog is shorter than the ranks' own deadline. Their output has gone with the launcher.
#[test]
fn a_launcher_that_dies_is_an_error_at_once() {
    let rank = as_rank("", || {
        if launched_rank() == 0 {
            std::fs::write("/run/began", "").unwrap();
            let error = init_with(&[("bootstrap_timeout", "1h")]).unwrap_err();
            return std::fs::write("/run/error", error.to_string()).unwrap();
        }
        crate::until(|| std::fs::exists("/run/began").unwrap());
        std::thread::sleep(Duration::from_secs(1));
        kill_process(getppid().unwrap(), Signal::KILL).unwrap();
    });
    for Launcher(start) in Launcher::all() {
        let lines = format!(
            "{start} -n 2 \"$@\" 2> /dev/null; until [ -s /run/error ]; do sleep 0.1; done; cat /run/error >&2"
        );
        finish(&mut script(&lines, &rank)).ok().saying(&["did not", "; see its output"]);
    }
}

#[test]
fn a_pmi_launcher_that_talks_nonsense_is_named() {
    let long = "x".repeat(100_000);
    let endless = format!("cmd=get_result value={}.", "A".repeat(600));
    for (question, answer, words) in [
        ("cmd=init", "cmd=spawn_result", "its answer \"cmd=spawn_result\" is malformed"),
        ("cmd=get_maxes", "cmd=maxes vallen_max=1", "\"cmd=maxes vallen_max=1\" is malformed"),
        ("cmd=get_my_kvsname", "\u{7}", "is malformed"),
        ("cmd=put", "cmd=put_result rc=-1 msg=full", "take this rank's \"estafet-address\": it answered"),
        ("cmd=barrier_in", &long, "over 65536 bytes"),
        ("key=estafet-address-1", "cmd=get_result rc=-1", "did not find \"estafet-address\" of rank 1"),
        ("key=estafet-address-1", "cmd=get_result value=?", "is malformed"),
        ("key=estafet-address-1", "value=dGNw cmd=get_result", "returned 3 bytes that are damaged"),
        ("key=estafet-address-1", &endless, "goes on past 32768 bytes"),
    ] {
        let mut rank = as_rank("", || say(init().and_then(|it| it.send(1, 0, b"")).unwrap_err()));
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        rank.envs([("PMI_FD", "0"), ("PMI_RANK", "0"), ("PMI_SIZE", "2")]);
        let rank = estafet_tests::start_with(&mut rank, OwnedFd::from(theirs).into());
        for line in BufReader::new(ours.try_clone().unwrap()).lines().map_while(Result::ok) {
            let usual = match line.split(' ').next().unwrap() {
                "cmd=init" => "cmd=response_to_init rc=0",
                "cmd=get_maxes" => "cmd=maxes vallen_max=64",
                "cmd=get_my_kvsname" => "cmd=my_kvsname kvsname=job",
                "cmd=put" => "cmd=put_result",
                "cmd=barrier_in" => "cmd=barrier_out",
                "cmd=finalize" => break,
                _ => "cmd=get_result rc=1",
            };
            let _ = writeln!(ours, "{}", if line.contains(question) { answer } else { usual });
            if line.contains(question) && answer != endless {
                break;
            }
        }
        ours.shutdown(std::net::Shutdown::Write).unwrap();
        rank.finish().ok().saying(&[words]);
    }
}

#[test]
fn a_launcher_that_offers_nothing_is_refused_with_the_remedy() {
    for (variable, words) in
        [("SLURM_STEP_NUM_TASKS", "--mpi=pmix"), ("PMI_FD", "leave descriptors open"), ("PMIX_NAMESPACE", "PMIx says")]
    {
        finish(estafet().arg("bench").env(variable, "44")).failed(&[words, "set bootstrap_launcher to none"]);
    }
}

#[test]
fn a_death_without_a_link_ends_a_receive_from_any_source_if_the_launcher_tells() {
    let body = || {
        let world = init().unwrap();
        if world.rank() == 1 {
            die();
        }
        println!("{}", assert_lost(world.recv::<u8>(ANY_SOURCE, 1, &mut []), 1, PeerErrorKind::Died));
    };
    Job::of(3).around_rank(UNNOTICED).run_on_each(body);
    let patient = Launcher(Launcher::open_mpi_5().0 + " --runtime-options recoverable,notifyerrors");
    assert_eq!(finish(&mut patient.start(3, &as_rank("", body))).stdout.matches("out-of-memory killer").count(), 2);
}
