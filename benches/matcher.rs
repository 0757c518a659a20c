//! The cost of queueing and matching one entry, by the depth of the queue and the order of the matches.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use estafet_pml::queues::{Posted, Unexpected};
use estafet_pml::{Context, Envelope, Pattern, Rank, Tag};

fn envelope(n: u32) -> Envelope {
    Envelope::new(Context(0), Rank(n % 64), Tag(n.into()))
}

/// Every hundredth takes any source.
fn pattern(n: u32) -> Pattern {
    Pattern::new(Context(0), (n % 100 != 99).then_some(Rank(n % 64)), Some(Tag(n.into())))
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for (order, reversed) in [("in order", false), ("reversed", true)] {
        let mut group = criterion.benchmark_group(order);
        for depth in [1, 1000, 100_000] {
            let matches = || (0..depth).map(|n| black_box(if reversed { depth - 1 - n } else { n }));
            let mut posted = Posted::default();
            let mut unexpected = Unexpected::default();
            group.throughput(Throughput::Elements(depth.into()));
            group.bench_function(BenchmarkId::new("posted", depth), |bencher| {
                bencher.iter(|| {
                    for n in 0..depth {
                        _ = posted.push(pattern(n), n);
                    }
                    for n in matches() {
                        assert_eq!(posted.find(envelope(n)).map(|slot| posted.remove(slot)), Some(n));
                    }
                });
            });
            group.bench_function(BenchmarkId::new("unexpected", depth), |bencher| {
                bencher.iter(|| {
                    for n in 0..depth {
                        _ = unexpected.push(envelope(n), n);
                    }
                    for n in matches() {
                        assert_eq!(unexpected.find(&pattern(n)).map(|slot| unexpected.remove(slot)), Some(n))
                    }
                });
            });
        }
    }
    criterion.final_summary();
}
