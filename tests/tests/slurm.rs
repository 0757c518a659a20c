//! Under `srun`, in a cluster of one node that has no authentication, and so no way out of its namespace.

use estafet::init;
use estafet_tests::launchers::Mpi;
use estafet_tests::ranks::swap_with_all;
use estafet_tests::{as_rank, compile, estafet, finish, srun};

#[test]
fn one_program_runs_with_either_plug_in() {
    let rank = as_rank("", || {
        let world = init().unwrap();
        assert_eq!((world.rank().to_string(), world.size()), (std::env::var("SLURM_PROCID").unwrap(), 3));
        for len in [8, 100_000] {
            swap_with_all(&world, len);
        }
    });
    for plug_in in ["pmix", "pmi2"] {
        finish(&mut srun(plug_in, 3, &rank)).quiet();
        let bench = finish(&mut srun(plug_in, 3, estafet().args("bench -msglog 1 -iter 5 Allreduce".split(' '))));
        assert_eq!(bench.quiet().stdout.matches("# #processes = 3").count(), 1);
    }
    finish(&mut srun("none", 3, &rank)).failed(&["give srun --mpi=pmix or --mpi=pmi2"]);
}

#[test]
fn open_mpi_runs_on_the_plug_in() {
    let scratch = tempfile::tempdir().unwrap();
    let mut rank = estafet();
    rank.args("exec --mca pml_show_counters 1 --mca btl self,sm".split(' '))
        .arg(compile("jobs", scratch.path()))
        .arg("ring");
    finish(&mut srun("pmix", 3, &rank)).carried_by_estafet(3);
}

#[test]
fn a_profile_is_taken_under_srun() {
    let scratch = tempfile::tempdir().unwrap();
    let mut job = estafet_tests::program("sh");
    job.arg(estafet_tests::root().join("tests/slurm.sh")).arg(estafet().get_program());
    job.args("profile --mca btl self,sm srun --mpi pmix -n 3".split(' '))
        .arg(compile("profile", scratch.path()))
        .arg("chain");
    finish(job.current_dir(scratch.path())).ok().saying(&[
        "Profile of profile: 3 ranks,",
        "20 messages with",
        "rank 2 (pid ",
    ]);
}

/// With more tasks than the node has real CPUs, Open MPI 5 does not start, with or without Estafet.
#[test]
fn the_other_mpis_run_on_estafet() {
    let scratch = tempfile::tempdir().unwrap();
    for (mpi, plug_in) in [(Mpi::OpenMpi5, "pmix"), (Mpi::Mpich, "pmi2"), (Mpi::Intel, "pmi2")] {
        let mut rank = estafet();
        let home = mpi.home();
        // Without `btl`, MPICH and Intel MPI would keep local traffic to themselves.
        rank.args(["exec", "--mca", "btl", "self,sm,tcp", "--mca", "pml_show_counters", "1"]);
        rank.arg(mpi.compile("jobs", scratch.path())).arg("ring");
        rank.env("PATH", format!("{}/bin:/usr/bin:/bin", home.display())).env("I_MPI_ROOT", home);
        finish(&mut srun(plug_in, 2, &rank)).carried_by_estafet(2);
    }
}
