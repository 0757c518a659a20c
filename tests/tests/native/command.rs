//! `estafet run` and `info`, and the page of parameters.

use std::fs;

use estafet_tests::{Sandbox, around, estafet, estafet_in, finish, prefix, program, root, start};
use rustix::process::Signal;

fn run(ranks: &str, script: &str) -> std::process::Command {
    let mut command = estafet();
    command.args(["run", "-n", ranks, "sh", "-c", script]);
    command
}

#[test]
fn run_forwards_output_and_arguments() {
    let job =
        finish(run("3", "echo $ESTAFET_RANK/$ESTAFET_SIZE \"$@\"; echo oh >&2").args(["sh", "-n", "--mca", "a b"]))
            .ok();
    let mut lines: Vec<_> = job.stdout.lines().collect();
    lines.sort();
    assert_eq!(
        (lines, &job.stderr[..]),
        (vec!["0/3 -n --mca a b", "1/3 -n --mca a b", "2/3 -n --mca a b"], "oh\noh\noh\n")
    );
}

#[test]
fn run_ends_the_job_with_the_status_of_the_first_failure() {
    let stubborn = finish(&mut run("3", "trap '' TERM; [ $ESTAFET_RANK = 1 ] && exit 7; sleep 600; exit 3"));
    assert_eq!(stubborn.failed(&["rank 1 (pid", "exited with status 7"]).status, 7);
    let killed = finish(&mut run("2", "[ $ESTAFET_RANK = 1 ] && kill -SEGV $$; sleep 600"));
    assert_eq!(killed.failed(&["rank 1 (pid", "SIGSEGV"]).status, 139);
    assert_eq!(finish(&mut run("2", "kill -40 $$")).failed(&["signal 40"]).status, 168);
    let mut deaf = program("env");
    deaf.arg("--ignore-signal=CHLD").arg(estafet().get_program()).args(run("1", "exit 5").get_args());
    assert_eq!(finish(&mut deaf).status, 5);
    finish(estafet().args(["run", "-n", "2", "no-such-program"])).failed(&["cannot start \"no-such-program\""]);
}

#[test]
fn run_raises_a_soft_limit_on_descriptors_that_its_ranks_outnumber() {
    finish(&mut around(&["prlimit", "--nofile=20:200"], &run("40", "true"))).quiet();
}

#[test]
fn the_manual_has_a_page_for_each_command() {
    for (page, option) in [("estafet", "mca"), ("estafet-stuck", "merge"), ("estafet-run", "hold")] {
        let text = fs::read_to_string(prefix().join(format!("share/man/man1/{page}.1"))).unwrap();
        assert!(text.contains(&format!(".TH {page} 1")) && text.contains(option), "{text}");
    }
}

#[test]
fn the_installation_has_completions_a_versioned_library_and_its_commit() {
    let script = ". share/bash-completion/completions/estafet; COMP_WORDS=(estafet doc); COMP_CWORD=1; \
        _estafet estafet doc estafet; echo $COMPREPLY; objdump -p lib/libestafet.so | grep -o 'libestafet.*'";
    let printed = finish(program("bash").current_dir(prefix()).args(["-c", script])).quiet().stdout;
    assert!(printed.starts_with("doctor\n") && printed.ends_with("libestafet.so.1\n"), "{printed}");
    assert!(finish(estafet().arg("--version")).stdout.contains(" (commit "));
}

#[test]
fn run_forwards_signals() {
    let mut job =
        start(&mut run("2", "exec 2> /dev/null; trap 'echo caught' USR1; echo ready; while :; do sleep 0.05; done"));
    job.await_output("ready", 2);
    job.signal(Signal::USR1);
    job.await_output("caught", 2);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().status, 143);
}

#[test]
fn run_gives_the_ranks_cores_in_turn() {
    let mut command = estafet();
    command.args([
        "run",
        "-n",
        "3",
        "--bind-to",
        "core",
        "sh",
        "-c",
        "echo $ESTAFET_RANK $(taskset -pc $$ | cut -d: -f2)",
    ]);
    let mut places: Vec<_> = finish(&mut command).quiet().stdout.lines().map(String::from).collect();
    places.sort();
    let cores = finish(program("sh").args(["-c", "lscpu -p=core | grep -v '#' | sort -u"])).ok().stdout.lines().count();
    let is_same = |one: usize, other: usize| places[one][1..] == places[other][1..];
    assert_eq!((is_same(0, 1), is_same(0, 2)), (cores == 1, cores <= 2), "{places:?}");
}

#[test]
fn info_shows_each_value_and_where_it_came_from() {
    let sandbox = Sandbox::create();
    let info = || {
        let mut command = estafet_in(sandbox.path());
        command.env("HOME", sandbox.path()).args(["info", "sm_eager"]);
        command
    };
    let heading =
        |command: &mut std::process::Command| finish(command).quiet().stdout.lines().next().unwrap().to_owned();
    assert_eq!(heading(&mut info()), "btl_sm_eager_limit = 64k  (default)");
    for (file, text, value) in [
        ("etc/estafet-mca-params.conf", "btl_sm_eager_limit = 1k\n", "1k"),
        (".estafet/mca-params.conf", "\u{feff}# mine\r\n\r\n BTL_SM_EAGER_LIMIT = \"2K\" \r\n", "2k"),
    ] {
        let path = sandbox.path().join(file);
        fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(&path, text)).unwrap();
        assert!(heading(&mut info()).starts_with(&format!("btl_sm_eager_limit = {value}  (set by {}", path.display())));
    }
    let mut command = info();
    assert!(
        heading(command.env("ESTAFET_MCA_btl_sm_eager_limit", "3k"))
            .ends_with("3k  (set by ESTAFET_MCA_btl_sm_eager_limit)")
    );
    assert!(heading(command.args(["--mca", "btl_sm_eager_limit", "4k"])).ends_with("4k  (set by --mca)"));
}

#[test]
fn a_bad_value_is_refused_and_a_misspelt_name_gets_one_warning_per_job() {
    finish(run("2", "true").env("ESTAFET_MCA_btl_sm_eager_limit", "lots"))
        .failed(&["btl_sm_eager_limit cannot be \"lots\""]);
    let job = estafet_tests::Job::of(3).mca("btl_sm_eagre_limit", "1k").run(|| drop(estafet::init().unwrap()));
    assert_eq!(job.ok().saying(&["the nearest is btl_sm_eager_limit"]).stderr.lines().count(), 1);
}

/// With `UPDATE_DOCS=1` it rewrites the list.
#[test]
fn the_page_of_parameters_lists_their_declarations() {
    const HEADING: &str = "\n## Every parameter\n";
    let mut specs = estafet_engine::all_params();
    specs.sort_by_key(|spec| spec.name);
    let mut list = String::from("\n| Name | Default | Takes | Meaning |\n|---|---|---|---|\n");
    for spec in specs {
        list += &format!("| `{}` | {} | {} | {} |\n", spec.name, spec.default, spec.kind, spec.help);
    }
    let path = root().join("docs/parameters.md");
    let page = fs::read_to_string(&path).unwrap();
    let (prose, listed) = page.split_once(HEADING).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, [prose, HEADING, &list].concat()).unwrap();
    }
    assert!(listed == list, "run this test with UPDATE_DOCS=1");
}
