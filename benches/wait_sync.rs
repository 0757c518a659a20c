//! The wait-sync alone: entering the engine, a wait that one poll ends, and two threads that wait for each other.

use criterion::Criterion;
use estafet_mca::{Settings, Sources};
use estafet_progress::{Armed, NoHost, Pollable, Progress, Sleeper, WaitPolicy, params};

#[derive(Default)]
struct Counts {
    polls: u64,
    turns: u64,
}

impl Pollable for Counts {
    type Completion = ();

    fn poll(&mut self) -> bool {
        self.polls += 1;
        false
    }

    fn pop_completion(&mut self) -> Option<()> {
        None
    }

    fn complete((): ()) {}

    fn arm(&mut self) -> Armed {
        Armed::Soundly
    }

    fn disarm(&mut self) {}
}

fn main() {
    let policy = WaitPolicy::new(&Settings::load(params::ALL, &Sources::default()).unwrap());
    let progress = Progress::new(Counts::default(), Sleeper::new([]).unwrap(), policy);
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("wait-sync");
    group.bench_function("enter", |bencher| bencher.iter(|| progress.with(|counts| counts.polls += 1)));
    group.bench_function("wait for one poll", |bencher| {
        bencher.iter(|| {
            let before = progress.with(|counts| counts.polls);
            progress.wait(&NoHost, None, |counts| counts.polls > before)
        });
    });
    let take_turn = |parity| {
        progress.wait(&NoHost, None, |counts| counts.turns % 2 == parity).unwrap();
        progress.with(|counts| counts.turns += 1);
    };
    group.bench_function("two threads take turns", |bencher| {
        bencher.iter_custom(|rounds| {
            let began = std::time::Instant::now();
            std::thread::scope(|scope| {
                scope.spawn(|| (0..rounds).for_each(|_| take_turn(1)));
                for _ in 0..rounds {
                    take_turn(0);
                }
            });
            began.elapsed()
        });
    });
    group.finish();
    criterion.final_summary();
}
