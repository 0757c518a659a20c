//! The C library as it is installed, and a program's own event loop.

use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use estafet::init;
use estafet_tests::c::{WARNINGS, compile, pkg_config};
use estafet_tests::launchers::Launcher;
use estafet_tests::{Job, estafet, finish, noise, prefix, program};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{await_signal, signal};

fn run(ranks: &str, btl: &str, program: &Path) -> Command {
    let mut command = estafet();
    command.args(["run", "-n", ranks, "--mca", "btl", btl]).arg(program);
    command
}

#[test]
fn the_header_is_clean_and_declares_exactly_what_the_library_exports() {
    let header = prefix().join("include/estafet.h");
    let library = prefix().join("lib/libestafet.so");
    for [compiler, language, standard] in [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]] {
        finish(program(compiler).args(WARNINGS).args(["-pedantic", "-fsyntax-only", language, standard]).arg(&header))
            .quiet();
    }
    let text = std::fs::read_to_string(header).unwrap();
    let exports = finish(program("nm").args(["-Dj", "--defined-only"]).arg(library));
    let code = text.lines().filter(|line| !line.trim_start().starts_with(['*', '/']));
    let names = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let mut declared: Vec<_> = names.filter(|name| name.starts_with("estafet_")).collect();
    declared.sort();
    assert_eq!(declared, Vec::from_iter(exports.stdout.lines()));
    assert_eq!(pkg_config("--modversion"), [env!("CARGO_PKG_VERSION")]);
}

#[test]
fn the_epoll_example_runs() {
    let scratch = tempfile::tempdir().unwrap();
    let example = compile("examples/epoll.c", &scratch.path().join("epoll"), &[]);
    let mut with_background = run("3", "sm", &example);
    with_background.env("ESTAFET_MCA_progress_background", "1");
    let hydra = Launcher::hydra().start(3, &program(&example));
    for mut job in [run("3", "sm", &example), run("3", "tcp", &example), with_background, hydra] {
        assert_eq!(finish(&mut job).quiet().stdout, "the token has made 300 hops\n");
    }
}

#[test]
fn bad_arguments_give_a_code_and_a_message() {
    let scratch = tempfile::tempdir().unwrap();
    finish(&mut program(compile("tests/c/arguments.c", &scratch.path().join("arguments"), &[]))).quiet();
}

/// Field case 47.
#[test]
fn a_host_stands_in_for_the_launcher_and_a_store_that_has_drifted_is_named() {
    let scratch = tempfile::tempdir().unwrap();
    finish(&mut program(compile("tests/c/host.c", &scratch.path().join("host"), &[]))).quiet();
}

/// Field case 26.
#[test]
fn clients_with_sanitizers_behave_as_usual() {
    let scratch = tempfile::tempdir().unwrap();
    for sanitizer in ["-fsanitize=address", "-fsanitize=thread"] {
        let client = compile("tests/c/sanitized.c", &scratch.path().join("client"), &[sanitizer]);
        for btl in ["sm", "tcp"] {
            // The sanitizers cannot place their shadows in every random layout.
            finish(run("2", btl, "setarch".as_ref()).arg("-R").arg(&client)).quiet();
        }
    }
}

/// Field cases 26 and 27.
#[test]
fn signals_and_libc_are_left_alone_and_a_fast_timer_does_no_harm() {
    let scratch = tempfile::tempdir().unwrap();
    let guest = compile("tests/c/guest.c", &scratch.path().join("guest.so"), &["-shared", "-fPIC"]);
    let loader = compile("tests/c/guest.c", &scratch.path().join("loader"), &["-DLOADER"]);
    for btl in ["sm", "tcp"] {
        finish(run("2", btl, &loader).arg(&guest)).quiet();
    }
    for launcher in [Launcher::open_mpi_4(), Launcher::hydra()] {
        finish(&mut launcher.start(2, program(&loader).arg(&guest))).quiet();
    }
}

#[test]
fn a_loop_of_the_programs_own_sleeps_and_misses_nothing() {
    Job::of(2).run_on_each(|| {
        let world = init().unwrap();
        if world.rank() == 1 {
            for round in 0..300 {
                await_signal(&world, 0);
                std::thread::sleep(Duration::from_micros(if round == 0 { 700_000 } else { round as u64 % 50 * 20 }));
                world.send(0, 1, &noise(round, round * 1000)).unwrap();
            }
            return;
        }
        let mut watched = [PollFd::from_borrowed_fd(world.descriptor().unwrap(), PollFlags::IN)];
        let mut turns_until = |done: &mut dyn FnMut() -> bool| {
            let turn = || {
                (!done())
                    .then(|| poll(&mut watched, world.arm().map(|it| it.try_into().unwrap()).as_ref()).unwrap())?;
                Some(world.progress())
            };
            std::iter::from_fn(turn).count()
        };
        for round in 0..300 {
            let (tell, told) = mpsc::channel();
            let check = move |result: estafet::Result<(Vec<u8>, _)>| result.unwrap().0 == noise(round, round * 1000);
            world.irecv(1, 1, vec![0; round * 1000]).unwrap().on_completion(move |it| tell.send(check(it)).unwrap());
            signal(&world, 1);
            let turns = turns_until(&mut || told.try_recv().inspect(|&is_right| assert!(is_right)).is_ok());
            assert!(round > 0 || turns < 30, "{turns} turns");
        }
        let (ask, asked) = mpsc::channel();
        let (answer, answered) = mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(|| asked.into_iter().for_each(|()| answer.send(()).map(|()| world.wake()).unwrap()));
            for _ in 0..2000 {
                ask.send(()).unwrap();
                turns_until(&mut || answered.try_recv().is_ok());
            }
            drop(ask);
        });
    });
}
