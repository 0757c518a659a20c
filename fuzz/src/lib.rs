//! What a fuzzer drives: the real decoders of what peers send. `cargo xtask fuzz` runs it.
//!
//! Each module also makes inputs that are nearly right. They seed the fuzzer, and are its quick test.

pub mod frames;
pub mod handshake;
pub mod layouts;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

/// Our end, and the end that is under test.
fn socket_pair() -> (UnixStream, OwnedFd) {
    let ends = <[_; 2]>::from(UnixStream::pair().unwrap());
    for end in ends.iter() {
        end.set_nonblocking(true).unwrap();
    }
    let [ours, theirs] = ends;
    (ours, theirs.into())
}

/// An input is a list of pieces: a byte that says where the piece goes, its length, and its bytes.
fn pieces(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[place, len], rest) = input.split_first_chunk()?;
        let piece;
        (piece, input) = rest.split_at(rest.len().min(len.into()));
        Some((place, piece))
    })
}

/// Adds `bytes` to an input, in pieces of random length, and now and then with a wrong bit.
fn append(input: &mut Vec<u8>, place: u8, mut bytes: Vec<u8>, rng: &mut fastrand::Rng) {
    if rng.u8(..8) == 0 {
        let at = rng.usize(..bytes.len());
        bytes[at] ^= 1 << rng.u8(..8);
    }
    for piece in bytes.chunks(rng.usize(1..256)) {
        input.extend([place, piece.len() as u8].iter().chain(piece));
    }
}
