//! What a message and a peer cost, by what can be counted.

use estafet::init;
use estafet_tests::costs::{ALLOCATIONS, Counting, LIVE_BYTES, allow_only, leave};
use estafet_tests::{Job, case};

use crate::{await_signal, say, signal};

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

/// The same for `irecv`, `isend` and `wait`, with several neighbours' worth of requests, and for long messages. Pending
/// requests may start the service thread's timer, and a full ring wakes that thread.
#[test]
fn an_exchange_takes_no_allocation_and_no_system_call() {
    for (len, neighbours) in [(8, 1), (8, 26), (16 << 10, 2), (64 << 10, 2), (1 << 20, 2)] {
        let job = Job::of(2).mca("btl", "self,sm").mca("mpi_yield_when_idle", "0").mca("pml_rendezvous", "copy");
        job.case(format!("{len} {neighbours}"))
            .run(|| {
                let world = init().unwrap();
                let numbers = Vec::from_iter(case().split(' ').map(|number| number.parse::<usize>().unwrap()));
                let peer = 1 - world.rank();
                let mut buffers = vec![vec![0u8; numbers[0]]; 2 * numbers[1]];
                let mut requests = Vec::with_capacity(buffers.len());
                let mut exchange = |rounds| {
                    for _ in 0..rounds {
                        requests.extend(buffers.drain(numbers[1]..).map(|into| world.irecv(peer, 1, into).unwrap()));
                        // So that no message is unexpected, which would take memory.
                        signal(&world, peer);
                        await_signal(&world, peer);
                        requests.extend(buffers.drain(..).map(|data| world.isend(peer, 1, data).unwrap()));
                        buffers.extend(requests.drain(..).map(|request| request.wait().unwrap().0));
                    }
                };
                exchange(300);
                allow_only(&[libc::SYS_futex, libc::SYS_clock_gettime, libc::SYS_timerfd_settime, libc::SYS_sendto]);
                let before = ALLOCATIONS.get();
                exchange(300);
                // A queue may still grow once or twice.
                leave((ALLOCATIONS.get() - before).saturating_sub(3));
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
                say(format!("bytes={}", LIVE_BYTES.get() - before));
            }
        });
        ended.ok().counters("bytes")[0]
    });
    assert!(many < few + 64 * 100, "{few} bytes among 2 ranks, and {many} among 66");
}
