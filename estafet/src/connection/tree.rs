//! Telling a whole job, over a binary tree, so that no rank gains more than three links.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{TAG, Told};
use crate::{Communicator, Error, Message, Result};

/// The addresses of a million ranks.
const LONGEST_GREETING: usize = 1 << 30;

impl Communicator {
    fn parent(&self) -> Option<usize> {
        self.rank().checked_sub(1).map(|before| before / 2)
    }

    fn children(&self) -> impl Iterator<Item = usize> {
        (2 * self.rank() + 1..self.size()).take(2)
    }

    /// Returns at rank 0 when every rank has called it.
    pub(super) fn gather(&self) -> Result<()> {
        let heard = self.children().try_for_each(|child| self.recv::<u8>(child, TAG, &mut []).map(drop));
        self.parent().map_or(Ok(()), |parent| self.send::<u8>(parent, TAG, &[])).and(heard)
    }

    /// Gives every rank the result of rank 0's `work`.
    pub(super) fn share<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = self.parent().map_or_else(work, |parent| decode(self.mprobe(parent, TAG)?));
        let bytes = encode(&result.as_ref().map_err(Error::to_string));
        let told: Vec<_> = self.children().map(|child| self.send(child, TAG, &bytes)).collect();
        result.and_then(|value| told.into_iter().collect::<Result<()>>().map(|()| value))
    }
}

pub fn encode(told: &Told<impl Serialize>) -> Vec<u8> {
    postcard::to_stdvec(told).expect("a vector takes any greeting")
}

pub fn decode<T: DeserializeOwned>(message: Message) -> Result<T> {
    let mut bytes = vec![0; Some(message.status().len).filter(|&len| len <= LONGEST_GREETING).ok_or_else(nonsense)?];
    message.recv(&mut bytes)?;
    postcard::from_bytes::<Told<T>>(&bytes).map_err(|_| nonsense())?.map_err(Error::Connect)
}

pub fn nonsense() -> Error {
    Error::Connect("the other job's greeting makes no sense; run the same release of Estafet in both".into())
}
