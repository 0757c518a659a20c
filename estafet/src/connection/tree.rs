//! Telling a whole job, over a binary tree, so that no rank gains more than three links.

use estafet_engine::api::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::communicator::Communicator;
use crate::probe::Message;

/// The one tag of the messages between rank 0 and the rest, and between the two ranks 0.
pub const TAG: u32 = 0;

/// The addresses of a million ranks.
const LONGEST_JOB_INFO: usize = 1 << 30;

/// A result that other ranks are told.
type Shared<T> = std::result::Result<T, String>;

impl Communicator {
    fn parent(&self) -> Option<usize> {
        self.rank().checked_sub(1).map(|before| before / 2)
    }

    fn children(&self) -> impl Iterator<Item = usize> {
        (2 * self.rank() + 1..self.size()).take(2)
    }

    /// Returns at rank 0 when every rank has called it.
    pub(super) fn fan_in(&self) -> Result<()> {
        let received = self.children().try_for_each(|child| self.recv::<u8>(child, TAG, &mut []).map(drop));
        self.parent().map_or(Ok(()), |parent| self.send::<u8>(parent, TAG, &[])).and(received)
    }

    /// Gives every rank the result of rank 0's `work`.
    pub(super) fn broadcast<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = self.parent().map_or_else(work, |parent| decode(self.mprobe(parent, TAG)?));
        let bytes = encode(&result.as_ref().map_err(Error::to_string));
        let sent: Vec<_> = self.children().map(|child| self.send(child, TAG, &bytes)).collect();
        result.and_then(|value| sent.into_iter().collect::<Result<()>>().map(|()| value))
    }
}

pub fn encode(sent: &Shared<impl Serialize>) -> Vec<u8> {
    postcard::to_stdvec(sent).expect("a vector takes any result")
}

pub fn decode<T: DeserializeOwned>(message: Message) -> Result<T> {
    let mut bytes = vec![0; Some(message.status().len).filter(|&len| len <= LONGEST_JOB_INFO).ok_or_else(malformed)?];
    message.recv(&mut bytes)?;
    postcard::from_bytes::<Shared<T>>(&bytes).map_err(|_| malformed())?.map_err(Error::Connect)
}

pub fn malformed() -> Error {
    Error::Connect("the other job's answer makes no sense; run the same release of Estafet in both".into())
}
