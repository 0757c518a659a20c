//! Telling a host that is gone from a rank that is slow.
//!
//! Only the other kernel is judged. It answers keepalives, retransmissions and probes of a shut
//! window, whatever its rank does. `TCP_USER_TIMEOUT` would not do: it also ends a link whose
//! window stays shut, as that of a rank in a debugger does.

use std::fmt::Display;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use estafet_btl::Failure;

use crate::socket::Socket;

/// A silence is noticed within one round of its start, and judged within one of its limit.
const ROUNDS_PER_TIMEOUT: u32 = 8;

struct Watched {
    socket: Weak<Socket>,
    count: u64,
    /// For how many rounds nothing has come.
    silent: u32,
    /// A question was unanswered in the last round, so it is not merely on its way.
    suspect: bool,
}

/// Ends the sockets whose other end has been silent for too long.
pub struct Keepalive {
    watched: Vec<Watched>,
    timeout: Duration,
    next_round: Instant,
}

pub fn cut_off(socket: &Socket, why: impl Display) -> Failure {
    let remedy = "check that host and the network between (cables, filters, MTU), or raise btl_tcp_timeout";
    Failure::cut_off(format_args!("TCP to {}: {why}", socket.peer), remedy)
}

impl Keepalive {
    pub fn new(timeout: Duration) -> Self {
        Self { watched: Vec::new(), timeout, next_round: Instant::now() }
    }

    pub fn add(&mut self, socket: &Arc<Socket>) {
        self.watched.push(Watched { socket: Arc::downgrade(socket), count: 0, silent: 0, suspect: false });
    }

    /// How many of its sockets are open.
    pub fn count(&self) -> usize {
        self.watched.iter().filter(|watched| watched.socket.strong_count() > 0).count()
    }

    /// Makes a round if one is due, and returns when the next is.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        if now >= self.next_round {
            self.next_round = now + self.timeout / ROUNDS_PER_TIMEOUT;
            self.watched.retain_mut(|watched| watched.is_alive(self.timeout));
        }
        (!self.watched.is_empty()).then_some(self.next_round)
    }
}

impl Watched {
    fn is_alive(&mut self, timeout: Duration) -> bool {
        let Some(socket) = self.socket.upgrade() else { return false };
        let info = socket.info();
        self.silent = if std::mem::replace(&mut self.count, info.count) == info.count { self.silent + 1 } else { 0 };
        let unanswered = std::mem::replace(&mut self.suspect, info.unanswered) && info.unanswered;
        let gone = unanswered && self.silent >= ROUNDS_PER_TIMEOUT - 1;
        if gone {
            socket.failure.get_or_init(|| cut_off(&socket, format_args!("no answer for {timeout:?}")));
            socket.end();
        }
        !gone
    }
}
