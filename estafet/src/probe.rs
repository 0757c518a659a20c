//! Looking at a message before receiving it.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::Pod;
use estafet_engine::api::{Result, Status};
use estafet_engine::{Claim, NoHost, Probe, ReceiveBuffer, Unpack};

use crate::blocking::Target;
use crate::communicator::Communicator;
use crate::dropped::Callback;
use crate::endpoint::Endpoint;

/// A message that a matched probe has set aside: no other receive can match it. Dropping it discards it.
pub struct Message {
    endpoint: Arc<Endpoint>,
    status: Status,
    claim: Option<Claim>,
}

impl Communicator {
    /// Waits for a message that [`recv`](Self::recv) would match, and leaves it there.
    pub fn probe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Status> {
        Ok(self.wait_for_message(self.probe_for(from.into(), tag.into(), false)?, None)?.status)
    }

    /// Like [`probe`](Self::probe), without waiting.
    pub fn iprobe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Option<Status>> {
        Ok(self.look_for_message(self.probe_for(from.into(), tag.into(), false)?)?.map(|message| message.status))
    }

    /// Waits for a message and sets it aside, so that no other thread can take it.
    ///
    /// ```
    /// let world = estafet::init().unwrap();
    /// world.send(0, 3, &[1.5f32, 2.5]).unwrap();
    /// let message = world.mprobe(estafet::ANY_SOURCE, estafet::ANY_TAG).unwrap();
    /// let mut values = vec![0f32; message.status().len / size_of::<f32>()];
    /// message.recv(&mut values).unwrap();
    /// assert_eq!(values, [1.5, 2.5]);
    /// ```
    pub fn mprobe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Message> {
        self.mprobe_until(from.into(), tag.into(), None)
    }

    pub(crate) fn mprobe_until(
        &self,
        from: Option<usize>,
        tag: Option<u32>,
        deadline: Option<Instant>,
    ) -> Result<Message> {
        self.wait_for_message(self.probe_for(from, tag, true)?, deadline)
    }

    /// Like [`mprobe`](Self::mprobe), without waiting.
    pub fn improbe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Option<Message>> {
        self.look_for_message(self.probe_for(from.into(), tag.into(), true)?)
    }

    fn probe_for(&self, from: Option<usize>, tag: Option<u32>, claims: bool) -> Result<Probe> {
        self.pattern(from, tag).map(|(from, pattern)| Probe { from, pattern, claims })
    }

    fn wait_for_message(&self, probe: Probe, deadline: Option<Instant>) -> Result<Message> {
        self.message(self.endpoint.engine.probe(&NoHost, probe, deadline)?)
    }

    fn look_for_message(&self, probe: Probe) -> Result<Option<Message>> {
        self.endpoint.engine.try_probe(&NoHost, probe).map(|found| self.message(found)).transpose()
    }

    fn message(&self, (status, claim): (estafet_engine::Status, Option<Claim>)) -> Result<Message> {
        Ok(Message { status: self.endpoint.check(status, 0)?, endpoint: Arc::clone(&self.endpoint), claim })
    }
}

impl Message {
    /// Its envelope and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it into the start of `into`.
    pub fn recv<T: Pod>(mut self, into: &mut [T]) -> Result<Status> {
        self.endpoint.receive_claimed(&mut self.claim, Target::Bytes(bytemuck::cast_slice_mut(into)))
    }
}

struct Discard;

impl Unpack for Discard {
    fn unpack(&mut self, _: &[u8]) {}
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(claim) = self.claim.take().filter(|_| !self.endpoint.engine.is_forked()) {
            let buffer = ReceiveBuffer::Packed(0, Box::new(Discard));
            self.endpoint.engine.start_claimed(claim, buffer, Callback(Box::new(drop)), drop);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.status).finish()
    }
}
