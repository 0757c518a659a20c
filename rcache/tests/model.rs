//! The cache against a naive model of memory, with a registrar that fails at random.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use estafet_rcache::{Access, Budget, Cache, Monitor, Refusal, Registrar};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const PAGES: usize = 24;
/// The last of them cannot be watched.
const WATCHABLE: usize = 20;
const KINDS: [Access; 2] = [Access::LocalRead, Access::RemoteWrite];

fn page() -> usize {
    rustix::param::page_size()
}

fn pages_of(range: &Range<usize>) -> Range<usize> {
    range.start / page()..range.end.div_ceil(page())
}

#[derive(Clone, Debug)]
struct Pinned {
    serial: usize,
    range: Range<usize>,
    access: Access,
    /// The generation of each of its pages when it was pinned.
    generations: Vec<u32>,
    last_used: usize,
}

#[derive(Default)]
struct Machine {
    generations: [u32; PAGES],
    untold: Vec<Range<usize>>,
    /// The monitor holds back what it knows.
    lagging: bool,
    pinned: Vec<Pinned>,
    refusals: Vec<Refusal>,
    serial: usize,
}

#[derive(Clone, Default)]
struct Handle(Rc<RefCell<Machine>>);

struct Registration(Handle, usize);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.0.borrow_mut().pinned.retain(|pinned| pinned.serial != self.1);
    }
}

impl Registrar for Handle {
    type Registration = Registration;

    fn register(&mut self, range: Range<usize>, access: Access) -> Result<Registration, Refusal> {
        let machine = &mut *self.0.borrow_mut();
        machine.refusals.pop().map_or(Ok(()), Err)?;
        machine.serial += 1;
        let generations = machine.generations[pages_of(&range)].to_vec();
        machine.pinned.push(Pinned { serial: machine.serial, range, access, generations, last_used: 0 });
        Ok(Registration(self.clone(), machine.serial))
    }
}

impl Monitor for Handle {
    fn watch(&mut self, range: Range<usize>, _: impl FnMut(Range<usize>)) -> bool {
        range.end <= WATCHABLE * page()
    }

    fn apply_changes(&mut self, _: Option<&Range<usize>>, changed: impl FnMut(Range<usize>)) -> bool {
        let machine = &mut *self.0.borrow_mut();
        if !machine.lagging {
            machine.untold.drain(..).for_each(changed);
        }
        !machine.lagging
    }
}

impl Machine {
    fn is_fresh(&self, pinned: &Pinned) -> bool {
        pinned.generations == self.generations[pages_of(&pinned.range)]
    }
}

#[derive(Clone, Debug)]
enum Step {
    Acquire { start: usize, len: usize, kind: usize, refusals: Vec<Refusal> },
    Release(usize),
    Replace { page: usize, pages: usize },
    Lag(bool),
}

fn step() -> impl Strategy<Value = Step> {
    let refusals = prop_oneof![4 => Just(vec![]), 1 => prop::collection::vec(prop::sample::select(&[Refusal::Exhausted, Refusal::Exhausted, Refusal::Unfit]), 1..4)];
    prop_oneof![
        8 => (0..2 * PAGES, 1..8usize, 0..2usize, refusals).prop_map(|(start, len, kind, refusals)| Step::Acquire { start, len, kind, refusals }),
        8 => any::<usize>().prop_map(Step::Release),
        1 => (0..PAGES, 1..3usize).prop_map(|(page, pages)| Step::Replace { page, pages }),
        1 => prop::bool::weighted(0.2).prop_map(Step::Lag),
    ]
}

