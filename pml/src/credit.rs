//! Flow control, which bounds the payload of unexpected messages.
//!
//! When a link comes up, each end grants the other a window. An eager message spends part of it,
//! and the receiver returns that once the message has left its hands. A sender without credit
//! sends only the envelope, so a channel never has to stop and no legal program can deadlock.

use estafet_btl::PeerId;
use estafet_mca::Settings;

use crate::params::{PEER_CREDIT, TOTAL_CREDIT};
use crate::wire::Header;
use crate::{Completion, Core};

/// What a queued message takes beside its payload, with its share of the indexes.
const OVERHEAD: usize = 160;
/// What every peer gets when the pool is dry: more than one message of ob1's longest eager size.
const FLOOR: usize = 128 << 10;
/// A new peer gets at most this fraction of what is left in the pool.
const SHARES: usize = 16;
/// Credit goes back in this many instalments per window.
const INSTALMENTS: usize = 4;

/// What an eager message of `len` bytes costs.
#[inline(always)]
pub fn cost(len: usize) -> usize {
    len + OVERHEAD
}

/// The credit not yet granted to any peer.
pub struct Pool {
    /// Negative once floors have overdrawn it.
    left: isize,
    per_peer: usize,
}

impl Pool {
    pub fn new(settings: &Settings) -> Self {
        Self { left: settings.get(&TOTAL_CREDIT) as isize, per_peer: settings.get(&PEER_CREDIT) }
    }

    fn draw(&mut self) -> usize {
        let window = (self.left.max(0) as usize / SHARES).max(FLOOR).min(self.per_peer);
        self.left -= window as isize;
        window
    }

    /// Takes back the window of a peer that is lost, less the messages that it has left here.
    pub fn take_back(&mut self, account: &Account) {
        self.left += (account.window - account.held) as isize;
    }
}

/// The receiver's books for one peer.
#[derive(Default)]
pub struct Account {
    window: usize,
    /// The cost of its messages that we hold.
    held: usize,
    /// An instalment, less the cost of those that we have let go and not yet returned.
    until_due: isize,
}

impl Account {
    /// Books a message that we must hold. `None` if the peer cannot have had credit for it.
    #[inline(always)]
    pub fn hold(&mut self, len: usize) -> Option<()> {
        self.held = Some(self.held + cost(len)).filter(|&held| held <= self.window)?;
        Some(())
    }

    fn instalment(&self) -> isize {
        (self.window / INSTALMENTS) as isize
    }

    pub fn holds_nothing(&self) -> bool {
        self.held == 0
    }
}

impl<C: Completion> Core<C> {
    pub(crate) fn grant(&mut self, peer: PeerId) {
        let (window, account) = (self.pool.draw(), &mut self.peers[peer.index()].account);
        account.window = window;
        account.until_due = account.instalment();
        self.defer(peer, Header::Credit(window));
    }

    /// Takes in a `Credit` header.
    pub(crate) fn credited(&mut self, peer: PeerId, bytes: usize) -> Option<()> {
        let peer = &mut self.peers[peer.index()];
        peer.credit = peer.credit.checked_add(bytes)?;
        peer.detail().granted = true;
        Some(())
    }

    /// A held message of `len` bytes has left our hands. Says whether credit is now to be sent.
    #[inline(always)]
    pub(crate) fn release(&mut self, peer: PeerId, len: usize) -> bool {
        self.peers[peer.index()].account.held -= cost(len);
        self.owe(peer, len)
    }

    /// An eager message of `len` bytes takes no room here, or no longer. Says whether credit is now to be sent.
    #[inline(always)]
    pub(crate) fn owe(&mut self, peer: PeerId, len: usize) -> bool {
        let account = &mut self.peers[peer.index()].account;
        account.until_due -= cost(len) as isize;
        let due = account.until_due < 0;
        if due {
            self.repay(peer);
        }
        due
    }

    #[cold]
    fn repay(&mut self, peer: PeerId) {
        let account = &mut self.peers[peer.index()].account;
        let owed = account.instalment() - account.until_due;
        account.until_due = account.instalment();
        self.defer(peer, Header::Credit(owed as usize));
    }
}
