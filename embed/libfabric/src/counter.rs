//! Counters of operations that have ended.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use estafet_sys::fabric::FI_EAVAIL;

use crate::code::{Code, Result};
use crate::driver::Driver;

pub struct Counter {
    pub driver: Driver,
    /// Of successes and of failures. Release, with the Acquire in `value`: a reader may then use the buffers.
    values: [AtomicU64; 2],
}

impl Counter {
    pub fn new(driver: Driver) -> Self {
        Self { driver, values: Default::default() }
    }

    pub fn value(&self, of_failures: bool) -> u64 {
        self.values[usize::from(of_failures)].load(Acquire)
    }

    pub fn add(&self, of_failures: bool, more: u64) {
        self.values[usize::from(of_failures)].fetch_add(more, Release);
        self.driver.wake();
    }

    pub fn set(&self, of_failures: bool, value: u64) {
        self.values[usize::from(of_failures)].store(value, Release);
        self.driver.wake();
    }

    pub fn wait(&self, threshold: u64, deadline: Option<Instant>) -> Result<()> {
        let failures = self.value(true);
        let has_failed = || self.value(true) != failures;
        // A signal does not end it.
        while !self.driver.wait(deadline, || self.value(false) >= threshold || has_failed())?
            && deadline.is_none_or(|deadline| Instant::now() < deadline)
        {}
        Code(if has_failed() { FI_EAVAIL as _ } else { libc::ETIMEDOUT }).unless(self.value(false) >= threshold)
    }
}
