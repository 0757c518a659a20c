//! The copy engine of shared memory, and background progress.

use std::fs;
use std::io::{IoSlice, IoSliceMut};

use estafet::{Layout, init};
use estafet_tests::{Job, case, noise};

use crate::{SIZES, await_signal, barrier, signal, swap_with_all, until};

/// They take themselves to have CPUs of their own, however busy the machine is.
fn uncrowded(ranks: usize) -> Job<'static> {
    Job::of(ranks).mca("btl", "self,sm").mca("mpi_yield_when_idle", "0")
}

#[test]
fn either_kind_of_store_moves_every_size_in_one_piece_or_packed() {
    for streaming in ["0", "1"] {
        let job = Job::of(2).mca("btl_sm_streaming", streaming).mca("pml_rendezvous", "copy");
        job.run(|| {
            let world = init().unwrap();
            for len in SIZES.into_iter().chain([1023, 1024, 8191, 8193]) {
                swap_with_all(&world, len);
                let bytes = noise(len, len);
                let mut arrived = vec![0; len];
                if world.rank() == 0 {
                    world.send_vectored(1, 1, &bytes.chunks(777).map(IoSlice::new).collect::<Vec<_>>()).unwrap();
                } else {
                    world.recv_vectored(0, 1, &mut [IoSliceMut::new(&mut arrived)]).unwrap();
                    assert!(arrived == bytes);
                }
            }
        })
        .quiet();
    }
}

#[test]
fn every_way_gets_its_trial_and_no_byte_is_lost_in_the_changes() {
    uncrowded(2)
        .run(|| {
            let world = init().unwrap();
            let mut arrived = vec![0; 100_000];
            for round in 0..800 {
                let bytes = noise(round, arrived.len());
                if world.rank() == 0 {
                    world.send(1, 1, &bytes).unwrap();
                } else {
                    world.recv(0, 1, &mut arrived).unwrap();
                    assert!(arrived == bytes);
                }
            }
            // More is read than the halves that go with what is written.
            let mut put = [world.counters().put_bytes];
            if world.rank() == 0 {
                assert!(world.counters().copy_bytes > 0 && put[0] > 0, "{}", world.counters());
                return world.send(1, 2, &put).unwrap();
            }
            world.recv(0, 2, &mut put).unwrap();
            assert!(world.counters().get_bytes > put[0] + put[0] / 20, "{}", world.counters());
        })
        .quiet();
}

#[test]
fn long_blocks_of_a_layout_are_not_packed() {
    let job = Job::of(2).mca("pml_rendezvous", "put");
    job.run_on_each(|| {
        let world = init().unwrap();
        let long = Layout::vector(6, 100_000, 100_003);
        let shifted = Layout::indexed([500_000..700_000, 7..400_007]);
        let short = Layout::vector(200_000, 3, 4);
        let source = noise(1, 800_000);
        let packed = Vec::from_iter(source.chunks(100_003).take(6).flat_map(|block| &block[..100_000]).copied());
        if world.rank() == 0 {
            world.send_strided(1, 1, &source, &long).unwrap();
            assert_eq!((world.counters().put_bytes, world.counters().copy_bytes), (600_000, 0));
            return drop(world.isend_strided(1, 1, source, &long).unwrap().wait().unwrap());
        }
        let mut target = vec![0; source.len()];
        world.recv_strided(0, 1, &mut target, &shifted).unwrap();
        assert!(target == [&[0; 7], &packed[200_000..], &[0; 99_993], &packed[..200_000], &[0; 100_000]].concat());
        let (target, _) = world.irecv_strided(0, 1, vec![0u8; source.len()], &short).unwrap().wait().unwrap();
        assert!(target.chunks(4).zip(packed.chunks(3)).all(|(place, block)| place[..3] == *block && place[3] == 0));
    });
}

#[test]
#[should_panic(expected = "the layout needs 11 elements, and the slice has 10")]
fn a_layout_must_lie_within_its_slice() {
    let world = estafet::init_with(&[("btl", "self")]).unwrap();
    let _ = world.recv_strided(0, 1, &mut [0u32; 10], &Layout::vector(3, 1, 5));
}

#[test]
fn only_as_many_rings_grow_as_are_allowed() {
    let job = uncrowded(3).mca("btl_sm_wide_rings", "1").mca("pml_rendezvous", "copy");
    job.run(|| {
        let world = init().unwrap();
        let mut bytes = vec![1u8; 7 << 20];
        if world.rank() > 0 {
            world.recv(0, 1, &mut bytes).unwrap();
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let shared = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
            let kibibytes: usize = shared.trim_end_matches("kB").trim().parse().unwrap();
            assert!([2048..2700, 256..700][world.rank() - 1].contains(&kibibytes), "{kibibytes} KiB");
            return barrier(&world);
        }
        for to in 1..3 {
            world.send(to, 1, &bytes).unwrap();
        }
        // A link that ended would pass its allowance on.
        barrier(&world);
    })
    .quiet();
}

/// The nanoseconds for which the thread of that name has run, and the number of its turns.
fn usage(name: &str) -> Option<(u64, u64)> {
    let read = |task: &fs::DirEntry, file| fs::read_to_string(task.path().join(file)).unwrap();
    let mut tasks = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    let task = tasks.find(|task| name.starts_with(read(task, "comm").trim()) && read(task, "comm").len() > 10)?;
    let numbers: Vec<u64> = read(&task, "schedstat").split_whitespace().map(|it| it.parse().unwrap()).collect();
    Some((numbers[0], numbers[2]))
}

/// Field case 42. One rank stays outside the library until the other has left a file.
#[test]
fn transfers_advance_in_the_background_and_an_idle_thread_sleeps() {
    for absent in [0, 1] {
        let scratch = tempfile::tempdir().unwrap();
        let job = Job::of(2).mca("progress_background", "1").mca("pml_rendezvous", "copy");
        job.case(scratch.path().join(absent.to_string()).display()).run_on_each(|| {
            let world = init().unwrap();
            let len = 64 << 20;
            let start = |len| {
                if world.rank() == 0 { world.isend(1, 1, noise(1, len)) } else { world.irecv(0, 1, vec![0; len]) }
            };
            let requests = [8, len].map(start);
            let is_absent = case().ends_with(&world.rank().to_string());
            if is_absent {
                until(|| fs::remove_file(case()).is_ok());
            }
            let [short, long] = requests.map(|request| request.unwrap().wait().unwrap().0);
            (!is_absent).then(|| fs::write(case(), "").unwrap());
            assert!(short == noise(1, 8) && long == noise(1, len));
            barrier(&world);
            until(|| {
                let before = usage("estafet-service").unwrap();
                std::thread::sleep(std::time::Duration::from_millis(100));
                usage("estafet-service").unwrap() == before
            });
            signal(&world, 1 - world.rank());
            await_signal(&world, 1 - world.rank());
        });
    }
}
