//! The programs in `tests/mpi`.

use estafet_tests::{Ended, Sandbox, compile, compile_component, finish, mpirun, mpirun_in, under_gdb};

/// With a limit that the programs' longer messages pass.
const TCP: [&str; 6] = ["--mca", "pml_estafet_btl", "tcp", "--mca", "pml_estafet_btl_tcp_eager_limit", "64k"];
const THREADS: &str = "with-threads";

/// `words` are the program, its case and maybe `THREADS`.
fn run(ranks: usize, options: &[&str], words: &[&str]) -> Ended {
    let scratch = tempfile::tempdir().unwrap();
    finish(mpirun(ranks).args(options).arg(compile(words[0], scratch.path())).args(&words[1..]))
}

macro_rules! entry_points {
    ($($case:ident)*) => {$(
        #[test]
        fn $case() {
            run(2, &[], &["entry_points", stringify!($case)]).quiet().carried_by_estafet(2);
            let copying = ["--mca", "pml_estafet_pml_rendezvous", "copy"];
            run(2, &copying, &["entry_points", stringify!($case), THREADS]).quiet().carried_by_estafet(2);
            run(2, &TCP, &["entry_points", stringify!($case)]).quiet().carried_by_estafet(2);
        }
    )*};
}

entry_points!(modes datatypes wide_elements probes strided_claims cancels late_cancels);
entry_points!(truncation largest_tag communicators);

#[test]
fn a_flood_takes_bounded_memory() {
    let job = run(2, &[], &["jobs", "flood"]).quiet().carried_by_estafet(2);
    assert!(job.counters("starved_sends").iter().sum::<u64>() > 0);
}

#[test]
fn with_a_tiny_budget_the_last_send_can_be_received_first() {
    let job =
        run(2, &["--mca", "pml_estafet_pml_peer_credit", "1k"], &["jobs", "last_first"]).quiet().carried_by_estafet(2);
    // The first rank to have started all its sends then lends the other more credit.
    assert!(job.counters("starved_sends").iter().any(|&sends| sends > 9000), "{}", job.stderr);
}

#[test]
fn all_that_is_owed_arrives_after_an_immediate_finalize() {
    // The send that nobody receives may be reported.
    for options in [&[][..], &TCP] {
        run(2, options, &["jobs", "early_finalize"]).carried_by_estafet(2);
    }
}

#[test]
fn a_spawned_job_talks_to_its_parents() {
    run(2, &[], &["jobs", "spawn"]).quiet().carried_by_estafet(4);
}

#[test]
fn two_halves_of_a_job_connect_a_hundred_times() {
    run(4, &[], &["jobs", "halves"]).quiet().carried_by_estafet(4);
}

#[test]
fn a_job_finishes_after_a_debugger_has_held_it() {
    let scratch = tempfile::tempdir().unwrap();
    let mut job = mpirun(3);
    job.arg(compile("jobs", scratch.path())).arg("ring");
    // `estafet exec` comes first, and becomes the debugger.
    let words: Vec<_> = job.get_args().collect();
    let (ours, theirs) = words.split_at(words.iter().position(|&word| word == "mpirun.openmpi").unwrap());
    let debugger = under_gdb(estafet_tests::program(theirs[0]).args(&theirs[1..]));
    let ended = finish(estafet_tests::estafet().args(ours).arg(debugger.get_program()).args(debugger.get_args()));
    let output = ended.carried_by_estafet(3).stdout;
    assert!(output.matches("table: rank ").count() == 3 && output.contains("exited normally"), "{output}");
}

#[test]
fn ranks_that_have_chosen_different_pmls_are_told_who_chose_what() {
    for odd_one in [0, 1] {
        let choose = format!("[ $OMPI_COMM_WORLD_RANK = {odd_one} ] && export OMPI_MCA_pml=ob1; exec \"$@\"");
        run(2, &["sh", "-c", &choose, "sh"], &["jobs", "ring"]).failed(&["selected pml estafet", "selected pml ob1"]);
    }
}

#[test]
fn a_death_reaches_the_error_handler_with_its_cause() {
    // The shell keeps mpirun from ending the job before rank 0 has noticed.
    let job = run(2, &["sh", "-c", "\"$@\"; s=$?; [ $s = 137 ] && exec sleep 600; exit $s", "sh"], &["jobs", "death"]);
    assert!(job.stdout.starts_with("rank 1 (pid ") && job.stdout.contains("out-of-memory killer"), "{job:?}");
    assert_eq!(job.status, 42);
}

