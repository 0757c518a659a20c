//! Programs that Debian ships.

use std::fs;

use estafet_tests::{finish, mpirun};

#[test]
fn netpipe_finds_every_message_intact() {
    let scratch = tempfile::tempdir().unwrap();
    let run = finish(mpirun(2).current_dir(scratch.path()).args(["NPopenmpi", "-i", "-n", "5", "-u", "8388608"]));
    let run = run.carried_by_estafet(2);
    assert_eq!(run.stderr.matches("Integrity check passed").count(), 42, "{}", run.stderr);
    assert!(run.counters("rendezvous_sends").iter().all(|&sends| sends > 50));
}

#[test]
fn hpcc_succeeds() {
    let scratch = tempfile::tempdir().unwrap();
    // HPL reads the first word of each line: one run of order 1000, in blocks of 80, on a grid of 2 by 2.
    let input = "- - 8 8 1 1000 1 80 0 1 2 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0";
    fs::write(scratch.path().join("hpccinf.txt"), input.replace(' ', "\n") + "\n").unwrap();
    finish(mpirun(4).current_dir(scratch.path()).arg("hpcc")).carried_by_estafet(4);
    let report = fs::read_to_string(scratch.path().join("hpccoutf.txt")).unwrap();
    assert!(
        report.contains("\nSuccess=1\n") && report.contains("\nHPL_N=1000\n") && !report.contains("FAILED"),
        "{report}"
    );
}
