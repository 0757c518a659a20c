//! Receives of short messages that need no request, and no poll of other peers.

use estafet_btl::{PeerId, RegionMut, Transport};
use estafet_endpoint::Endpoint;

use crate::buffer::ReceiveBuffer;
use crate::completions::Completion;
use crate::eager::Eager;
use crate::envelope::Pattern;
use crate::pml::Pml;
use crate::status::{RequestId, Status};

/// After this many receives by the fast path, one takes the long way, which polls everything.
const FAST_RECEIVES_PER_POLL: u32 = 64;
/// How often a receive looks at its one peer before it takes the long way: a few microseconds.
const FAST_RECEIVE_SPINS: u32 = 256;
/// More receives than this are cheaper to end by polls, which take their messages in batches and as they come.
const FEW_RECEIVES: usize = 4;
/// A look for a message that is not there is a cache miss, and holds up the send that follows in an exchange. So after
/// one, this many receives are posted without a look.
const POSTS_PER_VAIN_LOOK: u32 = 32;

/// What came of [`Pml::receive_or_post`].
pub enum Posting {
    /// It has ended already.
    Complete(Status),
    /// Its completion will tell.
    Pending(RequestId),
}

impl<C: Completion> Pml<C> {
    /// Completes a receive straight from the transport, or does nothing and returns `None`. With `spin`, it gives the
    /// message a moment to arrive. `from` may be any number.
    #[inline(always)]
    pub fn receive_now(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        from: PeerId,
        pattern: Pattern,
        into: RegionMut,
        spin: bool,
    ) -> Option<Status> {
        self.fast_receives = self.fast_receives.wrapping_add(1);
        let matching = &mut self.state.matching;
        // An older receive or an older message would have to go first.
        let is_first = matching.posted().is_empty() && matching.find_message(&pattern).is_none();
        let may_skip_poll =
            !endpoint.peers().has_backlog() && !self.fast_receives.is_multiple_of(FAST_RECEIVES_PER_POLL);
        if !(is_first && may_skip_poll && endpoint.peers().get(from)?.is_up()) {
            return None;
        }
        Eager::take_next(&mut self.state, endpoint, from, pattern, into, if spin { FAST_RECEIVE_SPINS } else { 0 })
    }

    /// Like [`receive`](Self::receive), for a contiguous buffer. If a short message is here for it, it ends at once and
    /// needs no completion. With `None`, it has done nothing: use `receive`. `from` may be any number.
    #[inline(always)]
    pub fn receive_or_post(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        from: PeerId,
        pattern: Pattern,
        into: RegionMut,
        completion: impl FnOnce() -> C,
    ) -> Option<Posting> {
        let state = &mut self.state;
        endpoint.peers().get(from).filter(|peer| peer.is_up() && !state.matching.is_closing)?;
        if let Some(slot) = state.matching.find_message(&pattern) {
            return Eager::take_unexpected(state, endpoint, slot, &mut ReceiveBuffer::Contiguous(into))
                .map(Posting::Complete);
        }
        if self.posts_until_look > 0 {
            self.posts_until_look -= 1;
        } else if state.matching.posted().is_empty() {
            if let Some(status) = Eager::take_next(state, endpoint, from, pattern, into, 0) {
                return Some(Posting::Complete(status));
            }
            self.posts_until_look = POSTS_PER_VAIN_LOOK;
        }
        Some(Posting::Pending(state.matching.post_inline(Some(from), pattern, into, completion())))
    }

    /// Whether a message that has been taken in matches `pattern`.
    pub fn has_message(&mut self, pattern: &Pattern) -> bool {
        self.state.matching.find_message(pattern).is_some()
    }

    /// Whether any message waits for a receive.
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        self.state.matching.message_counts().0 > 0
    }

    /// The peer of `request`, if [`finish_now`](Self::finish_now) might complete it.
    pub fn source_of_oldest(&mut self, request: RequestId) -> Option<PeerId> {
        self.state.matching.oldest_inline(request).map(|(from, ..)| from)
    }

    /// If `request` is the oldest of a few posted receives, completes it as [`receive_now`](Self::receive_now) would.
    /// With false it has done nothing.
    #[inline(always)]
    pub fn finish_now(&mut self, endpoint: &mut Endpoint<impl Transport>, request: RequestId, spin: bool) -> bool {
        let state = &mut self.state;
        let Some((from, pattern, into)) = state.matching.oldest_inline(request) else { return false };
        self.fast_receives = self.fast_receives.wrapping_add(1);
        // Spinning on one peer would hold up a transfer.
        let may_skip_poll = !state.requests.any_active()
            && !endpoint.peers().has_work()
            && !self.fast_receives.is_multiple_of(FAST_RECEIVES_PER_POLL);
        if !(may_skip_poll && state.matching.posted().len() <= FEW_RECEIVES && endpoint.peers()[from].is_up()) {
            return false;
        }
        let spins = if spin { FAST_RECEIVE_SPINS } else { 0 };
        let Some(status) = Eager::take_next(state, endpoint, from, pattern, into, spins) else { return false };
        state.requests.record(state.matching.remove_inline(request), status);
        true
    }
}
