//! The cases of `tests/mpi/windows.c`.

use std::process::Command;

use estafet_tests::{HIDE_EXIT, compile, finish, mpirun, mpirun_on_each_network};

/// Returns each job's count of one-sided calls.
fn run(jobs: impl IntoIterator<Item = Command>, words: &[&str]) -> Vec<u64> {
    let scratch = tempfile::tempdir().unwrap();
    let program = compile("windows", scratch.path());
    let calls =
        |mut job: Command| finish(job.arg(&program).args(words)).quiet().counters("one_sided_calls").iter().sum();
    jobs.into_iter().map(calls).collect()
}

fn run_on_each_network(ranks: usize, words: &[&str]) {
    assert!(!run(mpirun_on_each_network(ranks), words).contains(&0));
}

#[test]
fn every_operation_works_in_every_epoch_on_every_flavor() {
    run_on_each_network(4, &["everything"]);
    run_on_each_network(2, &["everything", "with-threads"]);
    assert_ne!(run([mpirun(1)], &["everything"]), [0]);
}

#[test]
fn a_target_outside_mpi_is_served_and_locks_are_fair() {
    run_on_each_network(4, &["passive"]);
}

#[test]
fn a_million_accumulates_take_bounded_memory() {
    assert_eq!(run([mpirun(2)], &["flood"]), [3_000_000]);
}

#[test]
fn mistakes_get_mpis_error_classes_and_leave_the_window_fit_for_use() {
    run_on_each_network(3, &["mistakes"]);
}

#[test]
fn the_death_of_a_locks_holder_is_named() {
    let scratch = tempfile::tempdir().unwrap();
    let program = compile("windows", scratch.path());
    for flavor in ["0", "1"] {
        for mut job in mpirun_on_each_network(3) {
            let ended =
                finish(job.args(["-x", &format!("TEST_FLAVOR={flavor}")]).args(HIDE_EXIT).arg(&program).arg("death"));
            assert!(ended.status == 42 && ended.stdout.matches("rank 2 (pid ").count() == 2, "{ended:?}");
        }
    }
}
