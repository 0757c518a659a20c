//! The programs in `tests/mpi` under Open MPI 5, MPICH and Intel MPI.

use std::process::Command;

use estafet_tests::launchers::{Mpi, script};
use estafet_tests::{compile, conda, estafet, finish, on_hosts, prefix, program, root};

const ALL: [Mpi; 3] = [Mpi::OpenMpi5, Mpi::Mpich, Mpi::Intel];

/// `ours` go to `estafet exec`, and `options` to the launcher.
fn run_with(ours: &str, mpi: Mpi, options: &str, words: &Command) -> Command {
    let exec = format!("{} exec --mca pml_show_counters 1 {ours}", prefix().join("bin/estafet").display());
    script(&format!("{}; {exec} {} {options} \"$@\"", mpi.setup(), mpi.launcher()), words)
}

/// With local traffic on Estafet too.
fn run(mpi: Mpi, options: &str, words: &Command) -> Command {
    run_with("--mca btl self,sm,tcp", mpi, options, words)
}

#[test]
fn mpich_and_intel_mpi_keep_their_own_shared_memory_unless_btl_chooses() {
    let scratch = tempfile::tempdir().unwrap();
    for mpi in [Mpi::Mpich, Mpi::Intel] {
        let mut words = program(mpi.compile("jobs", scratch.path()));
        words.arg("ring");
        for (ours, is_carried) in [("", false), ("--mca btl ^verbs", false), ("--mca btl ^sm", true)] {
            let sends = finish(&mut run_with(ours, mpi, "-n 2", &words)).quiet().counters("eager_sends");
            assert_eq!(sends.iter().any(|&count| count > 0), is_carried, "{mpi:?} {ours}");
        }
    }
}

/// Field cases 34, 35, 38, 50 and 51. MPICH's kin cannot cancel sends, nor drop the messages of a freed communicator.
#[test]
fn every_entry_point_works_under_each() {
    let scratch = tempfile::tempdir().unwrap();
    for mpi in ALL {
        let built = mpi.compile("entry_points", scratch.path());
        let own = if mpi == Mpi::OpenMpi5 { "cancels communicators" } else { "" };
        let common = "modes datatypes wide_elements probes strided_claims late_cancels truncation largest_tag";
        for case in common.split(' ').chain(own.split_whitespace()) {
            let mut words = program(&built);
            finish(&mut run(mpi, "-n 2", words.arg(case).args((case == "probes").then_some("with-threads"))))
                .quiet()
                .carried_by_estafet(2);
        }
    }
}

#[test]
fn nothing_stalls_under_the_provider() {
    let scratch = tempfile::tempdir().unwrap();
    let built = Mpi::Mpich.compile("stalls", scratch.path());
    for case in ["sends_first", "absent_sender"] {
        let mut job = run(Mpi::Mpich, "-n 2", program(&built).arg(case));
        finish(job.env("TEST_FLAGS", scratch.path())).quiet().carried_by_estafet(2);
    }
}

#[test]
fn a_random_program_gets_every_byte_under_each() {
    let scratch = tempfile::tempdir().unwrap();
    for mpi in ALL {
        let built = mpi.compile("random", scratch.path());
        finish(&mut run(mpi, "-n 2", program(&built).args(["1", "20", "2"]))).quiet().carried_by_estafet(2);
        let options = format!("{} -n 4", mpi.across_hosts());
        finish(&mut run_with("", mpi, &options, program(&built).args(["2", "5", "1"]))).quiet().carried_by_estafet(4);
    }
}

/// Two of Hydra's jobs that start in one second with one pid would otherwise share a segment, and both hang.
#[test]
fn rigs_do_not_see_the_machines_shared_memory() {
    let segment = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    finish(&mut on_hosts("host a", program("test").args(["!", "-e"]).arg(segment.path()))).quiet();
}

#[test]
fn each_spans_hosts_and_its_remote_ranks_get_the_parameters() {
    let scratch = tempfile::tempdir().unwrap();
    for mpi in ALL {
        let mut words = program(mpi.compile("jobs", scratch.path()));
        let job = finish(&mut run_with("", mpi, &format!("{} -n 4", mpi.across_hosts()), words.arg("cold_alltoall")));
        assert_eq!(job.quiet().carried_by_estafet(4).stderr.matches(" on b): ").count(), 2, "{mpi:?}");
    }
}

#[test]
fn the_provider_finds_the_one_shared_subnet_among_more_addresses_than_its_own_holds() {
    let scratch = tempfile::tempdir().unwrap();
    let aliases = |host| Vec::from_iter((1..=6).map(|net| format!("10.{host}.{net}.1/24"))).join(" ");
    let setup =
        format!("host a b c d; wire a c x0 {}; wire b d x0 {}; wire a b e0 10.0.0.x/24", aliases(1), aliases(2));
    let exec = format!("{} exec --mca btl_base_verbose 1", estafet_tests::prefix().join("bin/estafet").display());
    let mpi = Mpi::Mpich;
    let lines = format!("{}; exec {exec} {} {} -n 4 \"$@\" ring", mpi.setup(), mpi.launcher(), mpi.across_hosts());
    let mut job = program("sh");
    job.args(["-c", &lines, "sh"]).arg(mpi.compile("jobs", scratch.path()));
    finish(&mut on_hosts(&setup, &job)).ok().saying(&["by tcp"]);
}

