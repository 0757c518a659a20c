//! Four ranks on two hosts, joined by shared memory, TCP and libfabric, with threads that come and go. It runs for
//! `SOAK_SECONDS`, which `cargo xtask soak` sets.

use std::time::{Duration, Instant};

use estafet::{ANY_SOURCE, Communicator, Error, Layout, LockKind, Op, init};
use estafet_tests::{Job, TWO_HOSTS, estafet, finish, noise, start};

use crate::{barrier, descriptors};

const THREADS: u32 = 3;
const ROUNDS: u32 = 100;
const LONGEST: usize = 2 << 20;
/// Memory is judged only in a run that is long enough for every ring and pool to have grown.
const WARM_AFTER: Duration = Duration::from_secs(300);

fn duration() -> Duration {
    Duration::from_secs(std::env::var("SOAK_SECONDS").map_or(3, |text| text.parse().unwrap()))
}

/// Every rank draws the same, and so knows what comes from whom.
fn messages(world: &Communicator, pool: &[u8], rng: &mut fastrand::Rng) {
    let me = world.rank();
    let size = world.size();
    for tag in 0..ROUNDS {
        let shift = rng.usize(..size);
        let most = [64, 4096, 200_000, LONGEST][rng.usize(..4)];
        let to = (me + shift) % size;
        let from = (me + size - shift) % size;
        let len = rng.usize(..most);
        let start = rng.usize(..999);
        let bytes_of = |rank: usize| &pool[start + rank..][..len];
        let mut into = vec![0; len];
        let send = if rng.bool() { Communicator::isend } else { Communicator::issend };
        let send = send(world, to, tag, bytes_of(me).to_vec()).unwrap();
        let stray = world.irecv(from, ROUNDS, vec![0u8]);
        match rng.u8(..5) {
            0 => drop(world.recv(from, tag, &mut into).unwrap()),
            1 => drop(world.recv(ANY_SOURCE, tag, &mut into).unwrap()),
            2 => drop(world.mprobe(from, tag).unwrap().recv(&mut into).unwrap()),
            3 => into = world.irecv(from, tag, into).unwrap().wait().unwrap().0,
            _ => {
                into.clear();
                world.recv_unpacked(from, tag, len, |bytes| into.extend(bytes)).unwrap();
            }
        }
        assert!(into == bytes_of(from), "{len} bytes from {from} are wrong");
        assert!(matches!(stray.inspect(|stray| stray.cancel()).unwrap().wait(), Err(Error::Cancelled)));
        send.wait().unwrap();
    }
}

/// A layout, a team and a window, each of which is made, used and freed.
fn layouts_collectives_and_windows(world: &Communicator, pool: &[u8], rng: &mut fastrand::Rng) {
    let (me, size) = (world.rank(), world.size());
    let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
    let (blocks, block) = (rng.usize(1..2000), rng.usize(1..100));
    let bytes_of = |rank: usize| &pool[rank..][..2 * blocks * block];

    let layout = Layout::vector(blocks, block, 2 * block);
    let send = world.isend_strided(next, 0, bytes_of(me).to_vec(), &layout).unwrap();
    let mut packed = vec![0; blocks * block];
    world.recv(previous, 0, &mut packed).and(send.wait()).unwrap();
    assert!(packed.chunks(block).eq(bytes_of(previous).chunks(block).step_by(2)));

    let ranks = world.iallreduce(Op::Sum, vec![1u32; blocks]).unwrap();
    let mut sums = vec![me as u64; blocks * block / 8];
    world.allreduce_in_place(Op::Sum, &mut sums).unwrap();
    assert!(sums.iter().all(|&sum| sum == (0..size as u64).sum::<u64>()));
    assert!(ranks.wait().unwrap() == vec![size as u32; blocks]);

    let mut seen = vec![0; bytes_of(me).len()];
    let window = world.allocate_window::<u8>(seen.len()).unwrap();
    window.fence().and(window.put(next, 0, bytes_of(me))).and(window.fence()).unwrap();
    window.lock(next, LockKind::Exclusive).and(window.get(next, 0, &mut seen)).and(window.unlock(next)).unwrap();
    assert!(seen == bytes_of(me));
    window.free().unwrap();
}

