//! Verbs under the MPIs that load the libfabric provider.

use estafet_tests::launchers::Mpi;
use estafet_tests::{finish, prefix, program};

use crate::carrying;

fn run_over_verbs(mpi: Mpi, btl: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let jobs = mpi.compile("jobs", scratch.path());
    let exec = format!("{} exec --mca btl {btl} --mca btl_base_verbose 1", prefix().join("bin/estafet").display());
    let lines = format!("{}; {exec} {} -n 2 \"$@\"", mpi.setup(), mpi.launcher());
    let mut job = program("sh");
    carrying(1, || finish(job.args(["-c", &lines, "sh"]).arg(jobs).arg("ring")))
        .ok()
        .saying(&["by verbs (from rxe0:1)"]);
}

mod long {
    use super::*;

    #[test]
    fn mpich_and_intel_mpi_use_it_with_tcp_beside_it_or_without() {
        run_over_verbs(Mpi::Mpich, "self,verbs");
        run_over_verbs(Mpi::Intel, "self,verbs,tcp");
    }
}
