//! `estafet profile`, on programs whose answers are known.

use std::fs;
use std::path::Path;

use estafet_tests::launchers::{Launcher, Mpi, script};
use estafet_tests::{Ended, compile, estafet, finish, prefix, program, root};
use serde_json::Value;

/// Runs `launch`, which ends in a launcher and its options, and returns the saved job too.
fn profile(setup: &str, launch: &str, binary: &Path, case: &str) -> (Ended, Value) {
    // A comma would end an item in a list of paths.
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path().join("a, b");
    fs::create_dir(&directory).unwrap();
    let lines = format!("{setup}; {} profile {launch} \"$@\"", prefix().join("bin/estafet").display());
    let ended = finish(script(&lines, program(binary).arg(case)).current_dir(&directory)).ok();
    let saved: Value = serde_json::from_slice(&fs::read(directory.join("estafet-profile.json")).unwrap()).unwrap();
    assert_eq!((fs::read_dir(&directory).unwrap().count(), &ended.stdout[..]), (2, ""));
    assert!(ended.stderr.lines().count() <= 24, "{}", ended.stderr);
    (ended, saved["jobs"][0].clone())
}

/// The seconds that all ranks have waited in the calls of that `kind`.
fn waiting(job: &Value, kind: &str) -> f64 {
    let calls = job["calls"].as_array().unwrap().iter().filter(|calls| calls["kind"] == kind);
    calls.map(|calls| calls["seconds"]["waiting"].as_f64().unwrap()).sum()
}

#[test]
fn waiting_is_charged_to_the_right_calls_and_to_the_late_rank() {
    let scratch = tempfile::tempdir().unwrap();
    let binary = compile("profile", scratch.path());
    for (case, kind, counts) in [
        ("chain", "messages", "30 messages with 29 KiB, 0 collectives"),
        ("barriers", "collectives", "40 collectives, 0 one-sided"),
        ("fences", "windows", "40 one-sided calls"),
    ] {
        let (ended, job) = profile(":", &format!("{} -n 4", Launcher::open_mpi_4().0), &binary, case);
        // Each of three ranks waits for most of the second that the fourth sleeps.
        assert!(waiting(&job, kind) > 2.0 && job["late_ranks"][0] == 3, "{job}");
        ended.saying(&["Profile of profile: 4 ranks", counts, "rank 3 (pid "]);
    }
}

#[test]
fn it_spans_hosts_and_under_mpich_says_what_it_sees() {
    let scratch = tempfile::tempdir().unwrap();
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich] {
        let launch = format!("{} {} -n 4", mpi.launcher(), mpi.across_hosts());
        let (ended, job) = profile(&mpi.setup(), &launch, &mpi.compile("profile", scratch.path()), "chain");
        assert_eq!(job["ranks"].as_array().unwrap().len(), 4);
        assert!(job["transports"]["tcp"]["sent"]["bytes"].as_u64().unwrap() >= 10_000, "{job}");
        assert_eq!(ended.stderr.contains("Only what Estafet's libfabric provider has carried"), mpi == Mpi::Mpich);
    }
}

#[test]
fn a_profile_of_the_first_format_opens_and_mistakes_are_named() {
    let scratch = tempfile::tempdir().unwrap();
    let run = |words: &[&str]| finish(estafet().arg("profile").args(words).current_dir(scratch.path()));
    let saved = root().join("tests/data/profile-1.json");
    let shown = run(&["--show", saved.to_str().unwrap()]).quiet().stdout;
    assert!(shown.contains("30 messages with 29 KiB") && shown.contains("rank 3 (pid "), "{shown}");
    assert!(fs::read_to_string(scratch.path().join("estafet-profile.html")).unwrap().contains("from rank 3 to rank 2"));
    fs::write(scratch.path().join("later.json"), r#"{"format": 2}"#).unwrap();
    run(&["--show", "later.json"]).failed(&["later.json has format 2"]);
    run(&["-o", "nowhere/it", "mpirun.openmpi"]).failed(&["cannot write nowhere/it.json"]);
    run(&["mpirun.openmpi", "--version"]).ok().saying(&["no rank has reached MPI_Finalize"]);
}