fn run(budget: Budget, steps: Vec<Step>) {
    let handle = Handle::default();
    let mut cache = Cache::new(handle.clone(), handle.clone(), budget);
    let mut leases = Vec::new();
    // Those that were made while the monitor lagged, or that a larger one has superseded, serve no later request.
    let mut spent = Vec::new();
    for (now, step) in steps.into_iter().enumerate() {
        match step {
            Step::Acquire { start, len, kind, refusals } => {
                let range = start * page() / 2..((start + len) * page() / 2).min(PAGES * page());
                let access = KINDS[kind];
                let is_calm = refusals.is_empty();
                let before = handle.0.borrow().pinned.clone();
                let lagging = handle.0.borrow().lagging;
                handle.0.borrow_mut().refusals = refusals;
                let hits = cache.statistics().hits;
                let lease = cache.acquire(range.clone(), access);
                let machine = handle.0.borrow();
                let held = |it: &Pinned| leases.iter().any(|(_, serial)| *serial == it.serial);
                let is_kept = |it: &&Pinned| {
                    machine.is_fresh(it) && it.range.end <= WATCHABLE * page() && !spent.contains(&it.serial)
                };
                let covers =
                    |it: &Pinned| it.access == access && it.range.start <= range.start && range.end <= it.range.end;
                let is_within =
                    |it: &Pinned| it.access == access && range.start <= it.range.start && it.range.end <= range.end;
                let is_hit = !lagging && before.iter().filter(is_kept).any(covers);
                assert_eq!(cache.statistics().hits - hits, is_hit.into());

                let busy: Vec<_> =
                    before.iter().filter(|it| held(it)).map(|it| pages_of(&it.range).len() * page()).collect();
                let fits = busy.iter().sum::<usize>() + pages_of(&range).len() * page() <= budget.bytes
                    && busy.len() < budget.regions;
                assert!(lease.is_some() == (is_hit || fits) || !is_calm);

                let is_cached_anew = !is_hit && !lagging && range.end <= WATCHABLE * page();
                let idle = before.iter().filter(is_kept).filter(|it| !(held(it) || is_cached_anew && is_within(it)));
                let (stay, evicted): (Vec<_>, Vec<_>) =
                    idle.partition(|it| machine.pinned.iter().any(|now| now.serial == it.serial));
                assert!(
                    evicted.iter().all(|gone: &&Pinned| stay.iter().all(|it: &&Pinned| gone.last_used < it.last_used))
                );
                spent.extend(before.iter().filter(|it| is_cached_anew && is_within(it)).map(|it| it.serial));

                let Some(lease) = lease else { continue };
                let serial = cache.registration(&lease).1;
                assert!(machine.pinned.iter().any(|it| it.serial == serial && covers(it) && machine.is_fresh(it)));
                spent.extend(lagging.then_some(serial));
                leases.push((lease, serial));
            }
            Step::Release(_) if leases.is_empty() => {}
            Step::Release(which) => {
                let (lease, serial) = leases.swap_remove(which % leases.len());
                handle.0.borrow_mut().pinned.iter_mut().find(|it| it.serial == serial).unwrap().last_used = now;
                cache.release(lease);
            }
            Step::Replace { page: first, pages } => {
                let machine = &mut *handle.0.borrow_mut();
                let end = PAGES.min(first + pages);
                for generation in machine.generations[first..end].iter_mut() {
                    *generation += 1;
                }
                machine.untold.push(first * page()..end * page());
            }
            Step::Lag(lagging) => handle.0.borrow_mut().lagging = lagging,
        }
        let pinned = &handle.0.borrow().pinned;
        let statistics = cache.statistics();
        let bytes = pinned.iter().map(|it| pages_of(&it.range).len() * page()).sum();
        assert_eq!((statistics.bytes, statistics.regions), (bytes, pinned.len()));
        assert!(bytes <= budget.bytes && pinned.len() <= budget.regions);
        assert!(leases.iter().all(|(_, serial)| pinned.iter().any(|it| it.serial == *serial)));
    }
    for (lease, _) in leases {
        cache.release(lease);
    }
    assert_eq!(cache.room(), budget.bytes);
    drop(cache);
    assert!(handle.0.borrow().pinned.is_empty());
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// It hits exactly when it could, evicts the least recently used, and refuses only when it must.
    #[test]
    fn the_cache_agrees_with_the_model(pages in 0..60usize, regions in 1..30usize, steps in prop::collection::vec(step(), 0..150)) {
        run(Budget { bytes: pages * page(), regions }, steps);
    }
}
