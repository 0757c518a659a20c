//! Limits on pinning, and memory that changes under the cache.

use estafet::{Communicator, init};
use estafet_tests::costs::refuse;
use estafet_tests::ranks::{barrier, descriptors};
use estafet_tests::{case, noise};
use rustix::process::{Resource, Rlimit, setrlimit};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use crate::carrying;

/// A job that registers every message above the eager limit.
fn job(ranks: usize) -> estafet_tests::Job<'static> {
    crate::job(ranks).mca("btl_verbs_min_rdma_size", "0")
}

/// It counts as pinned, as on an adapter, although Soft-RoCE keeps it in the kernel.
const COMPLETION_QUEUE: u64 = 128 << 10;

/// What the kernel says that this process has pinned.
fn pinned() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

/// Behind the cache's back, as if another library had pinned the rest.
fn lower_limit(bytes: u64) {
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: Some(bytes) }).unwrap();
}

/// From rank 0 to rank 1, which checks it.
fn pass(world: &Communicator, tag: u32, bytes: &[u8]) {
    if world.rank() == 0 {
        return world.send(1, tag, bytes).unwrap();
    }
    let mut arrived = vec![0; bytes.len()];
    world.recv(0, tag, &mut arrived).unwrap();
    assert!(arrived == bytes);
}

/// Field case 17.
#[test]
fn sixty_four_mebibytes_cross_both_ways_in_pieces() {
    let body = || {
        let world = init().unwrap();
        let other = 1 - world.rank();
        let mut arrived = vec![0; 64 << 20];
        let send = world.isend(other, 1, noise(other, arrived.len())).unwrap();
        world.recv(other, 1, &mut arrived).unwrap();
        drop(send.wait().unwrap());
        let counters = world.counters();
        assert!(arrived == noise(world.rank(), arrived.len()) && counters.put_bytes == 64 << 20, "{counters}");
        // The cache may have let go of the freed buffer since it was counted.
        let is_covered = (pinned() + COMPLETION_QUEUE..=8 << 20).contains(&counters.pinned_bytes);
        assert!(counters.rcache_evictions > 0 && is_covered, "{counters}");
    };
    carrying(128 << 20, || job(2).run(body)).quiet();
}

/// Field case 18, with the kernel refusing long before the budget is spent.
fn send_from_many_buffers(count: usize) {
    const LEN: usize = 1100;
    let world = init().unwrap();
    let all = noise(1, count * LEN);
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    barrier(&world);
    let limit = pinned() + (400 << 10);
    let at_first = mappings();
    lower_limit(limit);
    for bytes in all.chunks(LEN) {
        pass(&world, 1, bytes);
    }
    let counters = world.counters();
    assert!(counters.pinned_bytes <= limit + COMPLETION_QUEUE && mappings() < at_first + 10, "{counters}");
    assert!(counters.rcache_fallbacks == 0 && counters.copy_bytes == 0, "{counters}");
    assert!(world.rank() == 1 || counters.rcache_evictions as usize > count - 110, "{counters}");
}

#[test]
fn a_refused_registration_evicts_and_retries() {
    job(2).mca("btl_verbs_eager_limit", "1k").run(|| send_from_many_buffers(500)).quiet();
}

/// Field case 22.
#[test]
#[expect(unsafe_code)]
fn threads_allocate_send_free_and_trim_against_four_entries() {
    job(2)
        .mca("rcache_region_limit", "4")
        .run(|| {
            let world = init().unwrap();
            let churn = |thread: u32| {
                for round in 0..25 {
                    pass(&world, thread, &noise(round + 100 * thread as usize, [20_000, 140_000][round % 2]));
                    // SAFETY: it only gives free memory back.
                    unsafe { libc::malloc_trim(0) };
                }
            };
            std::thread::scope(|scope| (0..4).for_each(|thread| _ = scope.spawn(move || churn(thread))));
            let counters = world.counters();
            assert!(counters.rcache_misses > 4 && counters.rcache_hits + counters.rcache_misses >= 100, "{counters}");
        })
        .quiet();
}

