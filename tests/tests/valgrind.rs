//! The paths that C takes, under valgrind's memcheck.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use estafet_tests::c::{self, provider_client};
use estafet_tests::{around, compile, estafet, finish, mpirun, prefix, program, root, start};

/// Memcheck cannot see another process write by CMA, and would take those bytes for undefined.
fn checked(client: &Path, leaks: &str) -> Command {
    let suppressions = format!("--suppressions={}", root().join("tests/valgrind.supp").display());
    let leaks = format!("--leak-check={leaks}");
    let options =
        ["--error-exitcode=9", "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite", "--fair-sched=yes"];
    let mut command = around(&[&["valgrind", "-q", &suppressions, &leaks], &options[..]].concat(), &program(client));
    command.env("ESTAFET_MCA_pml_rendezvous", "get");
    command
}

fn under(mut launcher: Command, rank: &Command) -> Command {
    launcher.arg(rank.get_program()).args(rank.get_args()).env("ESTAFET_MCA_pml_rendezvous", "get");
    launcher
}

#[test]
fn the_c_api_is_clean() {
    let scratch = tempfile::tempdir().unwrap();
    let built = |source| checked(&c::compile(source, &scratch.path().join("client"), &[]), "full");
    for source in ["tests/c/arguments.c", "tests/c/host.c"] {
        drop(finish(&mut built(source)).ok());
    }
    for (source, btl) in
        ["examples/epoll.c", "tests/c/sanitized.c"].into_iter().flat_map(|it| [(it, "sm"), (it, "tcp")])
    {
        let mut run = estafet();
        run.args(["run", "-n", "2", "--mca", "btl", btl]);
        finish(&mut under(run, &built(source))).ok();
    }
}

#[test]
fn the_provider_is_clean() {
    let scratch = tempfile::tempdir().unwrap();
    let (client, cases) = provider_client(scratch.path());
    for case in cases {
        let mut command = checked(&client, "full");
        command.env("FI_PROVIDER", "estafet").env("FI_PROVIDER_PATH", prefix().join("lib/libfabric"));
        finish(command.arg(case).env("TEST_UNDER_VALGRIND", "1")).ok();
    }
}

/// Open MPI has leaks of its own.
#[test]
fn the_plug_in_is_clean() {
    let scratch = tempfile::tempdir().unwrap();
    let entry_points = compile("entry_points", scratch.path());
    let pvars = compile("pvars", scratch.path());
    for case in "modes datatypes probes truncation largest_tag cancels communicators".split(' ') {
        let mut rank = checked(&entry_points, "no");
        rank.arg(case).args((case == "probes").then_some("with-threads"));
        finish(&mut under(mpirun(2), &rank)).carried_by_estafet(2);
    }
    finish(&mut under(mpirun(2), checked(&pvars, "no").arg("early"))).carried_by_estafet(2);
}

#[test]
fn datatypes_collectives_and_windows_are_clean() {
    let scratch = tempfile::tempdir().unwrap();
    let programs: [(_, &[_]); 5] = [
        ("datatypes", &["1", "40"]),
        ("collectives", &["random_calls"]),
        ("collectives", &["outstanding"]),
        ("windows", &["everything"]),
        ("windows", &["mistakes"]),
    ];
    for (name, words) in programs {
        let mut rank = checked(&compile(name, scratch.path()), "no");
        let mut job = under(mpirun(3), rank.args(words));
        start(&mut job).within(Duration::from_secs(600)).finish().ok();
    }
}
