//! The messages between a rank and `estafet run`.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::LONGEST_VALUE;
use crate::launcher::ended;

pub const LONGEST_MESSAGE: usize = 2 * LONGEST_VALUE;

#[derive(Serialize, Deserialize)]
pub enum FromRank {
    Arrived { pid: u32, timeout: Duration, values: Vec<u8> },
    Leaving,
}

#[derive(Serialize, Deserialize)]
pub enum ToRank {
    Fenced,
    Refused { why: String, is_late: bool },
    Released,
    Died(usize),
}

pub fn send_message(socket: &OwnedFd, message: &impl Serialize) -> rustix::io::Result<usize> {
    let bytes = postcard::to_stdvec(message).expect("a vector takes any message");
    retry_on_intr(|| send(socket, &bytes, SendFlags::NOSIGNAL))
}

/// The next message, if one is there.
pub fn receive_message<M: DeserializeOwned>(socket: &OwnedFd) -> io::Result<Option<M>> {
    let len =
        match retry_on_intr(|| recv(socket, &mut [0; 0], RecvFlags::DONTWAIT | RecvFlags::PEEK | RecvFlags::TRUNC)) {
            Ok((_, len @ 1..)) => len.min(LONGEST_MESSAGE),
            Err(Errno::AGAIN) => return Ok(None),
            _ => return Err(ended()),
        };
    let mut bytes = vec![0; len];
    retry_on_intr(|| recv(socket, &mut bytes[..], RecvFlags::DONTWAIT))?;
    let malformed = |_| io::Error::new(ErrorKind::InvalidData, "its message makes no sense to this release");
    postcard::from_bytes(&bytes).map(Some).map_err(malformed)
}
