//! The cases of `tests/mpi/collectives.c`.

use std::process::Command;

use estafet_tests::{Ended, HIDE_EXIT, compile, finish, mpirun, mpirun_on_each_network};

/// Gives each job's end to `check`.
fn run(jobs: impl IntoIterator<Item = Command>, words: &[&str], mut check: impl FnMut(Ended)) {
    let scratch = tempfile::tempdir().unwrap();
    let program = compile("collectives", scratch.path());
    for mut job in jobs {
        check(finish(job.arg(&program).args(words)));
    }
}

fn ran_on_ours(ended: Ended) {
    let counts = ended.quiet().counters("collectives");
    assert!(!counts.is_empty() && counts.iter().all(|&count| count > 0), "{counts:?}");
}

/// Set `TEST_SEED` for others.
#[test]
fn each_agrees_with_a_naive_one_at_1_to_17_ranks() {
    run(mpirun_on_each_network(17), &["random_calls"], ran_on_ours);
}

#[test]
fn each_agrees_with_a_naive_one_at_64_ranks() {
    let [shared_memory, _, two_hosts] = mpirun_on_each_network(64);
    run([shared_memory, two_hosts], &["random_calls"], ran_on_ours);
}

#[test]
fn threads_use_communicators_of_their_own() {
    run(mpirun_on_each_network(3), &["threads", "with-threads"], ran_on_ours);
}

#[test]
fn many_start_without_waiting_and_outlive_their_communicator() {
    run(mpirun_on_each_network(4), &["outstanding"], ran_on_ours);
}

#[test]
fn every_rank_gets_the_same_bits_in_every_run() {
    let mut digests = Vec::new();
    let jobs = [(); 2].map(|()| mpirun_on_each_network(7)).into_iter().flatten();
    run(jobs, &["sums"], |ended| digests.push(ended.quiet().stdout));
    assert_eq!(digests[..3], digests[3..]);
    for digests in digests {
        assert_eq!(digests, format!("{}\n", digests.lines().next().unwrap()).repeat(7));
    }
}

#[test]
fn communicators_take_bounded_memory_and_no_descriptors() {
    run([mpirun(2)], &["communicators"], ran_on_ours);
}

#[test]
fn a_waiting_rank_sleeps_and_still_takes_messages() {
    run(mpirun_on_each_network(3), &["waiting"], ran_on_ours);
}

#[test]
fn another_collective_or_another_root_is_reported() {
    for (case, what) in [("other_collective", ") has called MPI_"), ("other_root", ") has called MPI_Bcast with root ")]
    {
        run([mpirun(3)], &[case], |ended| assert_eq!(ended.stdout.matches(what).count(), 3, "{ended:?}"));
    }
}

#[test]
fn a_death_fails_every_survivor() {
    let mut jobs = mpirun_on_each_network(6);
    for job in &mut jobs {
        job.args(HIDE_EXIT);
    }
    run(jobs, &["death"], |ended| {
        assert!(ended.status == 42 && ended.stdout.matches("rank 5 (pid ").count() == 10, "{ended:?}");
    });
}

#[test]
fn the_hosts_own_run_when_ours_is_switched_off() {
    let mut job = mpirun(3);
    job.args(["--mca", "coll", "^estafet"]);
    run([job], &["outstanding_on_host"], |ended| assert_eq!(ended.quiet().counters("collectives"), [0; 3]));
}
