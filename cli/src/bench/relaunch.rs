//! A launcher lets its ranks join one job. For a sweep, that job then launches the others, each with its own parameters.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use estafet::Communicator;
use estafet::launch::{Launcher, Place};
use estafet_sys::lock;

type Values = HashMap<String, Vec<u8>>;

/// Starts the ranks of `outer` as a new job.
pub struct Relaunch {
    outer: Communicator,
    name: String,
    own: Mutex<Values>,
    /// By rank, after the fence.
    all: Mutex<Vec<Values>>,
}

impl Relaunch {
    /// Every rank gives the same `number`.
    pub fn new(outer: &Communicator, number: usize) -> Self {
        Self { outer: outer.clone(), name: format!("sweep-{number}"), own: Mutex::default(), all: Mutex::default() }
    }

    fn exchange(&self) -> anyhow::Result<Vec<Values>> {
        let mut own = serde_json::to_vec(&*lock(&self.own))?;
        let mut lengths = vec![0; self.outer.size()];
        self.outer.allgather(&[own.len()], &mut lengths)?;
        // JSON may end in spaces.
        own.resize(lengths.into_iter().max().unwrap_or(0), b' ');
        let mut all = vec![0; own.len() * self.outer.size()];
        self.outer.allgather(&own, &mut all)?;
        Ok(all.chunks(own.len()).map(serde_json::from_slice).collect::<Result<_, _>>()?)
    }
}

impl Launcher for Relaunch {
    fn name(&self) -> &str {
        "the sweep"
    }

    fn place(&self) -> Place {
        Place::new(&self.name, self.outer.rank(), self.outer.size())
    }

    fn put(&self, key: &str, value: &[u8], _: Duration) -> io::Result<()> {
        lock(&self.own).insert(key.into(), value.into());
        Ok(())
    }

    fn fence(&self, _: Duration) -> io::Result<()> {
        self.exchange().map(|all| *lock(&self.all) = all).map_err(io::Error::other)
    }

    fn get(&self, _: &str, rank: usize, key: &str, _: Duration) -> io::Result<Vec<u8>> {
        lock(&self.all).get(rank).and_then(|values| values.get(key)).cloned().ok_or(io::ErrorKind::NotFound.into())
    }

    /// The engine tells for itself which of them are on this host.
    fn neighbours(&self) -> Vec<usize> {
        (0..self.outer.size()).collect()
    }
}
