//! What is known about a message.

use crate::engine;

/// A message's envelope and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u32,
    /// Its length in bytes.
    pub len: usize,
}

#[doc(hidden)]
impl From<engine::Status> for Status {
    #[inline]
    fn from(status: engine::Status) -> Self {
        let envelope = status.label.envelope;
        Self { source: envelope.source().0 as usize, tag: envelope.tag().0 as u32, len: status.len }
    }
}
