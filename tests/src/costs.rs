//! Counting allocations, and forbidding system calls.
#![expect(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::BTreeMap;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};

thread_local! {
    /// How often this thread has allocated.
    pub static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    /// The bytes that it has allocated, less those that it has freed.
    pub static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// The allocator that keeps those counts.
pub struct Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller meets `GlobalAlloc::alloc`'s requirements.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: `System` allocated the block, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// From now on, any system call of this thread but these and [`leave`] kills the process.
pub fn allow_only(calls: &[libc::c_long]) {
    let rules = calls.iter().chain(&[libc::SYS_exit_group]).map(|&call| (call, Vec::new())).collect();
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::KillProcess, SeccompAction::Allow, arch).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

/// From now on, the system calls of any thread that meet one of `rules` fail with `errno`.
pub fn refuse(rules: BTreeMap<libc::c_long, Vec<SeccompRule>>, errno: i32) {
    let refusal = SeccompAction::Errno(errno as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into().unwrap());
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

/// Ends the process with nothing else done.
pub fn leave(status: usize) -> ! {
    // SAFETY: nothing runs after it.
    unsafe { libc::_exit(status.min(100) as i32) }
}