#[test]
fn a_death_under_the_provider_is_an_error_with_its_cause() {
    let scratch = tempfile::tempdir().unwrap();
    let mut words = program("sh");
    // The shell keeps the launcher from ending the job before rank 0 has noticed.
    words.args(["-c", "\"$@\"; s=$?; [ $s = 137 ] && exec sleep 600; exit $s", "sh"]);
    words.arg(Mpi::Mpich.compile("jobs", scratch.path())).arg("abandoned");
    finish(&mut run(Mpi::Mpich, "-n 2", &words)).failed(&["rank 1 (pid ", "out-of-memory killer"]);
}

#[test]
fn open_mpi_5_has_sessions_spawns_and_connects() {
    let scratch = tempfile::tempdir().unwrap();
    let [sessions, jobs] = ["sessions", "jobs"].map(|name| Mpi::OpenMpi5.compile(name, scratch.path()));
    let mut job = run(Mpi::OpenMpi5, "-n 3", &program(sessions));
    finish(job.env("TEST_FLAGS", scratch.path())).quiet().carried_by_estafet(6);
    finish(&mut run(Mpi::OpenMpi5, "-n 2", program(&jobs).arg("spawn"))).quiet().carried_by_estafet(4);
    finish(&mut run(Mpi::OpenMpi5, "-n 4", program(&jobs).arg("halves"))).quiet().carried_by_estafet(4);
    finish(&mut run(Mpi::OpenMpi5, "--mca pml ob1 -n 2", &program("true"))).failed(&["`--mca pml ob1` conflicts"]);
}

#[test]
fn a_plug_in_for_the_other_open_mpi_says_so() {
    let scratch = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let four = estafet_tests::launchers::Launcher::open_mpi_4().0;
    let later = Mpi::OpenMpi5.compile("jobs", scratch[1].path());
    for (launcher, jobs, plug_in, words) in [
        (
            Mpi::OpenMpi5.launcher(),
            later.clone(),
            "openmpi5-before-5.0.7",
            ["another layout", "ompi_communicator_t has"],
        ),
        (four, compile("jobs", scratch[0].path()), "openmpi5", ["layout of Open MPI 5.0,", "loaded by 4.1."]),
        (Mpi::OpenMpi5.launcher(), later, "openmpi4", ["layout of Open MPI 4.1,", "loaded by 5.0."]),
    ] {
        let path = format!("{}/lib/{plug_in}:SYSTEM_DEFAULT", prefix().display());
        let mut job = script(&format!("{launcher} -n 1 \"$@\""), program(jobs).arg("ring"));
        job.envs([("OMPI_MCA_pml", "estafet"), ("OMPI_MCA_mca_base_component_path", &path)]);
        assert!(!finish(&mut job).failed(&words).stderr.contains("Signal:"));
    }
}

#[test]
fn the_settings_of_env_serve_mpich_in_each_shell_and_keep_existing_paths() {
    let scratch = tempfile::tempdir().unwrap();
    let jobs = Mpi::Mpich.compile("jobs", scratch.path());
    let settings = scratch.path().join("settings");
    for (format, shell, load) in [
        ("sh", "sh", "."),
        ("csh", "tcsh", "source"),
        ("modulefile", "bash", ". /usr/share/modules/init/bash; module load"),
    ] {
        let text = finish(
            estafet()
                .args(["env", "--mca", "btl", "self,sm", "--format", format, "--launcher"])
                .arg(conda("mpich/bin/mpiexec")),
        );
        std::fs::write(&settings, text.quiet().stdout).unwrap();
        let lines = format!(
            "{load} {}; printenv FI_PROVIDER_PATH; {} -iface lo -n 2 {} ring",
            settings.display(),
            Mpi::Mpich.launcher(),
            jobs.display()
        );
        for (before, rest) in [(None, ""), (Some(("FI_PROVIDER_PATH", "/site")), ":/site")] {
            let job =
                finish(program(shell).args(["-c", &lines]).envs(before).env("ESTAFET_MCA_pml_show_counters", "1"));
            assert_eq!(job.carried_by_estafet(2).stdout, format!("{}/lib/libfabric{rest}\n", prefix().display()));
        }
    }
    let mut conflicting = estafet();
    conflicting.arg("exec").arg(conda("mpich/bin/mpiexec")).arg(root()).env("FI_PROVIDER", "tcp");
    finish(&mut conflicting).failed(&["FI_PROVIDER=tcp conflicts"]);
}

#[test]
fn intel_mpi_is_told_to_poll_the_provider_in_every_turn() {
    let text = finish(estafet().args(["env", "--launcher"]).arg(conda("intel/bin/mpiexec"))).quiet().stdout;
    assert_eq!(finish(program("sh").args(["-c", &format!("{text}\nprintenv I_MPI_SHM_SPIN_RATIO")])).stdout, "1\n");
}
