//! Looking at a message before receiving it.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use crate::engine::{Claim, NoHost, ReceiveBuffer, Unpack};
use crate::lending::Target;
use crate::request::Callback;
use crate::world::Endpoint;
use crate::{Communicator, Pod, Result, Status};

/// A message that a matched probe has set aside: no other receive can match it. Dropping it discards it.
pub struct Message {
    endpoint: Arc<Endpoint>,
    status: Status,
    claim: Option<Claim>,
}

impl Communicator {
    /// Waits for a message that [`recv`](Self::recv) would match, and leaves it there.
    pub fn probe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Status> {
        Ok(self.look(from.into(), tag.into(), true, None, false)?.expect("it has waited").status)
    }

    /// Like [`probe`](Self::probe), without waiting.
    pub fn iprobe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Option<Status>> {
        Ok(self.look(from.into(), tag.into(), false, None, false)?.map(|message| message.status))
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
        Ok(self.look(from, tag, true, deadline, true)?.expect("it has waited"))
    }

    /// Like [`mprobe`](Self::mprobe), without waiting.
    pub fn improbe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<Option<Message>> {
        self.look(from.into(), tag.into(), false, None, true)
    }

    fn look(
        &self,
        from: Option<usize>,
        tag: Option<u32>,
        wait: bool,
        deadline: Option<Instant>,
        claim: bool,
    ) -> Result<Option<Message>> {
        let (endpoint, (peer, pattern)) = (&self.endpoint, self.pattern(from, tag)?);
        let Some((status, claim)) = endpoint.engine.probe(&NoHost, peer, pattern, wait, deadline, claim)? else {
            return Ok(None);
        };
        Ok(Some(Message { status: endpoint.check(status, 0)?, endpoint: Arc::clone(endpoint), claim }))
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

struct Nowhere;

impl Unpack for Nowhere {
    fn unpack(&mut self, _: &[u8]) {}
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(claim) = self.claim.take().filter(|_| !self.endpoint.engine.is_forked()) {
            let (buffer, ignore) = (ReceiveBuffer::Packed(0, Box::new(Nowhere)), Callback(Box::new(drop)));
            self.endpoint.engine.with(|pml| pml.receive_claimed(claim, buffer, Some(ignore)));
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.status).finish()
    }
}
