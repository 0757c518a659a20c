//! The post between a transport and its duty on the service thread: orders one way, events the other.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, mpsc};

use estafet_progress::Waker;

struct Shared {
    has_events: AtomicBool,
    bell: Waker,
}

/// The transport's end.
pub struct Front<O, E> {
    orders: mpsc::Sender<O>,
    events: mpsc::Receiver<E>,
    shared: Arc<Shared>,
}

/// The duty's end. The visit that follows its news wakes a poller that sleeps.
pub struct Back<O, E> {
    orders: mpsc::Receiver<O>,
    events: mpsc::Sender<E>,
    shared: Arc<Shared>,
    has_told: bool,
}

/// Makes both ends.
pub fn open<O, E>() -> io::Result<(Front<O, E>, Back<O, E>)> {
    let shared = Arc::new(Shared { has_events: AtomicBool::new(false), bell: Waker::new()? });
    let ((order, ordered), (tell, told)) = (mpsc::channel(), mpsc::channel());
    let front = Front { orders: order, events: told, shared: Arc::clone(&shared) };
    Ok((front, Back { orders: ordered, events: tell, shared, has_told: false }))
}

impl<O, E> Front<O, E> {
    /// Has the duty do something.
    pub fn order(&self, order: O) {
        if self.orders.send(order).is_ok() {
            self.shared.bell.wake();
        }
    }

    /// Whether there may be events, for the price of a load.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        // Relaxed: `events` follows.
        self.shared.has_events.load(Relaxed)
    }

    /// Takes all events.
    pub fn events(&self) -> Vec<E> {
        // Acquire, with the Release in `tell`.
        self.shared.has_events.swap(false, Acquire);
        self.events.try_iter().collect()
    }

    /// Drops the events that have come, and those that will.
    pub fn close(&mut self) {
        self.events = mpsc::channel().1;
    }
}

impl<O, E> Back<O, E> {
    /// Fires after an order. Watch it edge-triggered.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.shared.bell.as_fd()
    }

    /// The oldest order.
    pub fn next_order(&self) -> Option<O> {
        self.orders.try_recv().ok()
    }

    /// Tells the transport, if it is still there.
    pub fn tell(&mut self, event: E) {
        self.has_told |= self.events.send(event).is_ok();
        // Release, with the Acquire in `events`.
        self.shared.has_events.store(true, Release);
    }

    /// Whether there has been an event since this was last asked.
    pub fn has_told(&mut self) -> bool {
        std::mem::take(&mut self.has_told)
    }
}