/// KiB allocated beside the test's `own` bytes, KiB resident, and open descriptors. The threads' freed buffers are
/// first given back, since malloc keeps megabytes of them.
#[expect(unsafe_code)]
fn holdings(own: usize) -> [usize; 3] {
    // SAFETY: both calls take malloc's own locks, and no pointer.
    let (_, heap) = unsafe { (libc::malloc_trim(0), libc::mallinfo2()) };
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    [(heap.uordblks + heap.hblkhd - own) / 1024, resident, descriptors().len()]
}

#[test]
fn memory_is_flat_and_no_descriptor_is_lost_and_nothing_stalls() {
    let with_ofi = "[ $((ESTAFET_RANK % 2)) = 0 ] && export ESTAFET_MCA_btl=sm,ofi,tcp; exec \"$@\"";
    let job = Job::of(4).on_hosts(TWO_HOSTS, "aabb").around_rank(&["sh", "-c", with_ofi, "sh"]);
    let job = job.mca("btl_ofi_provider_include", "tcp").mca("btl_ofi_domain_include", "e0");
    let mut job = job.mca("pml_report_after", "30s").command(|| {
        let world = init().unwrap();
        let pool = noise(0, LONGEST + 1024);
        let began = Instant::now();
        let mut samples = Vec::new();
        let mut is_over = [0u8];
        while is_over == [0] {
            std::thread::scope(|scope| {
                for thread in 1..=THREADS {
                    let world = world.with_context(thread);
                    let mut rng = fastrand::Rng::with_seed(samples.len() as u64 * 8 + u64::from(thread));
                    let pool = &pool;
                    scope.spawn(move || {
                        messages(&world, pool, &mut rng);
                        layouts_collectives_and_windows(&world, pool, &mut rng);
                    });
                }
                if world.rank() == 0 && samples.len().is_multiple_of(16) {
                    let asked = finish(estafet().arg("stuck")).quiet().stdout;
                    assert!(samples.is_empty() || ["sm to", "tcp to", "ofi to"].iter().all(|it| asked.contains(it)));
                }
            });
            barrier(&world);
            samples.push(holdings(samples.capacity() * size_of::<[usize; 3]>()));
            if world.rank() == 0 {
                is_over = [u8::from(began.elapsed() > duration() && samples.len() >= 8)];
                for rank in 1..world.size() {
                    world.send(rank, 0, &is_over).unwrap();
                }
            } else {
                world.recv(0, 0, &mut is_over).unwrap();
            }
        }
        // A leak raises even the least of a quarter, and noise does not.
        let [heap, resident, open] = [0, 1, 2].map(|kind| {
            let least = |quarter: &[[usize; 3]]| quarter.iter().map(|sample| sample[kind]).min().unwrap();
            Vec::from_iter(samples.chunks_exact(samples.len() / 4).map(least))
        });
        let rank = world.rank();
        let messages = samples.len() as u32 * THREADS * ROUNDS;
        println!(
            "rank {rank}: {messages} messages; KiB allocated {heap:?}, resident {resident:?}; descriptors {open:?}"
        );
        let is_flat = |kib: &[usize]| began.elapsed() < WARM_AFTER || kib[3] <= kib[1] + kib[1] / 20;
        assert!(open[3] <= open[1] && is_flat(&heap) && is_flat(&resident));
    });
    // `malloc_trim` leaves megabytes in every arena but the first, and a thread may come to use another at any time.
    job.env("MALLOC_ARENA_MAX", "1");
    let ended = start(&mut job).within(duration() + Duration::from_secs(240)).finish().quiet();
    for line in ended.stdout.lines().filter(|line| line.starts_with("rank")) {
        println!("{line}");
    }
}
