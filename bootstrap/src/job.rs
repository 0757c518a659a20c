//! A rank's view of its job, whichever launcher has started it.

use std::io::{self, ErrorKind};
use std::time::Duration;

use estafet_mca::Settings;

use crate::record::{Mismatch, RecordId};
use crate::{Error, Event, Key, LONGEST_VALUE, Launcher, Members, Place, TIMEOUT, detect};

/// This process's membership of its job.
pub struct Job {
    launcher: Box<dyn Launcher>,
    place: Place,
    timeout: Duration,
}

impl Job {
    /// Joins it through `host`, or else through the launcher that the environment names.
    pub fn join(settings: &Settings, host: Option<Box<dyn Launcher>>) -> Result<Self, Error> {
        let launcher = host.map_or_else(|| detect::launcher(settings), Ok)?;
        let place @ Place { rank, size, .. } = launcher.place();
        if rank >= size || size > i32::MAX as usize {
            return Err(Error(format!("{} calls this rank {rank} of {size}; check its set-up", launcher.name())));
        }
        Ok(Self { launcher, place, timeout: settings.get(&TIMEOUT) })
    }

    /// This process's identity.
    pub fn place(&self) -> &Place {
        &self.place
    }

    /// The launcher, for the calls that store nothing and cannot fail.
    pub fn launcher(&self) -> &dyn Launcher {
        &*self.launcher
    }

    /// How long any one wait may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// What messages call `rank` of `job`.
    pub fn role(&self, job: &str, rank: usize) -> String {
        if job == self.place.job { format!("rank {rank}") } else { format!("rank {rank} of job {job}") }
    }

    /// Publishes `value`, before the fence.
    pub fn put(&self, key: Key<'_>, value: &[u8]) -> Result<(), Error> {
        let record = RecordId { key, job: &self.place.job, rank: self.place.rank }.encode(value);
        if record.len() > LONGEST_VALUE {
            return Err(Error(format!(
                "this rank's {:?} takes {} bytes, and the limit is {LONGEST_VALUE}; give it fewer transports or \
                 interfaces",
                key.name,
                record.len()
            )));
        }
        let put = self.launcher.put(key.name, &record, self.timeout);
        put.map_err(|cause| self.failed(&format!("take this rank's {:?}", key.name), &cause))
    }

    /// Returns when every rank has published.
    pub fn fence(&self) -> Result<(), Error> {
        self.launcher.fence(self.timeout).map_err(|cause| self.failed("bring the ranks together", &cause))
    }

    /// What `rank` of `job` has published, and nothing else.
    pub fn get(&self, job: &str, rank: usize, key: Key<'_>) -> Result<Vec<u8>, Error> {
        let wanted = || format!("{:?} of {}", key.name, self.role(job, rank));
        let record = self.launcher.get(job, rank, key.name, self.timeout);
        let record = record.map_err(|cause| self.failed(&format!("find {}", wanted()), &cause))?;
        RecordId { key, job, rank }.decode(&record).map(Vec::from).map_err(|mismatch| match mismatch {
            Mismatch::Returned(found) => Error(format!(
                "{} was asked for {}, and returned {found}; its store is at fault, so update the launcher or use \
                 another",
                self.launcher.name(),
                wanted()
            )),
            Mismatch::Version(both) => Error(format!("{} has {both}; load the same Estafet on every host", wanted())),
        })
    }

    /// Connects this job with `other`, which has the same server. Every rank of both calls it.
    pub fn connect(&self, other: &str) -> Result<(), Error> {
        let connected = self.launcher.connect(&Members::new([&self.place.job, other]), self.timeout);
        connected.map_err(|cause| self.failed(&format!("connect this job with {other}"), &cause))
    }

    /// Undoes that, in the same way.
    pub fn disconnect(&self, other: &str) -> Result<(), Error> {
        let parted = self.launcher.disconnect(&Members::new([&self.place.job, other]), self.timeout);
        parted.map_err(|cause| self.failed(&format!("disconnect this job from {other}"), &cause))
    }

    /// Has `handler` told of every event, those that have come already too. It must not block, nor use this job.
    pub fn listen(&self, handler: impl FnMut(Event) + Send + 'static) {
        if let Some(events) = self.launcher.events() {
            events.listen(handler);
        }
    }

    /// Tells the launcher that this rank leaves in good order.
    pub fn leave(&self) {
        self.launcher.leave(self.timeout);
    }

    fn failed(&self, task: &str, cause: &io::Error) -> Error {
        let remedy = match cause.kind() {
            ErrorKind::TimedOut => "see what holds up the other ranks or the launcher, or raise bootstrap_timeout",
            ErrorKind::NotFound => "make sure that every rank starts Estafet",
            _ => "see its output, and that of the other ranks",
        };
        Error(format!("{} did not {task}: {cause}; {remedy}", self.launcher.name()))
    }
}
