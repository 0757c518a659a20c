//! Reference counts, eviction and the budget.

use std::ops::Range;

use slab::Slab;

use crate::index::Index;
use crate::lru::Lru;
use crate::{Access, Budget, Monitor, Refusal, Registrar, Statistics};

/// The right to use a registration until it is [released](Cache::release).
#[derive(Debug)]
#[must_use]
pub struct Lease(usize);

struct Region<R> {
    range: Range<usize>,
    access: Access,
    leases: usize,
    /// It is in the index. Otherwise it ends with its last lease.
    cached: bool,
    registration: R,
}

/// The registrations of one device.
pub struct Cache<R: Registrar, M> {
    regions: Slab<Region<R::Registration>>,
    index: Index,
    idle: Lru,
    /// The bytes of the regions that have a lease.
    leased: usize,
    registrar: R,
    monitor: M,
    budget: Budget,
    page: usize,
    statistics: Statistics,
}

impl<R: Registrar, M: Monitor> Cache<R, M> {
    /// An empty cache. It keeps only what `monitor` can watch.
    pub fn new(registrar: R, monitor: M, budget: Budget) -> Self {
        let (regions, index, leased, statistics) = Default::default();
        let page = rustix::param::page_size();
        Self { regions, index, idle: Lru::new(), leased, registrar, monitor, budget, page, statistics }
    }

    /// A registration that covers `range`, which is not empty, and has the pages that are there now.
    #[inline]
    pub fn acquire(&mut self, range: Range<usize>, access: Access) -> Option<Lease> {
        let is_settled = self.catch_up_for(Some(&range));
        let Some(number) = self.index.covering(&range, access).filter(|_| is_settled) else {
            return self.miss(range, access, is_settled);
        };
        let region = &mut self.regions[number];
        region.leases += 1;
        if region.leases == 1 {
            self.idle.remove(number);
            self.leased += cost(&region.range, self.page);
        }
        self.statistics.hits += 1;
        Some(Lease(number))
    }

    /// What makes its registrations.
    pub fn registrar(&mut self) -> &mut R {
        &mut self.registrar
    }

    /// What the registrar made.
    #[inline]
    pub fn registration(&self, lease: &Lease) -> &R::Registration {
        &self.regions[lease.0].registration
    }

    /// Ends a lease.
    #[inline]
    pub fn release(&mut self, Lease(number): Lease) {
        let region = &mut self.regions[number];
        region.leases -= 1;
        if region.leases == 0 {
            self.leased -= cost(&region.range, self.page);
            if region.cached { self.idle.push(number) } else { self.deregister(number) }
        }
    }

    /// Unpins what has been unmapped, as every [`acquire`](Self::acquire) does. Says whether that is all.
    #[inline]
    pub fn apply_changes(&mut self) -> bool {
        self.catch_up_for(None)
    }

    #[inline]
    fn catch_up_for(&mut self, wanted: Option<&Range<usize>>) -> bool {
        let mut changes = Vec::new();
        let is_settled = self.monitor.apply_changes(wanted, |range| changes.push(range));
        self.invalidate(changes);
        is_settled
    }

    #[inline]
    fn invalidate(&mut self, changes: Vec<Range<usize>>) {
        for range in changes {
            for number in self.index.touching(&range) {
                self.uncache(number);
            }
        }
    }

    /// Ends every registration that has no lease.
    pub fn evict_all(&mut self) {
        while self.evict().is_some() {}
    }

    /// The bytes of the budget that no lease holds.
    pub fn room(&self) -> usize {
        self.budget.bytes - self.leased
    }

    /// What it has done, and holds.
    pub fn statistics(&self) -> Statistics {
        Statistics { regions: self.regions.len(), ..self.statistics }
    }

    #[cold]
    fn miss(&mut self, range: Range<usize>, access: Access, is_settled: bool) -> Option<Lease> {
        self.statistics.misses += 1;
        // Watched first, so that no change falls between the pinning and the watch.
        let mut changes = Vec::new();
        let cached = is_settled && self.monitor.watch(range.clone(), |range| changes.push(range));
        self.invalidate(changes);
        if cached {
            for number in self.index.within(&range, access) {
                self.uncache(number);
            }
        }
        let Some(registration) = self.register(&range, access) else {
            self.statistics.refusals += 1;
            return None;
        };
        self.statistics.bytes += cost(&range, self.page);
        self.leased += cost(&range, self.page);
        let number = self.regions.insert(Region { range: range.clone(), access, leases: 1, cached, registration });
        if cached {
            self.index.insert(&range, access, number);
        }
        Some(Lease(number))
    }

    fn register(&mut self, range: &Range<usize>, access: Access) -> Option<R::Registration> {
        let cost = cost(range, self.page);
        // Nothing is evicted for one that could not fit anyway.
        (cost <= self.room()).then_some(())?;
        while self.statistics.bytes + cost > self.budget.bytes || self.regions.len() >= self.budget.regions {
            self.evict()?;
        }
        loop {
            match self.registrar.register(range.clone(), access) {
                Ok(registration) => return Some(registration),
                Err(Refusal::Unfit) => return None,
                // Somebody else in this process pins memory too, or the adapter's tables are full.
                Err(Refusal::Exhausted) => {
                    let enough = self.statistics.bytes.saturating_sub(cost);
                    self.evict()?;
                    while self.statistics.bytes > enough && self.evict().is_some() {}
                }
            }
        }
    }

    fn evict(&mut self) -> Option<()> {
        self.uncache(self.idle.oldest()?);
        self.statistics.evictions += 1;
        Some(())
    }

    fn uncache(&mut self, number: usize) {
        let region = &mut self.regions[number];
        self.index.remove(&region.range, region.access);
        region.cached = false;
        if region.leases == 0 {
            self.idle.remove(number);
            self.deregister(number);
        }
    }

    fn deregister(&mut self, number: usize) {
        self.statistics.bytes -= cost(&self.regions.remove(number).range, self.page);
    }
}

/// The bytes of the pages that `range` touches.
#[inline(always)]
fn cost(range: &Range<usize>, page: usize) -> usize {
    ((range.end - 1) | (page - 1)) + 1 - (range.start & !(page - 1))
}
