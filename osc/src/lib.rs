//! One-sided operations: windows, their epochs and their locks.
//!
//! An allocated window on the same host is reached by loads and stores. Every other access is a request to the target,
//! which serves each origin's in order, from its polls or its service thread's. Requests and data travel as messages of
//! the PML, so long ones go by CMA or RDMA within the pinning limit, and credit bounds what a target holds.
//!
//! This crate reads no clock and never waits by itself.
//!
//! | Module | Its job |
//! |---|---|
//! | `operation` | What an origin asks for, and doing that to memory |
//! | `origin`, `target` | The two ends of a request |
//! | `window`, `lock_queue` | What a target exposes, and its lock |
//! | `shared` | A window in shared memory, and its lock |
//! | `epochs` | What an origin may access now |
//! | `wire` | The requests, and the tags of all messages |

mod epochs;
mod lock_queue;
mod operation;
mod origin;
mod shared;
mod target;
mod window;
mod wire;

use std::sync::Arc;

pub use epochs::{Access, Epoch, Epochs, LockKind};
use estafet_btl::{PeerId, Transport};
use estafet_pml::{Completion, Pml};
pub use operation::{CustomUpdate, Fault, Operation, Place, Shape, Update};
pub use origin::{Origin, Remote};
pub use shared::{SharedWindow, TicketWait};
pub use window::{Memory, Window};
pub use wire::{Messages, Signal, purpose_of};

/// One rank's windows.
#[derive(Default)]
pub struct Osc {
    windows: slab::Slab<Window>,
    server: target::Server,
    /// The windows that are the targets of requests.
    served: usize,
}

impl Osc {
    /// Returns the number by which origins name it.
    pub fn add(&mut self, window: Window) -> u32 {
        self.served += usize::from(window.is_served);
        self.windows.insert(window) as u32
    }

    /// Says that every origin reaches that window through shared memory.
    pub fn stop_serving(&mut self, number: u32) {
        self.served -= usize::from(std::mem::take(&mut self.window(number).is_served));
    }

    /// No origin has an operation on it pending.
    pub fn remove(&mut self, number: u32) {
        self.stop_serving(number);
        self.windows.remove(number as usize);
    }

    /// One that has been added.
    pub fn window(&mut self, number: u32) -> &mut Window {
        &mut self.windows[number as usize]
    }

    /// All of them.
    pub fn windows(&self) -> impl Iterator<Item = &Window> {
        self.windows.iter().map(|(_, window)| window)
    }

    /// Whether requests may come, so that [`serve`](Self::serve) must follow each poll.
    #[inline(always)]
    pub fn is_serving(&self) -> bool {
        self.served > 0
    }

    /// Whether [`serve`](Self::serve) may have something to do. Requests wait among the unexpected messages of `pml`.
    #[inline(always)]
    pub fn has_work(&self, pml: &Pml<impl Completion>) -> bool {
        self.is_serving() && (pml.has_unexpected() || !self.server.is_idle())
    }

    /// Serves the requests that have come, and says whether anything has happened.
    pub fn serve(&mut self, messages: &mut Messages<'_, impl Transport, impl Completion>) -> bool {
        self.server.serve(&mut self.windows, messages)
    }

    /// Whether the operations of window `number` on `rank`, or on all, have ended up to the one numbered `last`.
    pub fn has_completed(
        &mut self,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
        number: u32,
        rank: Option<u32>,
        last: u64,
    ) -> bool {
        let window = self.windows.get_mut(number as usize);
        window.is_none_or(|window| window.origin.has_completed(messages, rank, last))
    }

    /// See [`Origin::take_fault`]. There is none once the window that has those `epochs` has been removed.
    pub fn take_fault(&mut self, number: u32, epochs: &Arc<Epochs>, rank: u32) -> Option<Fault> {
        let window = self.windows.get_mut(number as usize).filter(|window| Arc::ptr_eq(&window.epochs, epochs))?;
        window.origin.take_fault(Some(rank))
    }

    /// The peers whose answers window `number` waits for.
    pub fn awaited_peers(&mut self, number: u32) -> Vec<PeerId> {
        self.window(number).origin.awaited_peers().collect()
    }
}
