//! Address vectors. Both types are a table.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use estafet_engine::{CompactAddress, lock};

use crate::code::{Code, Result};

#[derive(Default)]
pub struct AddressVector {
    table: Mutex<Table>,
    /// Counts changes. Relaxed: the table's lock orders what a reader then sees.
    version: AtomicU64,
}

#[derive(Default)]
struct Table {
    entries: Vec<Option<CompactAddress>>,
    free: BTreeSet<usize>,
    removals: u64,
}

impl AddressVector {
    /// Returns the lowest index that was free.
    pub fn insert(&self, address: CompactAddress) -> usize {
        let Table { entries, free, .. } = &mut *lock(&self.table);
        let index = free.pop_first().unwrap_or(entries.len());
        entries.resize(entries.len().max(index + 1), None);
        entries[index] = Some(address);
        self.version.fetch_add(1, Ordering::Relaxed);
        index
    }

    pub fn remove(&self, index: usize) -> Result<()> {
        let mut table = lock(&self.table);
        table.entries.get_mut(index).and_then(Option::take).ok_or(Code::INVALID)?;
        table.free.insert(index);
        table.removals += 1;
        self.version.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    pub fn get(&self, index: usize) -> Option<CompactAddress> {
        *lock(&self.table).entries.get(index)?
    }

    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Relaxed)
    }

    /// The number of entries, free ones among them, and of removals so far.
    pub fn extent(&self) -> (usize, u64) {
        let table = lock(&self.table);
        (table.entries.len(), table.removals)
    }
}
