//! Counters of operations that have ended.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use estafet_sys::fabric::FI_EAVAIL;

use crate::driver::Driver;
use crate::{Code, Result};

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
        self.driver.ring();
    }

    pub fn set(&self, of_failures: bool, value: u64) {
        self.values[usize::from(of_failures)].store(value, Release);
        self.driver.ring();
    }

    pub fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let failures = self.value(true);
        let has_failed = || self.value(true) != failures;
        let began = Instant::now();
        let left = || timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
        // A signal does not end it.
        while !self.driver.wait(left(), || self.value(false) >= threshold || has_failed())?
            && left() != Some(Duration::ZERO)
        {}
        Code(if has_failed() { FI_EAVAIL as _ } else { libc::ETIMEDOUT }).unless(self.value(false) >= threshold)
    }
}
