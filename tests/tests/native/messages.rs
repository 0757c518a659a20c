//! Messages arrive whole, in every size, form and protocol.

use std::io::{IoSlice, IoSliceMut};

use estafet::{ANY_SOURCE, ANY_TAG, Error, init, init_with};
use estafet_tests::{Job, case, noise};

use crate::memory::{Aliased, Guarded};
use crate::{METHODS, SIZES, await_signal, own_rank, signal, swap_with_all};

#[test]
fn every_size_arrives_by_each_method_and_the_counters_show_which() {
    for (btl, method) in METHODS {
        Job::of(3)
            .mca("btl", btl)
            .mca("btl_tcp_eager_limit", "64k")
            .mca("btl_self_eager_limit", "64k")
            .mca("pml_rendezvous", method)
            .case(method)
            .run(|| {
                let world = init().unwrap();
                for len in SIZES {
                    swap_with_all(&world, len);
                }
                let counters = world.counters();
                let moved = [("copy", counters.copy_bytes), ("put", counters.put_bytes), ("get", counters.get_bytes)];
                assert!(
                    case() == "auto" || moved.iter().all(|&(way, bytes)| (bytes > 0) == (way == case())),
                    "{counters}"
                );
                assert_eq!((counters.eager_sends, counters.rendezvous_sends), (3 * 10, 3 * 4));
            })
            .quiet();
    }
}

#[test]
fn ranks_whose_settings_differ_work_together() {
    Job::of(3)
        .run(|| {
            let settings: [&[_]; 3] = [
                &[
                    ("btl_sm_eager_limit", "0"),
                    ("btl_sm_ring_size", "1k"),
                    ("btl_sm_max_send_size", "100"),
                    ("pml_rendezvous", "put"),
                ],
                &[("btl_sm_eager_limit", "2m"), ("btl_sm_single_copy_mechanism", "none"), ("pml_peer_credit", "300")],
                &[("pml_rendezvous", "get"), ("mpi_yield_when_idle", "0"), ("pml_peer_credit", "1g")],
            ];
            let world = init_with(settings[own_rank()]).unwrap();
            for &len in SIZES[..13].iter() {
                swap_with_all(&world, len);
            }
        })
        .quiet();
}

#[test]
fn vectors_packers_and_plain_buffers_mix() {
    Job::of(2).run_on_each(|| {
        let world = init().unwrap();
        for len in SIZES {
            let bytes = noise(len, len);
            let mut got = vec![0; len];
            let (head, tail) = bytes.split_at(len / 3);
            if world.rank() == 0 {
                let parts = [&[][..], head, &[], tail].map(IoSlice::new);
                for _ in 0..2 {
                    world.send_vectored(1, 0, &parts).unwrap();
                }
                world.ssend(1, 0, &bytes).unwrap();
                continue;
            }
            world.recv(0, 0, &mut got).unwrap();
            assert!(got == bytes);
            got.fill(0);
            let (first, second) = got.split_at_mut(len / 2);
            world.recv_vectored(0, 0, &mut [first, &mut [], second].map(IoSliceMut::new)).unwrap();
            assert!(got == bytes);
            got.clear();
            world.recv_unpacked(0, 0, len + 7, |piece| got.extend(piece)).unwrap();
            assert!(got == bytes);
        }
    });
}

#[test]
fn contexts_keep_messages_apart_and_each_sender_keeps_its_order() {
    Job::of(4).run_on_each(|| {
        let world = init().unwrap();
        let other = world.with_context(7);
        let len = |n: usize| SIZES[n % 12] + 8;
        if world.rank() > 0 {
            world.send(0, u32::MAX, b"for context 0").unwrap();
            return (0..200).for_each(|n| drop(other.isend(0, n as u32, noise(n, len(n))).unwrap()));
        }
        let mut next = [0; 4];
        let mut buffer = vec![0; 1 << 20];
        for _ in 0..600 {
            let status = other.recv(ANY_SOURCE, ANY_TAG, &mut buffer).unwrap();
            let n = next[status.source];
            assert!(status.tag == n as u32 && buffer[..status.len] == noise(n, len(n)));
            next[status.source] += 1;
        }
        for from in 1..4 {
            assert_eq!(world.probe(from, ANY_TAG).unwrap().tag, u32::MAX);
        }
        assert!(matches!(world.send(4, 0, b""), Err(Error::NoSuchRank { rank: 4, .. })));
    });
}

