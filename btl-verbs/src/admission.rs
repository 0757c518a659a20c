//! Who gets the next queue pair, under the limit on their number.
//!
//! A connection holds one *permit* from before its queue pair is made until that is destroyed. Dials and accepts wait
//! for permits in one queue. Dials may hold only half of them: a dial ends when its peer accepts, so ranks whose
//! permits were all in dials would wait for each other for ever.

use std::collections::{HashMap, VecDeque};

use estafet_btl::connection::Call;
use estafet_btl::{Address, Identity};

/// A caller that has proved itself, and our answer to it.
pub struct Caller {
    pub call: Call,
    pub peer: Identity,
    pub acceptance: Vec<u8>,
}

/// What has got a permit.
pub enum Admitted {
    Dial(Address),
    Accept(Caller),
}

enum Waiting {
    Dial(Identity),
    Accept(Caller),
}

pub struct Admission {
    free: usize,
    /// How many more dials may be queued or under way.
    dials_left: usize,
    /// The peers to dial. One that connects to us meanwhile is removed here, and skipped in the queues.
    wanted: HashMap<Identity, Address>,
    /// The dials that are not in `queue` yet.
    held: VecDeque<Identity>,
    queue: VecDeque<Waiting>,
    /// For so many of `queue`, the transport has been asked to close a link.
    asked: usize,
}

impl Admission {
    /// `limit` is at least 2.
    pub fn new(limit: usize) -> Self {
        let (wanted, held, queue, asked) = Default::default();
        Self { free: limit, dials_left: limit / 2, wanted, held, queue, asked }
    }

    pub fn add_dial(&mut self, peer: Address) {
        let identity = peer.token.identity();
        if self.wanted.insert(identity, peer).is_none() {
            self.held.push_back(identity);
        }
    }

    /// Drops the dial to `peer`, if it is still waiting.
    pub fn cancel_dial(&mut self, peer: Identity) {
        self.wanted.remove(&peer);
    }

    pub fn add_caller(&mut self, caller: Caller) {
        self.queue.push_back(Waiting::Accept(caller));
    }

    /// Hands out the next permit.
    pub fn admit(&mut self) -> Option<Admitted> {
        loop {
            while self.dials_left > 0
                && let Some(peer) = self.held.pop_front()
            {
                if self.wanted.contains_key(&peer) {
                    self.dials_left -= 1;
                    self.queue.push_back(Waiting::Dial(peer));
                }
            }
            let waiting = self.queue.pop_front_if(|_| self.free > 0)?;
            self.asked = self.asked.saturating_sub(1);
            let admitted = match waiting {
                Waiting::Accept(caller) => Some(Admitted::Accept(caller)),
                Waiting::Dial(peer) => self.wanted.remove(&peer).map(Admitted::Dial),
            };
            if admitted.is_some() {
                self.free -= 1;
                return admitted;
            }
            self.end_dial();
        }
    }

    /// A permit that nothing is waiting for, if there is one.
    pub fn take_spare(&mut self) -> bool {
        let has_spare = self.free > self.queue.len() + self.wanted.len();
        self.free -= usize::from(has_spare);
        has_spare
    }

    /// A dial that was admitted has succeeded or failed. Its permit stays taken.
    pub fn end_dial(&mut self) {
        self.dials_left += 1;
    }

    pub fn release(&mut self) {
        self.free += 1;
    }

    /// How many more links the transport must close for all in the queue to be admitted.
    pub fn take_shortfall(&mut self) -> usize {
        self.queue.len() - std::mem::replace(&mut self.asked, self.queue.len())
    }
}

#[cfg(test)]
mod tests {
    use estafet_btl::Token;

    use super::*;

    fn peer(number: u8) -> Address {
        Address::new(Token([number; 16]), number.to_string())
    }

    fn admit_all(admission: &mut Admission) -> Vec<String> {
        let name = |admitted| match admitted {
            Admitted::Dial(address) => address.name,
            Admitted::Accept(caller) => format!("call {}", caller.call.0),
        };
        std::iter::from_fn(|| admission.admit()).map(name).collect()
    }

    #[test]
    fn dials_leave_half_of_the_permits_to_callers_and_a_shortfall_is_asked_for_once() {
        let mut admission = Admission::new(4);
        (1..=4).for_each(|number| admission.add_dial(peer(number)));
        assert_eq!(admit_all(&mut admission), ["1", "2"]);
        assert!(admission.take_shortfall() == 0 && !admission.take_spare());
        for call in 1..=3 {
            admission.add_caller(Caller { call: Call(call), peer: peer(9).token.identity(), acceptance: Vec::new() });
        }
        assert_eq!(admit_all(&mut admission), ["call 1", "call 2"]);
        admission.cancel_dial(peer(3).token.identity());
        admission.end_dial();
        assert!(admit_all(&mut admission).is_empty());
        assert_eq!([admission.take_shortfall(), admission.take_shortfall()], [2, 0]);
        (0..3).for_each(|_| admission.release());
        assert_eq!(admit_all(&mut admission), ["call 3", "4"]);
        assert!(admission.take_spare() && !admission.take_spare());
    }
}
