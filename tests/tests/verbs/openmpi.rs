//! Inside Open MPI, with the configuration that Debian ships. Only shared memory is turned off.

use std::path::PathBuf;
use std::sync::LazyLock;

use estafet_tests::{Ended, compile, compile_with, finish, mpirun_in, program};

use crate::{SANDBOX, STOCK_LIMIT, carrying};

static PINNING: LazyLock<PathBuf> = LazyLock::new(|| compile_with("pinning", SANDBOX.path(), &["-lfabric"]));
pub static JOBS: LazyLock<PathBuf> = LazyLock::new(|| compile("jobs", SANDBOX.path()));

/// `words` go to `mpirun`, before the program and its case.
pub fn run(ranks: usize, words: &str, binary: &PathBuf, case: &str) -> Ended {
    let mut mpirun = mpirun_in(SANDBOX.path(), ranks);
    mpirun.args(["--mca", "pml_estafet_btl", "^sm"]).args(words.split_whitespace()).arg(binary).arg(case);
    let mut limited = program(STOCK_LIMIT[0]);
    limited.arg(STOCK_LIMIT[1]).arg(mpirun.get_program()).args(mpirun.get_args());
    finish(&mut SANDBOX.unprivileged(&limited)).quiet_but_for_delays().carried_by_estafet(ranks)
}

/// Field case 19.
#[test]
fn pages_that_are_replaced_are_never_served_from_the_cache() {
    let ended = carrying(1 << 20, || run(2, "", &PINNING, "replaced"));
    assert!(ended.counters("rcache_hits").iter().all(|&hits| hits >= 8), "{}", ended.stderr);
}

mod long {
    use super::*;
    use crate::WAYS_TO_CONNECT;

    /// Field case 20.
    #[test]
    fn nor_beside_the_memory_hooks_of_open_mpi_and_libfabric() {
        for order in ["hooks_of_libfabric_first", "hooks_of_open_mpi_first"] {
            let words = "--mca mpi_leave_pinned 1 -x FI_MR_CACHE_MONITOR=memhooks";
            let ended = carrying(1 << 20, || run(2, words, &PINNING, order));
            assert!(ended.counters("rcache_hits").iter().all(|&hits| hits >= 8), "{}", ended.stderr);
        }
    }

    #[test]
    fn eight_ranks_begin_with_collectives_of_four_mebibytes() {
        for case in ["alltoall", "allgather"] {
            for (leave_pinned, method) in (0..2).flat_map(|on| ["auto", "get", "put", "copy"].map(|it| (on, it))) {
                let words = format!("--mca mpi_leave_pinned {leave_pinned} --mca pml_estafet_pml_rendezvous {method}");
                let ended = carrying((8 * 7 * 4) << 20, || run(8, &words, &PINNING, case));
                let [get, put, copy] =
                    ["get_bytes", "put_bytes", "copy_bytes"].map(|it| ended.counters(it).iter().sum::<u64>());
                // What cannot be pinned is copied.
                assert!(get + put + copy >= (8 * 7 * 4) << 20, "{}", ended.stderr);
                assert!(
                    method == "auto" || (get > 0, put > 0) == (method == "get", method == "put"),
                    "{}",
                    ended.stderr
                );
                assert!(leave_pinned == 1 || ended.counters("rcache_hits") == [0; 8]);
            }
        }
    }

    #[test]
    fn collectives_and_windows_give_the_right_results() {
        for (name, case) in [("collectives", "sums"), ("windows", "everything")] {
            let mut mpirun = mpirun_in(SANDBOX.path(), 3);
            mpirun.args(["--mca", "pml_estafet_btl", "self,verbs"]).arg(compile(name, SANDBOX.path())).arg(case);
            carrying(1, || finish(&mut SANDBOX.unprivileged(&mpirun))).quiet_but_for_delays();
        }
    }

    #[test]
    fn thirty_two_ranks_gather_from_a_cold_start() {
        for way in WAYS_TO_CONNECT {
            let linear = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_gather_algorithm 3";
            let words = format!("{linear} --mca pml_estafet_btl_verbs_cpc_include {way}");
            let ended = carrying(32 * 31 * 8192, || run(32, &words, &JOBS, "cold_gather"));
            assert!(ended.counters("links").iter().all(|&links| links >= 31));
        }
    }
}
