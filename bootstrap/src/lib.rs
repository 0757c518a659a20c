//! How the ranks of a job find each other: each publishes a few values, and can then read anybody's.
//!
//! A [`Job`] stands on one [`Launcher`], which is a host's own or is found in the environment.
//!
//! | Module | Its job |
//! |---|---|
//! | `launcher`, `detect` | The one interface, and which launcher is behind it |
//! | `run`, `pmix`, `pmi`, `alone` | `estafet run`, a PMIx server, PMI-1, and no launcher at all |
//! | `record` | The header and checksum that identify a stored value |
//! | `events` | Events, queued until there is a handler |
//! | `yama` | Letting the launcher's other ranks attach to this one's memory |
//! | `job` | Deadlines, record checks and error messages over any launcher |

mod alone;
mod detect;
mod error;
mod events;
mod inherited;
mod job;
mod launcher;
mod pmi;
mod pmix;
mod record;
mod run;
mod yama;

use std::time::Duration;

pub use detect::{apparent_place, is_launched, local_place};
pub use error::Error;
use estafet_mca::{Param, Spec};
pub use events::{Event, Events};
pub use job::Job;
pub use launcher::{LONGEST_VALUE, Launcher, Members, Place};
pub use record::Key;
pub use run::Exchange;
pub use yama::allow_cma_from_job;

static LAUNCHER: Param<&str> = Param::choice(
    "bootstrap_launcher",
    &["auto", "pmix", "pmi", "none"],
    "How a rank that is not in an MPI, and that `estafet run` has not started, finds its job: through a PMIx \
     server, through PMI-1, or not at all.",
);

static TIMEOUT: Param<Duration> = Param::duration(
    "bootstrap_timeout",
    "2min",
    "How long a rank waits for its launcher, for the last rank to start Estafet, and for another job to connect or \
     accept.",
);

/// Every parameter of this layer.
pub static PARAMS: &[&Spec] = &[&LAUNCHER.spec, &TIMEOUT.spec];
