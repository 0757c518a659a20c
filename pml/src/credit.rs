//! Flow control, which bounds the payload of unexpected messages.
//!
//! When a link comes up, each end grants the other a window. An eager message spends part of it, and the receiver
//! returns that once the message has been received. A sender without credit sends only the envelope, so a channel never
//! has to stop and no legal program can deadlock. For programs that count on more buffering, see `pull`.
//!
//! At all times: window = the sender's credit + what is on its way + what the receiver holds + what it owes.

use estafet_btl::{Limits, PeerId};
use estafet_endpoint::{SendControl, Violation};
use estafet_mca::Settings;

use crate::params::{PEER_CREDIT, TOTAL_CREDIT, UNEXPECTED_LIMIT};
use crate::wire::Control;

/// What a queued message takes beside its payload, with its share of the indexes.
const OVERHEAD: usize = 160;
/// What every peer gets when the pool is dry: more than one message of ob1's longest eager size. A sender may spend
/// this much before its window has been granted, so that its first messages need no round trip.
const FLOOR: usize = 128 << 10;
/// A new peer gets at most this fraction of what is left in the pool.
const SHARES: usize = 16;
/// Credit is returned each time that this fraction of the window is owed.
const RETURNS_PER_WINDOW: isize = 4;

/// What an eager message of `len` bytes costs.
#[inline(always)]
fn cost(len: usize) -> isize {
    (len + OVERHEAD) as isize
}

/// How a send's first frame can go.
#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    Eager,
    /// It is short, and the window has not been granted yet.
    AwaitingGrant,
    /// It is short, and there is no credit.
    Starved,
    TooLong,
}

/// Both directions of one link.
#[derive(Default)]
struct Account {
    /// Shorter messages than this may bypass the requests. It is zero while any is queued, and if the link stages all.
    inject_below: u32,
    /// What we may spend. It is negative if the window turns out to be smaller than what we have spent ahead of it.
    credit: isize,
    /// The bytes still to be received before credit is returned. Pulled messages raise it, since they spend credit early.
    until_due: isize,
    /// The cost of the peer's messages that we hold.
    held: isize,
    /// The window that we have granted at first, and what has been added to it for the time being.
    window: isize,
    extension: isize,
    eager_limit: u32,
    queued_sends: u32,
    is_up: bool,
    /// Its link takes frames without staging them.
    injects: bool,
    is_granted: bool,
    has_woken_peer: bool,
}

impl Account {
    fn owed(&self) -> isize {
        self.window / RETURNS_PER_WINDOW - self.until_due
    }

    fn update_inject_limit(&mut self) {
        let may_inject = self.is_up && self.injects && self.queued_sends == 0;
        self.inject_below = if may_inject { self.eager_limit.saturating_add(1) } else { 0 };
    }
}

pub struct Credits {
    /// By peer, as far as any has been used.
    accounts: Vec<Account>,
    /// The credit not yet granted to any peer. It is negative once floors have overdrawn it.
    pool: isize,
    /// The same for extensions.
    spare: isize,
    per_peer: isize,
}

impl Credits {
    pub fn new(settings: &Settings) -> Self {
        Self {
            accounts: Vec::new(),
            pool: settings.get(&TOTAL_CREDIT) as isize,
            spare: settings.get(&UNEXPECTED_LIMIT) as isize,
            per_peer: settings.get(&PEER_CREDIT) as isize,
        }
    }

    fn account(&mut self, peer: PeerId) -> &mut Account {
        if peer.index() >= self.accounts.len() {
            // In a large job, doubling would waste megabytes.
            if peer.index() >= self.accounts.capacity() {
                self.accounts.reserve_exact((peer.index() + 1 - self.accounts.len()).max(self.accounts.len() / 8));
            }
            self.accounts.resize_with(peer.index() + 1, Account::default);
        }
        &mut self.accounts[peer.index()]
    }

    fn advance(&self) -> isize {
        self.per_peer.min(FLOOR as isize)
    }

    /// Grants a window to a peer whose link has come up.
    pub fn on_connected(&mut self, out: &mut impl SendControl, peer: PeerId, limits: Limits) {
        let window = (self.pool / SHARES as isize).max(FLOOR as isize).min(self.per_peer);
        self.pool -= window;
        let credit = self.advance();
        let account = self.account(peer);
        *account = Account {
            credit,
            until_due: window / RETURNS_PER_WINDOW,
            window,
            eager_limit: limits.eager.try_into().unwrap_or(u32::MAX),
            is_up: true,
            injects: limits.injects,
            ..*account
        };
        account.update_inject_limit();
        out.send_control(peer, Control::Credit(window as usize).encode());
    }

    /// Takes back the window of a peer that is lost, less the messages that it has left here.
    pub fn on_lost(&mut self, peer: PeerId) {
        let Some(account) = self.accounts.get_mut(peer.index()) else { return };
        self.pool += (account.window - account.held).max(0);
        self.spare += account.extension;
        *account = Account { held: account.held, ..Account::default() };
    }

    /// Stops all sending.
    pub fn close(&mut self) {
        self.accounts.clear();
    }

