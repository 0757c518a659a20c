//! Switching Estafet on and off, its parameters inside Open MPI, and hosts that do not fit.

use std::fs;
use std::path::Path;
use std::process::Command;

use estafet_tests::{
    Sandbox, compile, compile_component, estafet, estafet_in, finish, mpirun, mpirun_in, prefix, program,
};

const MPIRUN: &str =
    "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo -n 2";
const ONE_LINE: &str = concat!("estafet: version ", env!("CARGO_PKG_VERSION"), ": transports self,sm,tcp\n");

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
}

#[test]
fn the_settings_of_env_serve_a_shell_and_a_module_and_keep_existing_paths() {
    let sandbox = Sandbox::create();
    let odd = sandbox.path().join("it's $(odd) `here`! [x] {y} \"z\"");
    fs::create_dir(&odd).unwrap();
    for part in ["bin", "lib"] {
        fs::rename(sandbox.path().join(part), odd.join(part)).unwrap();
    }
    compile("jobs", sandbox.path());
    for (format, shell, load, unload) in [
        ("sh", "sh", ". ./settings", ""),
        ("csh", "tcsh", "source ./settings", ""),
        ("modulefile", "bash", ". /usr/share/modules/init/bash; module load ./settings", "module unload ./settings"),
    ] {
        let settings =
            finish(estafet_in(&odd).args(["env", "--format", format, "--launcher", "mpirun.openmpi"])).quiet().stdout;
        write(&sandbox.path().join("settings"), &settings);
        let script = |text: String| {
            let mut command = program(shell);
            command.current_dir(sandbox.path()).env("ESTAFET_MCA_pml_show_transports", "1").arg("-c").arg(text);
            command
        };
        assert_eq!(finish(&mut script(format!("{load}; {MPIRUN} ./jobs ring"))).ok().stderr, ONE_LINE, "{format}");
        let mut show = script(format!("{load}; printenv OMPI_MCA_mca_base_component_path"));
        let path = finish(show.env("OMPI_MCA_mca_base_component_path", "/site")).quiet().stdout;
        assert!(path.starts_with(&format!("{}/lib/openmpi4:/site", odd.display())), "{format}: {path}");
        finish(&mut script(format!("{load}; {MPIRUN} --mca pml ob1 ./jobs ring")))
            .failed(&["`--mca pml ob1` conflicts"]);
        if !unload.is_empty() {
            finish(&mut script(format!(
                "{load}; {unload}; ! env | grep -e ^OMPI_ -e ^ESTAFET_P && {MPIRUN} ./jobs ring"
            )))
            .quiet();
        }
    }
}

#[test]
fn exec_serves_a_wrapper_script_and_a_lone_program() {
    let scratch = tempfile::tempdir().unwrap();
    let jobs = compile("jobs", scratch.path());
    // Debian's `mpirun` may be another MPI's.
    std::os::unix::fs::symlink("/usr/bin/mpirun.openmpi", scratch.path().join("mpirun")).unwrap();
    let exec = |words: &[&str]| {
        let mut command = estafet();
        command.env("PATH", format!("{}:{}", scratch.path().display(), std::env::var("PATH").unwrap()));
        command.envs(["oob", "btl"].map(|part| (format!("OMPI_MCA_{part}_tcp_if_include"), "lo")));
        finish(command.args(["exec", "--mca", "pml_show_counters", "1"]).args(words))
    };
    exec(&["sh", "-c", &format!("{MPIRUN} {} ring", jobs.display())]).quiet().carried_by_estafet(2);
    exec(&[jobs.to_str().unwrap(), "ring"]).quiet().carried_by_estafet(1);
}

#[test]
fn nothing_runs_on_ob1_in_silence() {
    finish(mpirun(2).args(["--mca", "pml", "ob1", "true"])).failed(&["`--mca pml ob1` conflicts"]);
    finish(mpirun(1).args(["true", ":", "-n", "1", "-x", "OMPI_MCA_pml=^estafet", "true"])).failed(&["conflicts"]);
    finish(mpirun(2).env("OMPI_MCA_pml", "ucx").arg("true")).failed(&["OMPI_MCA_pml=ucx conflicts"]);
    finish(estafet().args(["exec", "mpiexec.mpich", "-n", "2", "true"]))
        .failed(&["is built on ch4:ucx", "built on libfabric"]);
    let sandbox = Sandbox::create();
    fs::remove_dir_all(sandbox.path().join("lib")).unwrap();
    // Nor does it borrow the plug-in of an installation that has switched this shell.
    finish(mpirun_in(sandbox.path(), 2).env("ESTAFET_PREFIX", prefix()).arg("true"))
        .failed(&["holds no plug-in for Open MPI 4.1", "cargo xtask install"]);
}