/// Set `COLD_STARTS` for more than three.
#[test]
fn sixty_four_unprivileged_ranks_gather_from_a_cold_start() {
    let sandbox = Sandbox::create();
    let jobs = compile("jobs", sandbox.path());
    let starts = std::env::var("COLD_STARTS").map_or(3, |starts| starts.parse().unwrap());
    for case in std::iter::repeat_n("cold_gather", starts).chain(["cold_alltoall"]) {
        let mut command = mpirun_in(sandbox.path(), 64);
        command.args(["--mca", "coll_tuned_use_dynamic_rules", "1", "--mca", "coll_tuned_gather_algorithm", "3"]);
        let job = finish(&mut sandbox.unprivileged(command.arg(&jobs).arg(case))).quiet().carried_by_estafet(64);
        assert!(job.counters("links").iter().all(|&links| links >= 63));
    }
}

#[test]
fn threads_return_from_all_four_kinds_of_wait() {
    for (transport, spin_time) in [(&[][..], "5ms"), (&[], "0us"), (&TCP, "5ms"), (&TCP, "0us")] {
        run(
            2,
            &[transport, &["--mca", "pml_estafet_progress_spin_time", spin_time]].concat(),
            &["waits", "threads", THREADS],
        )
        .quiet()
        .carried_by_estafet(2);
    }
}

#[test]
fn each_kind_of_test_finds_nothing_too_early_and_is_enough_to_make_progress() {
    for options in [&[][..], &TCP, &["--mca", "mpi_yield_when_idle", "1"]] {
        run(2, options, &["waits", "tests"]).quiet().carried_by_estafet(2);
    }
}

#[test]
fn a_wait_for_all_copes_with_the_hosts_requests_and_their_failures() {
    run(2, &[], &["waits", "mixed", THREADS]).carried_by_estafet(2);
}

#[test]
fn a_rank_whose_messages_are_always_there_still_drives_the_host() {
    run(2, &[], &["waits", "never_idle"]).quiet().carried_by_estafet(2);
}

#[test]
fn every_call_drives_the_host_while_a_window_or_a_collective_of_its_own_is_open() {
    for case in ["open_window", "open_collective"] {
        run(2, &["--mca", "coll", "^estafet", "--mca", "osc", "^estafet,ucx"], &["host_progress", case])
            .quiet()
            .carried_by_estafet(2);
    }
}

#[test]
fn an_offloaded_collective_is_driven_and_not_slept_on() {
    let scratch = tempfile::tempdir().unwrap();
    compile_component("mca_coll_offload", scratch.path());
    let program = compile("host_progress", scratch.path());
    let path = format!("{}:SYSTEM_DEFAULT", scratch.path().display());
    for (communicators, case) in [("all", "open_collective"), ("copies", "offloaded_wait")] {
        let mut command = mpirun(2);
        command.env("OMPI_MCA_mca_base_component_path", &path).env("TEST_OFFLOAD", communicators);
        command.args(["--mca", "pml_estafet_progress_spin_time", "0us"]);
        finish(command.arg(&program).arg(case)).quiet().carried_by_estafet(2);
    }
}

#[test]
fn freed_requests_are_released_without_a_wait() {
    for options in [&[][..], &TCP] {
        run(2, options, &["jobs", "freed_sends"]).quiet().carried_by_estafet(2);
    }
}

#[test]
fn a_waiting_thread_holds_its_communicator() {
    run(2, &[], &["waits", "freed_meanwhile", THREADS]).quiet().carried_by_estafet(2);
}

#[test]
fn every_kind_of_wait_sleeps() {
    run(2, &[], &["waits", "sleeping"]).quiet().carried_by_estafet(2);
    run(2, &[], &["waits", "sleeping", THREADS]).quiet().carried_by_estafet(2);
    run(2, &TCP, &["waits", "sleeping"]).quiet().carried_by_estafet(2);
}

#[test]
fn one_sided_calls_reach_a_rank_that_waits() {
    for osc in ["rdma", "pt2pt"] {
        run(2, &["--mca", "osc", osc], &["waits", "one_sided"]).quiet().carried_by_estafet(2);
    }
}

#[test]
fn a_collective_component_may_wait_while_a_communicator_is_made() {
    let scratch = tempfile::tempdir().unwrap();
    compile_component("mca_coll_nested", scratch.path());
    let program = compile("waits", scratch.path());
    let path = format!("{}:SYSTEM_DEFAULT", scratch.path().display());
    for how in ["receive", "request"] {
        let mut command = mpirun(2);
        command.env("OMPI_MCA_mca_base_component_path", &path).env("TEST_NESTED_WAIT", how);
        let job = finish(command.arg(&program).args(["duplicates", THREADS])).quiet().carried_by_estafet(2);
        assert_eq!(job.stdout.matches("nested wait ended").count(), 40);
    }
}
