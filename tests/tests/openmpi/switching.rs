//! Switching Estafet on and off, its parameters inside Open MPI, and hosts that do not fit.

use std::fs;
use std::path::Path;
use std::process::Command;

use estafet_tests::{Sandbox, compile, conda, estafet, estafet_in, finish, mpirun, mpirun_in, prefix, program, root};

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
    let lmod = format!(". {}; module load settings", conda("lmod/lmod/lmod/init/bash").display());
    for (format, shell, load, unload) in [
        ("sh", "sh", ". modules/settings", ""),
        ("csh", "tcsh", "source modules/settings", ""),
        ("modulefile", "bash", ". /usr/share/modules/init/bash; module load settings", "module unload settings"),
        ("modulefile", "bash", &lmod, "module unload settings"),
    ] {
        // Lmod's own translation of a modulefile fails on a quotation mark.
        let odd = if load == lmod { &prefix() } else { &odd };
        let settings =
            finish(estafet_in(odd).args(["env", "--format", format, "--launcher", "mpirun.openmpi"])).quiet().stdout;
        write(&sandbox.path().join("modules/settings"), &settings);
        let script = |text: String| {
            let mut command = program(shell);
            command.env("MODULEPATH", sandbox.path().join("modules")).env("HOME", sandbox.path());
            command.current_dir(sandbox.path()).env("ESTAFET_MCA_pml_show_transports", "1").arg("-c").arg(text);
            command
        };
        assert_eq!(finish(&mut script(format!("{load}; {MPIRUN} ./jobs ring"))).ok().stderr, ONE_LINE, "{format}");
        let mut show = script(format!("{load}; printenv OMPI_MCA_mca_base_component_path"));
        let path = finish(show.env("OMPI_MCA_mca_base_component_path", "/site")).quiet().stdout;
        assert!(path.starts_with(&format!("{}/lib/openmpi4:/site", odd.display())), "{format}: {path}");
        finish(&mut script(format!("{load}; {MPIRUN} --mca pml ob1 ./jobs ring"))).quiet();
        if !unload.is_empty() {
            let show = "env | grep -e ^OMPI_ -e ^ESTAFET_P -e ^PATH= | sort";
            let mut command = script(format!("{show}; {load}; estafet --version; {unload}; {show}"));
            let shown = finish(command.env("OMPI_MCA_pml", "ob1").env("PATH", "/usr/bin:/bin")).quiet().stdout;
            let (before, rest) = shown.split_once("estafet 0.").expect("the module puts the command on PATH");
            assert_eq!(before, rest.split_once('\n').unwrap().1, "{load}");
            let described = format!("{load}; module help settings; module whatis settings");
            finish(&mut script(described)).ok().saying(&["opts out with", "carries the messages of Open MPI 4.1"]);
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
fn the_hosts_options_are_followed_or_reported_once() {
    let scratch = tempfile::tempdir().unwrap();
    let jobs = compile("jobs", scratch.path());
    let run = |options: &str| {
        let mut command = mpirun(3);
        command.env("ESTAFET_MCA_pml_show_transports", "1").args(options.split_whitespace());
        finish(command.arg(&jobs).arg("ring")).carried_by_estafet(3).stderr
    };
    let stock = fs::read_to_string("/etc/openmpi/openmpi-mca-params.conf").unwrap();
    assert!(stock.lines().any(|line| line.starts_with("btl") && line.contains('^')), "this is not Debian's stock file");
    for (options, said) in [
        ("--mca btl ^openib", ONE_LINE),
        ("--mca btl self,tcp", "transports self,tcp\n"),
        ("--mca btl self,vader,openib", "transports self,sm\n"),
        ("--mca btl self,tcp --mca pml_estafet_btl self,sm", "transports self,sm\n"),
        ("--mca btl_vader_single_copy_mechanism none --mca pml_estafet_pml_rendezvous get", "get_bytes=0 "),
        ("--mca btl self", "Open MPI's btl=self does not apply"),
        ("--mca pml_monitoring_enable 1", "pml_monitoring_enable=1 does not apply"),
        ("--mca pml_estafet_blt sm", "the nearest is btl\n"),
    ] {
        let stderr = run(options);
        assert_eq!(stderr.matches(said).count(), if said.contains("_bytes") { 3 } else { 1 }, "{options}: {stderr}");
    }
}

#[test]
fn info_shows_what_is_set_through_open_mpi() {
    let mut info = estafet();
    info.envs([("OMPI_MCA_btl", "self,tcp"), ("OMPI_MCA_pml_estafet_pml_peer_credit", "1m")]);
    let listing: serde_json::Value =
        serde_json::from_str(&finish(info.args(["info", "--set", "--json"])).quiet().stdout).unwrap();
    let origins =
        Vec::from_iter(listing["parameters"].as_array().unwrap().iter().map(|it| it["set_by"].as_str().unwrap()));
    assert_eq!(origins, ["OMPI_MCA_btl", "ESTAFET_MCA_btl_tcp_if_include", "OMPI_MCA_pml_estafet_pml_peer_credit"]);
}

/// Adds `more` to an entry of the installed table for 4.1.
fn falsify(sandbox: &Sandbox, entry: &str, more: u32) {
    let table = fs::read_to_string(prefix().join("lib/openmpi4/layout.h")).unwrap();
    let line = table.lines().find(|line| line.starts_with(&format!("#define {entry} "))).unwrap();
    let (start, value) = line.rsplit_once(' ').unwrap();
    let wrong = format!("{start} {}\n", value.parse::<u32>().unwrap() + more);
    write(&sandbox.path().join("lib/openmpi4/layout.h"), &table.replace(&format!("{line}\n"), &wrong));
}

#[test]
fn a_layout_that_is_unknown_is_refused_before_the_launch() {
    let sandbox = Sandbox::create();
    falsify(&sandbox, "CLASS_ompi_request_t", 24);
    let refusal = finish(mpirun_in(sandbox.path(), 2).args(["echo", "launched"]));
    let command = format!("cargo xtask install --prefix {} --mpicc /usr/bin/mpicc.openmpi`", sandbox.path().display());
    let refusal = refusal.failed(&["has a layout that no plug-in", &command]);
    assert_eq!((refusal.stderr.lines().count(), &refusal.stdout[..]), (1, ""));
}

/// The sizes are right, so only the values that are read through it can tell.
#[test]
fn a_plug_in_that_was_built_from_a_wrong_table_refuses_to_start() {
    let sandbox = Sandbox::create();
    let jobs = compile("jobs", sandbox.path());
    for (entry, message) in [
        ("AT_ompi_communicator_t_c_remote_group", "c_remote_group == &ompi_mpi_group_null"),
        ("AT_ompi_datatype_t_size", "number->size == sizeof(double)"),
        ("AT_ompi_request_t_req_complete", "is_complete(&ompi_request_empty)"),
    ] {
        falsify(&sandbox, entry, 8);
        let build = "cc -D_GNU_SOURCE -shared -fPIC -include layout.h -I ../../include -o mca_pml_estafet.so \
            $(find \"$0\" -name '*.c' ! -name probe.c ! -name schizo.c) ../libestafet.so '-Wl,-rpath,$ORIGIN/..'";
        let mut compiler = program("sh");
        compiler.current_dir(sandbox.path().join("lib/openmpi4")).args(["-c", build]).arg(root().join("embed/openmpi"));
        finish(&mut compiler).ok();
        let job = finish(mpirun_in(sandbox.path(), 2).arg(&jobs).arg("ring")).failed(&["another layout", message]);
        assert!(!job.stderr.contains("Signal:"), "{}", job.stderr);
    }
}

#[test]
fn the_plug_in_exports_only_its_components() {
    let plug_in = prefix().join("lib/openmpi4/mca_pml_estafet.so");
    let symbols = finish(program("nm").args(["-D", "-j", "--defined-only"]).arg(&plug_in)).ok().stdout;
    assert!(symbols.lines().all(|name| name.ends_with("_estafet_component")), "{symbols}");
}
