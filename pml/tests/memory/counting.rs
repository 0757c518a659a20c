//! Counting the heap, and lending buffers.
#![expect(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use estafet_btl::{Region, RegionMut};
use estafet_pml::{ReceiveBuffer, SendBuffer};

thread_local! {
    /// The bytes that this thread has allocated, less those that it has freed.
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// The allocator that keeps that count.
pub struct Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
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

/// By how many bytes `call` shrinks the heap.
pub fn freed_by(call: impl FnOnce()) -> usize {
    let before = LIVE_BYTES.get();
    call();
    (before - LIVE_BYTES.get()).try_into().unwrap()
}

/// Lends `transfer` two buffers of `len` bytes. It must copy the first to the second, and end both requests.
pub fn lend(len: usize, transfer: impl FnOnce(SendBuffer, ReceiveBuffer)) {
    let source = vec![7; len];
    let mut target = vec![0; len];
    // SAFETY: both vectors outlive the requests, and are left alone until those have ended.
    let (from, into) = unsafe { (Region::new(source.as_ptr(), len), RegionMut::new(target.as_mut_ptr(), len)) };
    transfer(SendBuffer::Contiguous(from), ReceiveBuffer::Contiguous(into));
    assert_eq!(source, target);
}
