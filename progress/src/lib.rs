//! Polling, waiting and sleeping. Nothing here knows what a message is.
//!
//! [`Progress`] owns an engine's state behind a [`BiasedLock`] and runs the single-poller
//! wait-sync over it. An idle poller sleeps in a [`Sleeper`]; how soon depends on the [`Crowd`].
//! The [`Service`] thread does what must go on while the program computes, and a
//! [`Background`] thread, if the user wants one, moves transfers along then too.

mod crowd;
mod followers;
mod host;
mod lock;
mod pace;
pub mod params;
mod primitive;
mod service;
mod sleeper;
mod unwind;
mod wait;

#[cfg(test)]
mod model;

pub use crowd::Crowd;
pub use host::{Host, NoHost};
pub use lock::BiasedLock;
pub use pace::Policy;
pub use service::{Attended, Duty, Service, TICK};
pub use sleeper::{Sleep, Sleeper, Waker};
pub use unwind::AbortOnUnwind;
pub use wait::{Armed, Background, Progress, Source, WaitError};

/// Tells the user of trouble that is not an error yet. A healthy run never calls this.
pub fn notice(who: &str, what: impl std::fmt::Display) {
    use std::io::Write;
    // One write, so that lines from several ranks do not mix. With no stderr there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("estafet: {who}: {what}\n").as_bytes());
}
