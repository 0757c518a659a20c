//! What a message and a peer cost, by what can be counted.

use estafet::init;
use estafet_tests::costs::{ALLOCATIONS, Counting, LIVE_BYTES, allow_only, leave};
use estafet_tests::{Job, case};

use crate::{await_signal, signal};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A rank's status is its number of allocations. It may wait for the service thread, and read the clock.
#[test]
fn a_message_through_shared_memory_takes_no_allocation_and_no_system_call() {
    for len in [8, 256, 2048] {
        let job = Job::of(2).mca("btl", "self,sm").mca("mpi_yield_when_idle", "0");
        job.case(len)
            .run(|| {
                let world = init().unwrap();
                let mut bytes = vec![0u8; case().parse().unwrap()];
                let mut windows = || {
                    for _ in 0..100 {
                        if world.rank() == 0 {
                            for _ in 0..80 {
                                world.send(1, 1, &bytes).unwrap();
                            }
                            await_signal(&world, 1);
                        } else {
                            for _ in 0..80 {
                                _ = world.recv(0, 1, &mut bytes).unwrap();
                            }
                            signal(&world, 0);
                        }
                    }
                };
                windows();
                allow_only(&[libc::SYS_futex, libc::SYS_clock_gettime]);
                let before = ALLOCATIONS.get();
                windows();
                leave(ALLOCATIONS.get() - before);
            })
            .quiet();
    }
}

#[test]
fn a_peer_that_is_never_named_takes_under_a_hundred_bytes() {
    let [few, many] = [2, 66].map(|ranks| {
        let ended = Job::of(ranks).run(|| {
            let before = LIVE_BYTES.get();
            let world = init().unwrap();
            if world.rank() == 1 {
                eprintln!("bytes={}", LIVE_BYTES.get() - before);
            }
        });
        ended.ok().counters("bytes")[0]
    });
    assert!(many < few + 64 * 100, "{few} bytes among 2 ranks, and {many} among 66");
}
