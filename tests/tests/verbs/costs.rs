//! What a message costs, by what can be counted.

use std::os::unix::fs::FileExt;

use estafet::init;
use estafet_tests::costs::{ALLOCATIONS, Counting, allow_only, leave};
use estafet_tests::noise;
use estafet_tests::ranks::{await_signal, barrier, signal, swap_with_all};

use crate::job;
use crate::shim::{count, job_on};

const CLOCK_SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";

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
            let mut allowed = vec![libc::SYS_write, libc::SYS_futex, libc::SYS_pread64, libc::SYS_clock_nanosleep];
            // Reading the clock is a system call too where the guest's kernel does not trust the TSC.
            if !std::fs::read_to_string(CLOCK_SOURCE).unwrap().starts_with("tsc") {
                allowed.push(libc::SYS_clock_gettime);
            }
            allow_only(&allowed);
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

/// Each doorbell is one system call on Soft-RoCE, and none on an adapter.
#[test]
fn a_burst_of_sends_shares_its_doorbells_and_completions() {
    const BURST: usize = 24;
    for (len, gap) in [(8, "1h"), (1000, "1h"), (8, "0")] {
        let body = || {
            let world = init().unwrap();
            let case = estafet_tests::case();
            let (len, gap) = case.split_once(' ').unwrap();
            let len = len.parse().unwrap();
            let burst = || {
                let before = [c"doorbells", c"send_completions"].map(count);
                if world.rank() == 0 {
                    let sends = Vec::from_iter((0..BURST).map(|_| world.isend(1, 0, vec![0u8; len]).unwrap()));
                    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
                    await_signal(&world, 1);
                } else {
                    (0..BURST).for_each(|_| _ = world.recv(0, 0, &mut vec![0u8; len]).unwrap());
                    signal(&world, 0);
                }
                [count(c"doorbells") - before[0], count(c"send_completions") - before[1]]
            };
            // The service thread may end a burst that the emulator has held up.
            let [doorbells, completions] =
                Vec::from_iter((0..12).map(|_| burst())).split_off(4).into_iter().min().unwrap();
            match (world.rank(), gap) {
                (0, "0") => assert!(doorbells >= BURST, "{doorbells}"),
                (0, _) => assert!(doorbells.max(completions) <= BURST / 4, "{doorbells}, {completions}"),
                _ => {}
            }
        };
        job_on("", 2).mca("btl_verbs_burst_gap", gap).case(format!("{len} {gap}")).run(body).quiet();
    }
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

mod long {
    use super::*;

    #[test]
    fn a_message_too_short_to_repay_a_registration_is_copied() {
        for (leave_pinned, longest_copied) in [("1", (32 << 10) - 1), ("0", (256 << 10) - 1)] {
            let body = || {
                let world = init().unwrap();
                let len: usize = estafet_tests::case().parse().unwrap();
                let before = count(c"registrations");
                swap_with_all(&world, len);
                let counters = world.counters();
                assert_eq!((count(c"registrations"), counters.rcache_hits + counters.rcache_misses), (before, 0));
                swap_with_all(&world, len + 1);
                assert!(count(c"registrations") > before);
            };
            job_on("rxe0=mlx5", 2).mca("mpi_leave_pinned", leave_pinned).case(longest_copied).run(body).quiet();
        }
    }
}
