//! The copy kernels on one thread, beside a plain copy. What they save shows only between two cores.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use estafet_sys::arch::StreamingCopy;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("copy");
    for len in [4 << 10, 16 << 10] {
        let from = vec![1; len];
        let mut into = vec![2; len];
        group.throughput(Throughput::Bytes(len as u64));
        for kernel in StreamingCopy::available() {
            group.bench_function(BenchmarkId::new(format!("{kernel:?}"), len), |bencher| {
                bencher.iter(|| kernel.copy(black_box(&from), black_box(&mut into)));
            });
        }
    }
    group.finish();
    criterion.final_summary();
}
