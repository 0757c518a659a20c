//! Four ranks on two hosts, joined by shared memory, TCP and libfabric, with threads that come and go. It runs for
//! `SOAK_SECONDS`, which `cargo xtask soak` sets.

use std::time::{Duration, Instant};

use estafet::{ANY_SOURCE, Communicator, Error, init};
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
fn rounds(world: &Communicator, pool: &[u8], mut rng: fastrand::Rng) {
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
                    let rng = fastrand::Rng::with_seed(samples.len() as u64 * 8 + u64::from(thread));
                    let pool = &pool;
                    scope.spawn(move || rounds(&world, pool, rng));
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
    let ended = start(&mut job).within(duration() + Duration::from_secs(240)).finish().quiet();
    for line in ended.stdout.lines().filter(|line| line.starts_with("rank")) {
        println!("{line}");
    }
}
