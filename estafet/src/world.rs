//! Joining and leaving the job.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use estafet_bootstrap::Launcher;
use estafet_engine::api::Result;
use estafet_engine::{Addition, Component, Counters, Membership, NoHost, load_settings_with};
use estafet_mca::{Assignment, Level, Sources};

use crate::channel::Channel;
use crate::communicator::Communicator;
use crate::endpoint::Endpoint;

/// This process's membership of its job. It is the [`Communicator`] of context 0.
///
/// Dropping it closes it. Dropped by a panic, it does not wait, and its peers see a death.
#[derive(Debug)]
pub struct World {
    pub(crate) all: Communicator,
    /// That of the next connection to another job. Its lock keeps this rank's collective calls apart.
    pub(crate) next_channel: Mutex<Channel>,
}

/// Joins the job, with the parameters from the environment and the parameter files. Returns when
/// every rank has called it.
pub fn init() -> Result<World> {
    Builder::default().init()
}

/// Like [`init`], with parameters that count as if given on the command line.
///
/// ```
/// let world = estafet::init_with(&[("btl_sm_eager_limit", "8k")]).unwrap();
/// assert!(estafet::init_with(&[("btl_sm_eager_limit", "plenty")]).is_err());
/// ```
pub fn init_with(params: &[(&str, &str)]) -> Result<World> {
    params.iter().fold(Builder::default(), |builder, (name, text)| builder.param(name, text)).init()
}

/// [`init`], for a program that brings its own launcher or transports.
#[derive(Default)]
#[must_use]
pub struct Builder {
    params: Vec<Assignment>,
    launcher: Option<Box<dyn Launcher>>,
    additions: Vec<Addition>,
}

impl Builder {
    /// Sets a parameter, as if on the command line.
    pub fn param(mut self, name: &str, text: &str) -> Self {
        self.params.push(Assignment::new(name, text, Level::CommandLine, "the program"));
        self
    }

    /// Finds the other ranks through `launcher`, whatever the environment says.
    pub fn launcher(self, launcher: impl Launcher + 'static) -> Self {
        Self { launcher: Some(Box::new(launcher)), ..self }
    }

    /// Adds a transport. Every rank adds the same ones, in the same order, of which the first is preferred.
    pub fn transport<T: Component>(mut self) -> Self {
        self.additions.push(Addition::of::<T>());
        self
    }

    /// Joins the job, and returns when every rank has.
    pub fn init(self) -> Result<World> {
        let mut sources = Sources::from_environment();
        sources.assignments.extend(self.params);
        let settings = load_settings_with(&sources, &self.additions)?;
        let membership = Membership::open(&settings, self.launcher, Box::new(Channel::heading), &self.additions)?;
        membership.join(&NoHost)?;
        let all = Communicator::new(Arc::new(Endpoint::new(membership)));
        all.declare_group();
        Ok(World { all, next_channel: Mutex::new(Channel::FIRST_FREE) })
    }
}

impl World {
    /// What this rank has done so far.
    pub fn counters(&self) -> Counters {
        self.endpoint.engine.counters()
    }

    /// The name of the transport that carries the messages to `rank`, once there have been any.
    pub fn transport_to(&self, rank: usize) -> Option<String> {
        self.endpoint.engine.route(self.pattern(Some(rank), None).ok()?.0?)
    }

    /// Leaves the job, once every send has been delivered or has failed. Receives that nothing has
    /// matched are cancelled. It does not wait for the other ranks to close.
    pub fn close(self) -> Result<()> {
        self.endpoint.leave()
    }
}

impl Deref for World {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.all
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // It fails only inside a callback that may not wait, and the peers then see a death.
            let _ = self.endpoint.leave();
        }
    }
}
