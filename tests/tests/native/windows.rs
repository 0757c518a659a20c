//! The Rust API's windows.

use estafet::{Error, LockKind, Op, init};
use estafet_tests::{Job, TWO_HOSTS, noise};

#[test]
fn every_operation_works_in_every_epoch() {
    let body = || {
        const LEN: usize = 300_000;
        let world = init().unwrap();
        let rank = world.rank();
        let next = (rank + 1) % 3;
        let previous = (rank + 2) % 3;
        let window = world.allocate_window::<u8>(LEN + rank).unwrap();
        let mut seen = vec![0; LEN];
        window.fence().and(window.put(next, 0, &noise(rank, LEN))).and(window.fence()).unwrap();
        window.read(0, &mut seen);
        assert!(seen == noise(previous, LEN));
        window.write(0, &noise(10 + rank, LEN));
        window.post(&[previous]).and(window.start(&[next])).and(window.get(next, 0, &mut seen)).unwrap();
        window.complete().and(window.wait()).unwrap();
        assert!(seen == noise(10 + next, LEN));

        assert!(matches!(window.put(next, 0, &[1]), Err(Error::Epoch(_))));
        window.lock(next, LockKind::Exclusive).unwrap();
        for index in [LEN + next, usize::MAX] {
            assert!(matches!(window.put(next, index, &[1]), Err(Error::OutOfRange(_))));
        }
        assert_eq!(window.swap(next, 0, 7).unwrap(), seen[0]);
        assert_eq!([8, 7, 7].map(|expected| window.compare_and_swap(next, 0, expected, 9).unwrap()), [7, 7, 9]);
        window.unlock(next).and(window.free()).unwrap();

        let sums = world.allocate_window::<f64>(2).unwrap();
        sums.lock_all()
            .and(sums.accumulate(0, 0, Op::Sum, &[1.0, 0.5]))
            .and(sums.flush(0))
            .and(world.barrier())
            .unwrap();
        assert_eq!(sums.fetch_and_op(0, 1, Op::Max, 0.0).unwrap(), 1.5);
        sums.unlock_all().and(sums.free()).unwrap();
        assert!(matches!(world.allocate_window::<u64>(if rank == 1 { 1 << 50 } else { 1 }), Err(Error::NoMemory(_))));
    };
    Job::of(3).run_on_each(body);
    Job::of(3).on_hosts(TWO_HOSTS, "aab").run(body).quiet();
}
