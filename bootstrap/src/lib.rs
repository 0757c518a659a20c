//! How the ranks of a job find each other: each gives one value, and can then read anybody's.
//!
//! Under `estafet run`, a rank inherits a socket to the launcher, which runs an [`Exchange`].
//! A process that was started in any other way is a job of its own.

mod directory;
mod exchange;
mod job;

use std::time::Duration;

pub use directory::Directory;
use estafet_mca::{Param, Spec};
pub use exchange::Exchange;
pub use job::{Error, Job};

/// A rank's number and the number of ranks, for programs and scripts to read.
const RANK_VARIABLE: &str = "ESTAFET_RANK";
const SIZE_VARIABLE: &str = "ESTAFET_SIZE";
/// `descriptor:inode` of the socket. The inode shows that the descriptor is still the one meant.
const SOCKET_VARIABLE: &str = "ESTAFET_LAUNCHER";

/// The launcher's answer starts with one of these. The first comes with the descriptor of a [`Directory`].
const DIRECTORY: u8 = 0;
const REFUSAL: u8 = 1;
const LONGEST_MESSAGE: usize = 64 << 10;

static TIMEOUT: Param<Duration> = Param::duration(
    "bootstrap_timeout",
    "2min",
    "How long the ranks of `estafet run` wait for the last of them to start Estafet.",
);

/// Every parameter of this layer.
pub static PARAMS: &[&Spec] = &[&TIMEOUT.spec];
