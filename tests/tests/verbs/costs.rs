//! What a message costs, by what can be counted.

use std::os::unix::fs::FileExt;

use estafet::init;
use estafet_tests::costs::{ALLOCATIONS, Counting, allow_only, leave};
use estafet_tests::noise;
use estafet_tests::ranks::{await_signal, barrier, signal};

use crate::job;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Soft-RoCE's provider rings its doorbell with one `write` for each post. That is the only system
/// call that the filter lets a send make, besides a wait for the service thread.
#[test]
fn a_short_send_is_one_work_request_with_no_allocation_and_no_system_call_of_ours() {
    // They fit into the send queue that 8 MiB of pinned memory allow.
    const SENDS: usize = 15;
    job(2)
        .run(|| {
            let world = init().unwrap();
            if world.rank() == 1 {
                for _ in 0..2 {
                    for _ in 0..SENDS {
                        await_signal(&world, 0);
                    }
                    signal(&world, 0);
                }
                std::process::exit(0);
            }
            for _ in 0..SENDS {
                signal(&world, 1);
            }
            await_signal(&world, 1);
            while world.progress() {}
            let statistics = std::fs::File::open("/proc/thread-self/io").unwrap();
            let mut text = [0; 256];
            let mut writes = || {
                let len = statistics.read_at(&mut text, 0).unwrap();
                let line = str::from_utf8(&text[..len]).unwrap().lines().find_map(|line| line.strip_prefix("syscw: "));
                line.unwrap().parse::<usize>().unwrap()
            };
            allow_only(&[libc::SYS_write, libc::SYS_futex, libc::SYS_pread64, libc::SYS_clock_nanosleep]);
            let before = (writes(), ALLOCATIONS.get());
            for _ in 0..SENDS {
                world.send(1, 99, &[0u8; 0]).unwrap();
            }
            assert_eq!((writes() - before.0, ALLOCATIONS.get() - before.1), (SENDS, 0));
            std::thread::sleep(std::time::Duration::from_secs(1));
            leave(0)
        })
        .quiet();
}

#[test]
fn a_repeated_transfer_registers_nothing_unless_the_cache_is_off() {
    for (method, leave_pinned) in [("get", "auto"), ("put", "1"), ("auto", "0")] {
        job(2)
            .mca("pml_rendezvous", method)
            .mca("mpi_leave_pinned", leave_pinned)
            .case(leave_pinned)
            .run(|| {
                let world = init().unwrap();
                let mut bytes = noise(1, 1 << 20);
                let queues = world.counters().pinned_bytes;
                let [first, last] = [1, 5].map(|times| {
                    for _ in 0..times {
                        if world.rank() == 0 {
                            world.send(1, 1, &bytes)
                        } else {
                            world.recv(0, 1, &mut bytes).map(drop)
                        }
                        .unwrap();
                    }
                    barrier(&world);
                    world.counters()
                });
                let is_cached = estafet_tests::case() != "0";
                assert!(first.rcache_misses > 0 && last.copy_bytes == 0, "{last}");
                assert_eq!(last.rcache_misses == first.rcache_misses, is_cached, "{last}");
                assert_eq!((last.rcache_hits > 0, last.pinned_bytes > queues), (is_cached, is_cached), "{last}");
            })
            .quiet();
    }
}
