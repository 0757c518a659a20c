//! Operations that have ended when they return.

use std::time::Instant;

use estafet_btl::{PeerId, RegionMut};
use estafet_pml::{Claim, Envelope, Label, Mode, Outcome, Pattern, Pml, ReceiveBuffer, RequestId, SendBuffer, Status};
use estafet_progress::{Host, WaitError};

use super::{Engine, Runnable, Transports};

impl<C: Runnable> Engine<C> {
    /// Completes a standard send here and now, or does nothing and returns false.
    #[inline(always)]
    pub fn inject(&self, to: PeerId, envelope: Envelope, bytes: &[u8]) -> bool {
        let injected = self.try_with(
            #[inline(always)]
            |pml| {
                (to != Transports::SELF).then(
                    #[inline(always)]
                    || pml.inject(to, envelope.into(), bytes),
                )
            },
        );
        injected.unwrap_or_else(|| self.inject_slowly(to, envelope, bytes))
    }

    #[cold]
    #[inline(never)]
    fn inject_slowly(&self, to: PeerId, envelope: Envelope, bytes: &[u8]) -> bool {
        self.with(|pml| pml.inject(to, envelope.into(), bytes))
    }

    /// Sends, and returns when the request has ended. With an error, it never began.
    #[inline(never)]
    pub fn send(
        &self,
        host: &impl Host,
        to: PeerId,
        label: Label,
        buffer: SendBuffer,
        mode: Mode,
    ) -> Result<Status, WaitError> {
        self.start_and_finish(host, |pml| pml.send(to, label, buffer, mode, None))
    }

    /// Receives, and returns when the request has ended. With an error, it never began.
    #[inline(never)]
    pub fn receive(
        &self,
        host: &impl Host,
        from: Option<PeerId>,
        pattern: Pattern,
        buffer: ReceiveBuffer,
    ) -> Result<Status, WaitError> {
        self.start_and_finish(host, |pml| pml.receive(from, pattern, buffer, None))
    }

    /// Receives a short message that is here, or about to be, without a request. With `None`, use
    /// [`receive`](Self::receive).
    #[inline(always)]
    pub fn receive_now(&self, from: PeerId, pattern: Pattern, into: RegionMut) -> Option<Status> {
        self.flush();
        self.progress.try_alone(
            #[inline(always)]
            |state, spin| state.0.receive_now(from, pattern, into, spin),
        )
    }

    /// Starts a request without a completion, and returns when it has ended. With an error, it never began.
    #[inline(always)]
    pub fn start_and_finish(
        &self,
        host: &impl Host,
        start: impl FnOnce(&mut Pml<Transports, C>) -> RequestId,
    ) -> Result<Status, WaitError> {
        // Before the peer can hear of the request.
        self.set_waiting(true);
        let request =
            self.progress.before_wait(|state| start(&mut state.0)).inspect_err(|_| self.set_waiting(false))?;
        Ok(self.wait(host, None, |pml| pml.take(request)).expect("the wait was allowed, and has no deadline"))
    }

    /// Looks for a message, or with `wait` waits for one until `deadline`. With `claim`, it is set aside.
    pub fn probe(
        &self,
        host: &impl Host,
        from: Option<PeerId>,
        pattern: Pattern,
        wait: bool,
        deadline: Option<Instant>,
        claim: bool,
    ) -> Result<Option<(Status, Option<Claim>)>, WaitError> {
        let look = |pml: &mut Pml<Transports, C>| {
            let status = pml.probe(from, pattern, wait)?;
            Some((status, claim.then(|| pml.claim(pattern)).flatten()))
        };
        if wait {
            let mut at_first = None;
            let look_or_mourn = |pml: &mut Pml<Transports, C>| {
                let known = *at_first.get_or_insert(pml.last_death());
                let news = pml.last_death().filter(|&death| from.is_none() && Some(death) != known);
                look(pml).or(news.map(|peer| (Status::empty(Outcome::Failed(peer)), None)))
            };
            let found = self.wait(host, deadline, look_or_mourn);
            self.with(Pml::stop_probing);
            return found.map(Some);
        }
        self.flush();
        Ok(self.with(look).or_else(|| {
            // The host polls us in its turn.
            let _ = if host.is_present() { host.progress() } else { self.poll() };
            self.with(look)
        }))
    }
}
