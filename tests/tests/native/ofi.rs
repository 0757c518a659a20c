//! Whole jobs over libfabric's provider for TCP.

use estafet::{PeerErrorKind, init};
use estafet_tests::{Job, TWO_HOSTS, case};

use crate::{SIZES, UNNOTICED, assert_lost, die, say, swap_with_all};

fn job(ranks: usize) -> Job<'static> {
    let job = Job::of(ranks).mca("btl", "self,ofi").mca("btl_ofi_provider_include", "tcp");
    job.mca("btl_ofi_domain_include", "e0").on_hosts(TWO_HOSTS, "ab")
}

#[test]
fn messages_of_every_size_arrive_by_each_method() {
    for method in ["auto", "put", "copy"] {
        let job = job(3).mca("pml_rendezvous", method).case(method).run(|| {
            let world = init().unwrap();
            for &len in SIZES[..13].iter() {
                swap_with_all(&world, len);
            }
            let counters = world.counters();
            let moved = [("auto", counters.get_bytes), ("put", counters.put_bytes), ("copy", counters.copy_bytes)];
            assert!(moved.iter().any(|&(method, bytes)| method == case() && bytes > 3 << 20), "{counters}");
            assert_eq!(counters.rcache_misses > 0, case() != "copy", "{counters}");
        });
        job.quiet();
    }
}

#[test]
fn a_death_is_an_error_that_names_the_peer() {
    let job = job(2).around_rank(UNNOTICED).mca("btl_ofi_timeout", "3s").run(|| {
        let world = init().unwrap();
        swap_with_all(&world, 8);
        if world.rank() == 1 {
            die();
        }
        say(assert_lost(world.recv::<u8>(1, 1, &mut []), 1, PeerErrorKind::Died));
    });
    job.ok().saying(&["libfabric's tcp", "btl_ofi_timeout"]);
}

#[test]
fn the_library_is_not_loaded_unless_it_is_wanted_and_our_own_provider_is_never_taken() {
    let body = || match init() {
        Ok(_world) => assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric")),
        Err(error) => say(error),
    };
    Job::of(1).run(body).quiet();
    let provider = format!("FI_PROVIDER_PATH={}", estafet_tests::prefix().join("lib/libfabric").display());
    let job = Job::of(1).mca("btl", "ofi").around_rank(&["env", "FI_PROVIDER=estafet", &provider]);
    job.run(body).ok().saying(&["btl asks for ofi, and libfabric has no provider"]);
}
