//! The cases of `tests/mpi/stalls.c`, and the random programs.

use estafet_tests::{Ended, HIDE_EXIT, compile, finish, mpirun};

const TCP: [&str; 3] = ["--mca", "pml_estafet_btl", "tcp"];

fn run(ranks: usize, options: &[&str], case: &str) -> Ended {
    let scratch = tempfile::tempdir().unwrap();
    finish(
        mpirun(ranks).env("TEST_FLAGS", scratch.path()).args(options).arg(compile("stalls", scratch.path())).arg(case),
    )
}

fn run_on_both_transports(case: &str) {
    for options in [&[][..], &TCP] {
        run(2, options, case).quiet().carried_by_estafet(2);
    }
}

#[test]
fn ranks_that_send_before_they_receive_are_buffered() {
    run_on_both_transports("sends_first");
}

#[test]
fn all_arrives_while_the_sender_is_outside_mpi() {
    run_on_both_transports("absent_sender");
}

#[test]
fn a_long_message_needs_few_tests() {
    let tests: u32 = run(2, &[], "rare_tests").quiet().carried_by_estafet(2).stdout.trim().parse().unwrap();
    // One narrow ring for each test makes 33. An idle machine needs 2 to 4, and one whose CPUs are all busy up to 10.
    assert!(tests <= 16, "{tests}");
}

#[test]
fn the_first_buffered_sends_share_room_for_one() {
    run_on_both_transports("first_bsends");
}

#[test]
fn sends_that_have_returned_survive_an_exit() {
    for options in [&[][..], &TCP] {
        let job = run(2, &[options, &HIDE_EXIT].concat(), "sudden_exit");
        assert_eq!((job.status, &job.stdout[..]), (42, "all have arrived\n"), "{job:?}");
    }
}

#[test]
fn only_a_members_death_fails_a_receive_from_any_source() {
    for options in [&[][..], &TCP] {
        let job = run(2, options, "dead_stranger");
        assert_eq!((job.status, &job.stdout[..]), (42, "all have arrived\n"), "{job:?}");
        let job = run(3, &[options, &HIDE_EXIT].concat(), "dead_member");
        assert!(job.status == 42 && job.stdout.starts_with("rank 2 (pid "), "{job:?}");
    }
}

/// Set `RANDOM_SEEDS` for more than one.
#[test]
fn a_random_program_gets_every_byte() {
    let scratch = tempfile::tempdir().unwrap();
    let program = compile("random", scratch.path());
    let little_credit = ["--mca", "pml_estafet_pml_peer_credit", "1k"];
    for seed in 0..std::env::var("RANDOM_SEEDS").map_or(1, |seeds| seeds.parse().unwrap()) {
        for (ranks, options, threads) in [(2, &[][..], "1"), (3, &[], "3"), (3, &TCP, "2"), (2, &little_credit, "1")] {
            let mut job = mpirun(ranks);
            job.args(options).arg(&program).args([&seed.to_string(), "40", threads]);
            finish(&mut job).quiet().carried_by_estafet(ranks);
        }
    }
}

#[test]
fn random_datatypes_move_the_bytes_that_the_host_packs() {
    let scratch = tempfile::tempdir().unwrap();
    let program = compile("datatypes", scratch.path());
    let by_put = ["--mca", "pml_estafet_pml_rendezvous", "put"];
    for (seed, (ranks, options)) in [(2, &[][..]), (2, &TCP), (3, &by_put), (1, &[])].into_iter().enumerate() {
        finish(mpirun(ranks).args(options).arg(&program).args([&seed.to_string(), "400"]))
            .quiet()
            .carried_by_estafet(ranks);
    }
}
