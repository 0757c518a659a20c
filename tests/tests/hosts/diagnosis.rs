//! `estafet stuck` under each MPI, and what Open MPI's own tools see of us.

use std::path::Path;

use estafet_tests::launchers::{Launcher, Mpi, script};
use estafet_tests::{compile, conda, estafet, finish, prefix, program};

/// Each MPI's set-up and launcher, and `tests/mpi/NAME.c` built for it.
fn hosts(name: &str, mpis: &[Mpi], directory: &Path) -> Vec<(String, std::path::PathBuf)> {
    let exec = format!("{} exec --mca btl self,sm", prefix().join("bin/estafet").display());
    let four = (format!("{exec} {}", Launcher::open_mpi_4().0), compile(name, directory));
    let others =
        mpis.iter().map(|mpi| (format!("{}; {exec} {}", mpi.setup(), mpi.launcher()), mpi.compile(name, directory)));
    [four].into_iter().chain(others).collect()
}

/// Field case 48. The job ends with its hosts.
#[test]
fn a_hang_is_explained_in_mpis_own_terms_under_each() {
    let scratch = tempfile::tempdir().unwrap();
    let stuck = format!("{} stuck", prefix().join("bin/estafet").display());
    for (launcher, hangs) in hosts("hangs", &[Mpi::OpenMpi5, Mpi::Mpich, Mpi::Intel], scratch.path()) {
        let barrier =
            if launcher.contains("mpirun") { "waits for MPI_Barrier on" } else { "waits for a collective with" };
        for (case, ranks, finding, detail) in [
            ("wrong_tag", 2, "Near miss: rank 1 waits for tag 42 on communicator 0", "is tag 41. Check the tag"),
            ("wrong_communicator", 2, "Near miss: rank 1 waits for tag 5 on", "Check the communicator"),
            ("wrong_collective", 2, "Near miss: rank 1", barrier),
            (
                "head_to_head",
                3,
                "Wait cycle: rank 0 is in a send to rank 1",
                "its rank + 1: tag 7 on communicator 0, 1 MiB",
            ),
            ("absentee", 3, "Not calling: rank 1 has not called", "outside the library"),
        ] {
            // The root of Intel's broadcast begins with a receive, and so leaves no message to be missed.
            if case == "wrong_collective" && hangs.ends_with("hangs-Intel") {
                continue;
            }
            // Our own collectives would report it at once.
            let launcher = match case == "wrong_collective" && launcher.contains("mpirun") {
                true => &format!("{launcher} --mca coll ^estafet"),
                false => &launcher,
            };
            // A finding is worded with a reservation until every rank has stood still for a while.
            let is_final = format!("tr -s '\\n ' ' ' | grep '{finding}' | grep -q '{detail}'");
            let ask = format!("for _ in $(seq 200); do {stuck} 2>&1 | {is_final} && break; sleep 0.3; done; {stuck}");
            let lines = format!("{launcher} -n {ranks} \"$@\" > /dev/null 2>&1 & {ask}");
            let text = finish(&mut script(&lines, program(&hangs).arg(case))).ok().stdout.replace("\n    ", " ");
            assert!(
                [finding, detail, "hangs"].map(|part| text.matches(part).count()) == [1; 3],
                "{launcher}, {case}:\n{text}"
            );
        }
    }
}

#[test]
fn a_job_is_found_by_its_launchers_pid_and_its_communicators_by_their_names() {
    let scratch = tempfile::tempdir().unwrap();
    let stuck = format!("{} stuck", prefix().join("bin/estafet").display());
    for (launcher, hangs) in hosts("hangs", &[Mpi::OpenMpi5], scratch.path()) {
        let ask = format!("for _ in $(seq 200); do {stuck} $! 2>&1 | grep -q 'Near miss' && break; sleep 0.3; done");
        let lines = format!("{launcher} -n 2 \"$@\" > /dev/null 2>&1 & {ask}; {stuck} $! && ! {stuck} 999999");
        let text =
            finish(&mut script(&lines, program(&hangs).arg("wrong_communicator"))).ok().stdout.replace("\n    ", " ");
        assert!(
            text.contains("on communicator 0 from rank 0") && text.contains("tag 5 on communicator \"halo\" ("),
            "{text}"
        );
    }
}

#[test]
fn the_collective_and_the_lock_that_ranks_wait_for_are_named() {
    let scratch = tempfile::tempdir().unwrap();
    let stuck = format!("{} stuck", prefix().join("bin/estafet").display());
    let (launcher, hangs) = hosts("hangs", &[], scratch.path()).remove(0);
    for (case, ranks, parts) in [
        ("absentee", 3, ["Not calling", "MPI_Barrier", "rank 1"]),
        ("kept_lock", 2, ["Wait cycle", "holds", "MPI_Win_lock"]),
    ] {
        let ask =
            format!("for _ in $(seq 60); do {stuck} 2>&1 | grep -q '{}' && break; sleep 0.3; done; {stuck}", parts[0]);
        let lines = format!("{launcher} -n {ranks} \"$@\" > /dev/null 2>&1 & {ask}");
        let text = finish(&mut script(&lines, program(&hangs).arg(case))).ok().stdout;
        assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    }
}

#[test]
fn mpi_t_has_our_counters_and_the_two_queues_of_ob1() {
    let scratch = tempfile::tempdir().unwrap();
    for (launcher, pvars) in hosts("pvars", &[Mpi::OpenMpi5], scratch.path()) {
        for order in ["early", "late"] {
            finish(&mut script(&format!("{launcher} -n 2 \"$@\""), program(&pvars).arg(order))).quiet();
        }
    }
}

#[test]
fn ompi_info_lists_our_parameters_and_counters() {
    for bin in [Path::new("/usr/bin"), &conda("openmpi/bin")] {
        let mut command = estafet();
        command.args(["exec", "ompi_info", "--param", "pml", "estafet", "--level", "9", "--parsable"]);
        let scratch = tempfile::tempdir().unwrap();
        // Debian's `mpirun` may be another MPI's.
        let launcher = ["mpirun.openmpi", "mpirun"].map(|name| bin.join(name)).into_iter().find(|it| it.exists());
        std::os::unix::fs::symlink(launcher.unwrap(), scratch.path().join("mpirun")).unwrap();
        let listing = finish(command.env("PATH", std::env::join_paths([scratch.path(), bin]).unwrap())).ok().stdout;
        for spec in estafet_engine::all_params() {
            assert!(listing.contains(&format!(":param:pml_estafet_{}:help:", spec.name)), "{}: {listing}", spec.name);
        }
        assert!(listing.contains(":pvar:pml_estafet_unexpected_msgq_length:"), "{listing}");
    }
}

#[test]
fn the_provider_leaves_out_the_transport_over_libfabric() {
    let scratch = tempfile::tempdir().unwrap();
    let (launcher, jobs) = hosts("jobs", &[Mpi::Mpich], scratch.path()).remove(1);
    let mut job = script(&format!("{launcher} -n 2 \"$@\""), program(jobs).arg("ring"));
    job.envs([("ESTAFET_MCA_btl", "sm,ofi"), ("ESTAFET_MCA_pml_show_transports", "1")]);
    finish(&mut job).ok().saying(&["transports self,sm\n"]);
}
