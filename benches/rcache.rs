//! A hit in the registration cache among 10,000 regions, and its release.

use std::hint::black_box;
use std::ops::Range;

use criterion::Criterion;
use estafet_rcache::{Access, Budget, Cache, Monitor, Refusal, Registrar, Watcher};

const REGIONS: usize = 10_000;
const LEN: usize = 16 << 10;

struct Free;

impl Registrar for Free {
    type Registration = ();

    fn register(&mut self, _: Range<usize>, _: Access) -> Result<(), Refusal> {
        Ok(())
    }
}

/// For memory that never changes.
impl Monitor for Free {
    fn watch(&mut self, _: Range<usize>, _: impl FnMut(Range<usize>)) -> bool {
        true
    }

    fn apply_changes(&mut self, _: Option<&Range<usize>>, _: impl FnMut(Range<usize>)) -> bool {
        true
    }
}

fn hits(criterion: &mut Criterion, name: &str, offset: usize, monitor: impl Monitor) {
    let memory = vec![0u8; REGIONS * LEN];
    let budget = Budget { bytes: usize::MAX, regions: REGIONS };
    let mut cache = Cache::new(Free, monitor, budget);
    let mut visit = |region: usize, offset| {
        let start = memory.as_ptr().addr() + region * LEN;
        let lease = cache.acquire(black_box(start + offset..start + LEN), Access::RemoteRead);
        cache.release(lease.expect("there is room"));
    };
    for region in 0..REGIONS {
        visit(region, 0);
    }
    let mut rng = fastrand::Rng::with_seed(1);
    criterion.bench_function(name, |bencher| bencher.iter(|| visit(rng.usize(..REGIONS), offset)));
    assert_eq!(cache.statistics().misses, REGIONS as u64);
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    hits(&mut criterion, "the same start", 0, Free);
    hits(&mut criterion, "a part within", 100, Free);
    hits(&mut criterion, "the same start, with userfaultfd", 0, Watcher::start().expect("userfaultfd is allowed"));
    criterion.final_summary();
}
