//! One installation under each build of Open MPI. `cargo xtask builds` runs these on more of them.

use estafet_tests::builds::Build;
use estafet_tests::{compile_component, finish, program, root};

const THREADS: &str = "with-threads";
/// Between them, these use everything that the host has inline. Each is the ranks, a program and its arguments.
const RUNS: [(usize, &str, &[&str]); 17] = [
    (3, "collectives", &["random_calls"]),
    (3, "collectives", &["outstanding", THREADS]),
    (3, "windows", &["everything", THREADS]),
    (2, "windows", &["mistakes"]),
    (2, "entry_points", &["modes", THREADS]),
    (2, "entry_points", &["probes"]),
    (2, "entry_points", &["cancels"]),
    (2, "entry_points", &["truncation"]),
    (2, "entry_points", &["communicators"]),
    (2, "entry_points", &["datatypes"]),
    (3, "random", &["1", "10", "2"]),
    (2, "waits", &["threads", THREADS]),
    (2, "waits", &["duplicates", THREADS]),
    (2, "waits", &["one_sided"]),
    (2, "pvars", &["late"]),
    (4, "jobs", &["cold_alltoall"]),
    (2, "stalls", &["first_bsends"]),
];

#[test]
fn programs_run_on_each() {
    let scratch = tempfile::tempdir().unwrap();
    for build in Build::all() {
        let mut built = std::collections::HashMap::new();
        for (ranks, name, arguments) in RUNS {
            println!("{}: {name} {arguments:?}", build.name);
            let path = built.entry(name).or_insert_with(|| build.compile(name, scratch.path(), &[]));
            let mut job = build.script(&format!("$run -n {ranks} \"$@\""), program(path).args(arguments));
            finish(job.env("TEST_FLAGS", scratch.path())).quiet().carried_by_estafet(ranks);
        }
    }
}

/// Open MPI then keeps the names of remote ranks in place of their objects.
#[test]
fn each_spans_hosts() {
    let scratch = tempfile::tempdir().unwrap();
    for build in Build::all() {
        let mut words = program(build.compile("jobs", scratch.path(), &[]));
        // The daemon of 5.0.0 refuses to run as root, and refuses the option that should allow it.
        let hosts = root().join("tests/hosts.sh").display().to_string();
        let daemon = "sh -c \"$(shift; echo \"$*\" | sed s/--allow-run-as-root//)\"";
        let shell = format!("exec sh {hosts} on $1 unshare --map-user=1 --map-group=1 env TMPDIR=/dev/shm {daemon}");
        let lines = format!(
            "printf '#!/bin/sh\\n%s' '{shell}' > /run/shell; chmod +x /run/shell; \
             export OMPI_MCA_plm_rsh_agent=/run/shell PRTE_MCA_plm_ssh_agent=/run/shell; \
             $run --leave-session-attached --mca mpi_add_procs_cutoff 0 --host a:2,b:2 -n 4 \"$@\""
        );
        println!("{}", build.name);
        finish(&mut build.script(&lines, words.arg("cold_alltoall"))).carried_by_estafet(4);
    }
}

#[test]
fn gpu_buffers_are_staged_on_every_transport() {
    let scratch = tempfile::tempdir().unwrap();
    let driver = scratch.path().join("libcuda.so.1");
    std::fs::rename(compile_component("libcuda", scratch.path()), &driver).unwrap();
    for build in Build::all().into_iter().filter(Build::has_cuda) {
        let gpu = build.compile("gpu", scratch.path(), &[&driver]);
        for (btl, rendezvous, case) in
            [("sm", "auto", "everything"), ("sm", "get", "messages"), ("tcp", "put", "everything")]
        {
            println!("{}: {btl}, {rendezvous}", build.name);
            // conda-forge's builds have the support turned off in their parameter file.
            let mut job = build.script("$run --mca opal_cuda_support 1 -n 2 \"$@\"", program(&gpu).arg(case));
            job.env("LD_LIBRARY_PATH", scratch.path());
            job.envs([("ESTAFET_MCA_btl", btl), ("ESTAFET_MCA_pml_rendezvous", rendezvous)]);
            finish(&mut job).quiet().carried_by_estafet(2);
        }
    }
}

#[test]
fn under_a_module_a_job_can_opt_out_and_the_doctor_runs_one() {
    let scratch = tempfile::tempdir().unwrap();
    let estafet = estafet_tests::prefix().join("bin/estafet").display().to_string();
    for build in Build::all() {
        let mut words = program(build.compile("jobs", scratch.path(), &[]));
        let launcher = "mpirun --allow-run-as-root --oversubscribe -n 2";
        let lines = format!(
            "{estafet} doctor; {estafet} env --format modulefile > /run/estafet; export ESTAFET_MCA_pml_show_transports=1; \
             bash -ec '. /usr/share/modules/init/bash; module load /run/estafet; \
                       {launcher} \"$@\"; {launcher} --mca pml ob1 \"$@\"' bash \"$@\""
        );
        let ended = finish(&mut build.script(&lines, words.arg("ring"))).ok();
        assert_eq!(ended.stderr.matches("estafet: version").count(), 1, "{}: {ended:?}", build.name);
        let first = ended.stdout.lines().find(|line| line.get(9..).is_some_and(|it| it.starts_with("MPI ")));
        assert!(first.unwrap().contains("has run a job on Estafet"), "{}", ended.stdout);
    }
}