/// Field case 34.
#[test]
fn a_short_buffer_is_reported_and_spoils_nothing() {
    for (btl, method) in METHODS {
        Job::of(2).mca("btl", btl).mca("pml_rendezvous", method).run(|| {
            let world = init().unwrap();
            for (len, unexpected) in SIZES[1..13].iter().flat_map(|&len| [(len, false), (len, true)]) {
                for room in [0, len / 2, len - 1] {
                    if world.rank() == 0 {
                        await_signal(&world, 1);
                        world.send(1, 1, &noise(len, len)).unwrap();
                        world.send(1, 1, b"next").unwrap();
                        continue;
                    }
                    let mut memory = Guarded::new(room);
                    let mut next = [0; 4];
                    signal(&world, 0);
                    if unexpected {
                        world.probe(0, 1).unwrap();
                    }
                    let error = world.recv(0, 1, memory.bytes()).unwrap_err();
                    assert!(matches!(error, Error::Truncated { status, capacity, .. } if (status.len, capacity) == (len, room)));
                    assert!(*memory.bytes() == noise(len, len)[..room]);
                    world.recv(0, 1, &mut next).unwrap();
                    assert_eq!(&next, b"next");
                }
            }
        }).quiet();
    }
}

/// Field case 16.
#[test]
fn messages_past_two_and_four_gibibytes_are_exact() {
    let [below, above, past_four] = [(1usize << 31) - 1, (1 << 31) + 1, (1 << 32) + 1];
    let over_sm = [("get", below), ("put", above), ("get", past_four), ("copy", past_four)].map(|way| ("sm", way));
    let over_tcp = [("auto", below), ("copy", above), ("auto", past_four)].map(|way| ("tcp", way));
    for (btl, (method, len)) in over_sm.into_iter().chain(over_tcp) {
        let job = Job::of(2)
            .mca("btl", btl)
            .mca("pml_rendezvous", method)
            .mca("pml_show_counters", "1")
            .case(len)
            .run(|| {
                let world = init().unwrap();
                let len = case().parse().unwrap();
                let mut memory = Aliased::new(len);
                let (period, tail) = memory.distinct_parts();
                let expected = (noise(1, period.len()), noise(2, tail.len()));
                if world.rank() == 0 {
                    period.copy_from_slice(&expected.0);
                    tail.copy_from_slice(&expected.1);
                    return world.send(1, 0, memory.bytes()).unwrap();
                }
                assert_eq!(world.recv(0, 0, memory.bytes()).unwrap().len, len);
                let (period, tail) = memory.distinct_parts();
                assert!(*period == expected.0 && *tail == expected.1);
            })
            .quiet();
        let moved = ["copy_bytes", "put_bytes", "get_bytes"].map(|way| job.counters(way).iter().sum::<u64>());
        assert_eq!((moved.iter().sum::<u64>(), moved[0] > 0), (len as u64, method == "copy"));
    }
}

/// Field case 36.
#[test]
fn a_request_ends_cancelled_or_delivered_and_never_both() {
    Job::of(2).run_on_each(|| {
        let world = init().unwrap();
        let other = 1 - world.rank();
        for (to, len) in [(0, 8), (1, 8), (0, 100_000), (1, 100_000)] {
            let send = world.issend(to, 1, vec![0u8; len]).unwrap();
            world.progress();
            send.cancel();
            assert!(matches!(send.wait(), Err(Error::Cancelled)));
        }
        for round in 0..2000 {
            let len = [8, 30_000][round % 2];
            signal(&world, other);
            await_signal(&world, other);
            let request = match world.rank() {
                0 => world.issend(1, 2, noise(round, len)),
                _ => world.irecv(0, 2, vec![0; len]),
            }
            .unwrap();
            for _ in 0..round % 40 {
                _ = world.progress();
            }
            request.cancel();
            let result = request.wait();
            let delivered = result.as_ref().is_ok_and(|(bytes, _)| *bytes == noise(round, len));
            assert!(delivered || matches!(result, Err(Error::Cancelled)));
            let mut theirs = [0];
            world.send(other, 3, &[u8::from(delivered)]).unwrap();
            world.recv(other, 3, &mut theirs).unwrap();
            assert_eq!(theirs, [u8::from(delivered)]);
        }
        assert_eq!(world.iprobe(ANY_SOURCE, 1).unwrap(), None);
    });
}

#[test]
fn racing_matched_probes_claim_each_message_once() {
    Job::of(2).run_on_each(|| {
        let world = init().unwrap();
        let len = |tag: u32| [0, 100, 300_000][tag as usize % 3];
        if world.rank() == 0 {
            for tag in 0..400 {
                world.send(1, tag, &noise(tag as usize, len(tag))).unwrap();
            }
            return world.ssend(1, 400, &vec![0u8; 100_000]).unwrap();
        }
        let claim = |_| {
            let message = world.mprobe(ANY_SOURCE, ANY_TAG).unwrap();
            let tag = message.status().tag;
            let mut bytes = vec![0; message.status().len];
            assert!(message.recv(&mut bytes).unwrap().source == 0 && bytes == noise(tag as usize, len(tag)));
            tag
        };
        let mut tags = std::thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(|| (0..100).map(claim).collect::<Vec<_>>()))
                .map(|thread| thread.join().unwrap())
                .concat()
        });
        tags.sort();
        assert!(tags.into_iter().eq(0..400));
        drop(world.mprobe(0, 400).unwrap());
    });
}