    pub fn holds_nothing(&self) -> bool {
        self.accounts.iter().all(|account| account.held == 0)
    }

    /// Spends the credit for a message of `len` bytes, if it may bypass the requests and `send` succeeds.
    #[inline(always)]
    pub fn inject(&mut self, peer: PeerId, len: usize, send: impl FnOnce() -> bool) -> bool {
        let Some(account) = self.accounts.get_mut(peer.index()) else { return false };
        let is_sent = len < account.inject_below as usize && cost(len) <= account.credit && send();
        if is_sent {
            account.credit -= cost(len);
        }
        is_sent
    }

    /// How a message of `len` bytes can go, or `None` if the link is not up.
    #[inline]
    pub fn admit(&self, peer: PeerId, len: usize) -> Option<Admission> {
        let account = self.accounts.get(peer.index()).filter(|account| account.is_up)?;
        Some(if len > account.eager_limit as usize {
            Admission::TooLong
        } else if cost(len) <= account.credit {
            Admission::Eager
        } else if account.is_granted {
            Admission::Starved
        } else {
            Admission::AwaitingGrant
        })
    }

    #[inline]
    pub fn spend(&mut self, peer: PeerId, len: usize) {
        self.accounts[peer.index()].credit -= cost(len);
    }

    /// Whether a send to `peer` is queued, which no later one may overtake.
    #[inline]
    pub fn has_queued_sends(&self, peer: PeerId) -> bool {
        self.accounts.get(peer.index()).is_some_and(|account| account.queued_sends > 0)
    }

    /// Counts a send into the queue, or out of it.
    pub fn count_queued_sends(&mut self, peer: PeerId, change: i32) {
        let account = self.account(peer);
        account.queued_sends = account.queued_sends.saturating_add_signed(change);
        account.update_inject_limit();
    }

    /// Returns true once for each peer.
    pub fn should_wake_for_grant(&mut self, peer: PeerId) -> bool {
        !std::mem::replace(&mut self.account(peer).has_woken_peer, true)
    }

    /// Takes in a `CREDIT`. The first is the window.
    pub fn on_credit(&mut self, peer: PeerId, bytes: usize) -> Result<(), Violation> {
        let advance = self.advance();
        let account = self.account(peer);
        let advance = if std::mem::replace(&mut account.is_granted, true) { 0 } else { advance };
        account.credit = (account.credit - advance).checked_add_unsigned(bytes).ok_or("more credit than there is")?;
        Ok(())
    }

    /// Accounts for an eager message that we must hold.
    #[inline(always)]
    pub fn hold(&mut self, peer: PeerId, len: usize) -> Result<(), Violation> {
        let account = &mut self.accounts[peer.index()];
        let held = account.held + cost(len);
        if held > account.window && held > account.window + account.extension + FLOOR as isize - account.owed().min(0) {
            return Err("more than its credit allows");
        }
        account.held = held;
        Ok(())
    }

    /// Accounts for a message that we are about to pull, if the window has room. The peer pays out of what we will owe it.
    pub fn reserve(&mut self, peer: PeerId, len: usize) -> bool {
        let account = self.account(peer);
        let has_room = account.held + cost(len) <= account.window + account.extension;
        if has_room {
            account.held += cost(len);
            account.until_due += cost(len);
        }
        has_room
    }

    /// Adds to the window of `peer`, by enough for a message of `len` bytes, unless the limit has been reached.
    pub fn extend(&mut self, peer: PeerId, len: usize) -> bool {
        let account = &mut self.accounts[peer.index()];
        let step = account.window.max(FLOOR as isize).max(cost(len)).min(self.spare);
        self.spare -= step;
        account.extension += step;
        account.until_due -= step;
        step > 0
    }

    /// A message of `len` bytes that we held has been received, or dropped.
    #[inline(always)]
    pub fn release(&mut self, out: &mut impl SendControl, peer: PeerId, len: usize) {
        self.accounts[peer.index()].held -= cost(len);
        self.consume(out, peer, len);
    }

    /// An eager message of `len` bytes takes no room here, or no longer.
    #[inline(always)]
    pub fn consume(&mut self, out: &mut impl SendControl, peer: PeerId, len: usize) {
        let account = &mut self.accounts[peer.index()];
        account.until_due -= cost(len);
        if account.until_due < 0 {
            self.repay_instalment(out, peer);
        }
    }

    /// An extension goes back first, so that a receiver which is merely slow holds no more than the window again.
    #[cold]
    fn repay_instalment(&mut self, out: &mut impl SendControl, peer: PeerId) {
        let account = &mut self.accounts[peer.index()];
        let returned = account.extension.min(account.owed());
        account.extension -= returned;
        account.until_due += returned;
        self.spare += returned;
        self.repay(out, peer);
    }

    /// Sends `peer` all that we owe it.
    pub fn repay(&mut self, out: &mut impl SendControl, peer: PeerId) {
        let account = self.account(peer);
        let owed = account.owed();
        if owed > 0 {
            account.until_due += owed;
            out.send_control(peer, Control::Credit(owed as usize).encode());
        }
    }
}