/// The other host is this one, reached by a remote shell that passes on no environment, as ssh does.
#[test]
fn parameters_reach_ranks_on_other_hosts() {
    let sandbox = Sandbox::create();
    let script = sandbox.path().join("remote-shell");
    write(
        &script,
        "shift; exec env -i PATH=\"$PATH\" HOME=\"$HOME\" TMPDIR=\"$(mktemp -d -p \"$(dirname \"$0\")\")\" sh -c \"$*\"",
    );
    let mut command = mpirun(2);
    command.env("ESTAFET_MCA_btl_sm_eager_limit", "1k").args([
        "--mca",
        "plm_rsh_agent",
        &format!("sh {}", script.display()),
    ]);
    command.args([
        "--mca",
        "plm_rsh_no_tree_spawn",
        "1",
        "--leave-session-attached",
        "--host",
        "elsewhere:2",
        "--mca",
        "if_base_do_not_resolve",
        "1",
    ]);
    let job = finish(command.arg(compile("jobs", sandbox.path())).arg("ring")).carried_by_estafet(2);
    assert_eq!(job.counters("rendezvous_sends"), [1, 1]);
}

/// Each source sets a value that is refused, so the error tells which has won.
#[test]
fn every_spelling_of_a_parameter_has_its_place_in_one_order() {
    let sandbox = Sandbox::create();
    let jobs = compile("jobs", sandbox.path());
    let home = sandbox.path();
    let file = |name: &'static str, line: &'static str| move |_: &mut Command| write(&home.join(name), line);
    type Source<'a> = (&'a dyn Fn(&mut Command), &'a str);
    let sources: [Source<'_>; 7] = [
        (&file("etc/estafet-mca-params.conf", "btl = site"), "site"),
        (&file(".estafet/mca-params.conf", "btl = user"), "user"),
        (&file(".openmpi/mca-params.conf", "pml_estafet_btl = host"), "host"),
        (&|command| _ = command.env("ESTAFET_MCA_btl", "variable"), "variable"),
        (&|command| _ = command.env("OMPI_MCA_pml_estafet_btl", "host-variable"), "host-variable"),
        (&|command| _ = command.args(["--mca", "pml_estafet_btl", "option"]), "option"),
        (&file("etc/estafet-mca-params-override.conf", "btl = override"), "override"),
    ];
    for strongest in 0..sources.len() {
        // Not through `exec`, which would refuse some of the values itself.
        let mut command = program("mpirun.openmpi");
        command.args(MPIRUN.split(' ').skip(1)).env("HOME", home).env("OMPI_MCA_pml", "estafet");
        command.env("OMPI_MCA_mca_base_component_path", format!("{}/lib/openmpi4:SYSTEM_DEFAULT", home.display()));
        for (set, _) in sources[..=strongest].iter() {
            set(&mut command);
        }
        finish(command.arg(&jobs).arg("ring")).failed(&[&format!("btl cannot be \"{}\"", sources[strongest].1)]);
    }
}

#[test]
fn the_hosts_own_btl_list_does_not_choose_our_transports_and_a_misspelt_name_is_reported_once() {
    let scratch = tempfile::tempdir().unwrap();
    let stock = fs::read_to_string("/etc/openmpi/openmpi-mca-params.conf").unwrap();
    assert!(stock.lines().any(|line| line.starts_with("btl") && line.contains('^')), "this is not Debian's stock file");
    let mut command = mpirun(3);
    command.args([
        "--mca",
        "btl",
        "self",
        "--mca",
        "pml_estafet_pml_show_transports",
        "1",
        "--mca",
        "pml_estafet_blt",
        "sm",
    ]);
    let job = finish(command.arg(compile("jobs", scratch.path())).arg("ring")).carried_by_estafet(3);
    assert_eq!(
        [ONE_LINE, "the nearest is btl\n"].map(|line| job.stderr.matches(line).count()),
        [1, 1],
        "{}",
        job.stderr
    );
}

#[test]
fn a_host_that_does_not_fit_is_refused_by_name() {
    let scratch = tempfile::tempdir().unwrap();
    let jobs = compile("jobs", scratch.path());
    let disguise = compile_component("other_host", scratch.path());
    for (host, message) in [
        ("newer", &["built for Open MPI 4.1.", "loaded by 5.0.7", "--mpicc"][..]),
        ("debug", &["another configuration", "ompi_request_t has", "--mpicc"]),
        ("cuda", &["accepts GPU buffers", "opal_cuda_support 0"]),
    ] {
        let preload = format!("LD_PRELOAD={}", disguise.display());
        finish(mpirun(2).env("TEST_HOST", host).args(["-x", &preload]).arg(&jobs).arg("ring")).failed(message);
    }
}

#[test]
fn the_plug_in_exports_one_symbol_and_needs_no_atomics_library() {
    let plug_in = prefix().join("lib/openmpi4/mca_pml_estafet.so");
    let symbols = |which| finish(program("nm").args(["-D", "-j", which]).arg(&plug_in)).ok().stdout;
    assert_eq!(symbols("--defined-only"), "mca_pml_estafet_component\n");
    assert!(!symbols("--undefined-only").contains("__sync_") && !symbols("--undefined-only").contains("__atomic_"));
}
