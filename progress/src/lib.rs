//! Polling, waiting and sleeping. Nothing here knows what a message is.
//!
//! [`Progress`] owns an engine's state behind a [`BiasedLock`], and runs the single-poller wait-sync over it. An idle
//! poller spins, yields and then sleeps in a [`Sleeper`], as the [`WaitPolicy`] says. The [`ServiceThread`] runs
//! listeners and deadlines, and with [`AsyncProgress`] it polls the engine while the program is outside the library.

mod async_progress;
mod event_loop;
mod followers;
mod host;
mod idle;
mod local_ranks;
mod lock;
mod notice;
pub mod params;
mod primitive;
mod service;
mod sleeper;
mod timer;
mod unwind;
mod wait;

#[cfg(test)]
mod model;

pub use async_progress::{AsyncPollable, AsyncProgress};
pub use host::{Host, NoHost};
pub use idle::WaitPolicy;
pub use local_ranks::LocalRanks;
pub use lock::BiasedLock;
pub use notice::notice;
pub use service::{ServiceTask, ServiceThread, TICK, TaskResult};
pub use sleeper::{Sleep, Sleeper, Waker};
pub use unwind::AbortOnUnwind;
pub use wait::{Armed, Pollable, Progress, WaitError};