/// Field case 23.
#[test]
#[expect(unsafe_code)]
fn a_child_that_is_forked_during_a_transfer_reads_beside_the_buffer_and_inherits_nothing() {
    job(2)
        .mca("btl_verbs_eager_limit", "1k")
        .run(|| {
            let world = init().unwrap();
            let mut page = memmap2::MmapMut::map_anon(4096).unwrap();
            let is_ours = |name: &String| name.contains("infiniband") || name.contains("userfaultfd");
            barrier(&world);
            assert!(descriptors().iter().any(is_ours));
            page.copy_from_slice(&noise(1, 4096));
            if world.rank() == 1 {
                barrier(&world);
                return [1, 2].into_iter().for_each(|seed| pass(&world, 1, &noise(seed, 2048)));
            }
            let (sent, beside) = page.split_at_mut(2048);
            std::thread::scope(|scope| {
                scope.spawn(|| pass(&world, 1, sent));
                estafet_tests::ranks::until(|| world.counters().rcache_misses > 0);
                // SAFETY: glibc lets a child allocate, and it takes no other lock.
                unsafe {
                    if libc::fork() == 0 {
                        if *beside == noise(1, 4096)[2048..] && !descriptors().iter().any(is_ours) {
                            libc::execl(c"/bin/true".as_ptr(), c"true".as_ptr(), std::ptr::null::<u8>());
                        }
                        libc::_exit(1);
                    }
                    let mut status = 1;
                    assert!(libc::wait(&raw mut status) > 0 && status == 0);
                }
                barrier(&world);
            });
            sent.copy_from_slice(&noise(2, 2048));
            pass(&world, 1, sent);
        })
        .quiet();
}

/// Without its netlink socket, libibverbs cannot learn that this kernel copies pinned pages, as if it were an old one.
#[test]
#[expect(unsafe_code)]
fn fork_protection_is_on_just_where_the_kernel_may_need_it() {
    const ENABLED: &str = "1";
    const UNNEEDED: &str = "2";
    for expected in [ENABLED, UNNEEDED] {
        let body = || {
            if case() == ENABLED {
                let is_rdma = SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, 20).unwrap();
                refuse([(libc::SYS_socket, vec![SeccompRule::new(vec![is_rdma]).unwrap()])].into(), libc::EPERM);
            }
            pass(&init().unwrap(), 1, &noise(1, 100_000));
            // SAFETY: Estafet has loaded the library, and the function takes nothing and returns an integer.
            let status = unsafe {
                let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
                let function = libc::dlsym(library, c"ibv_is_fork_initialized".as_ptr());
                std::mem::transmute::<*mut _, extern "C" fn() -> i32>(function)()
            };
            assert_eq!(status.to_string(), case());
        };
        job(2).case(expected).run(body).quiet();
    }
}

mod long {
    use super::*;

    #[test]
    fn a_hundred_thousand_buffers_pin_no_more_than_a_hundred() {
        let job = job(2).mca("btl_verbs_eager_limit", "1k");
        let running = estafet_tests::start(&mut job.command(|| send_from_many_buffers(100_000)));
        running.within(std::time::Duration::from_secs(1500)).finish().quiet();
    }

    #[test]
    fn a_rank_that_can_pin_nothing_more_copies() {
        for (method, rank) in [("get", 0), ("get", 1), ("put", 0), ("put", 1)] {
            job(2)
                .mca("pml_rendezvous", method)
                .case(rank)
                .run(|| {
                    let world = init().unwrap();
                    barrier(&world);
                    let is_short = world.rank().to_string() == case();
                    is_short.then(|| lower_limit(pinned()));
                    pass(&world, 1, &noise(1, 1 << 20));
                    assert_eq!(world.counters().rcache_fallbacks > 0, is_short);
                    assert_eq!(world.counters().copy_bytes, [1 << 20, 0][world.rank()]);
                })
                .quiet();
        }
    }
}
