//! An engine as a rank of a job: it publishes its address, finds others' as it needs them, and takes the
//! launcher's events.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Once, mpsc};
use std::time::Instant;

use estafet_bootstrap::{Event, Job, Key, Launcher, Place};
use estafet_btl::{Address, PeerId, WIRE_VERSION};
use estafet_mca::Settings;
use estafet_pml::TagDecoder;
use estafet_progress::{Host, Progress, ServiceTask, TaskResult};
use estafet_sys::lock;

use crate::api::Result;
use crate::engine::{Engine, Options};
use crate::params::PRECONNECT;
use crate::registry::Addition;
use crate::state::{Runnable, State};

const ADDRESS: Key = Key { name: "estafet-address", kind: "address", version: WIRE_VERSION };

/// An engine and its job.
pub struct Membership<C> {
    /// It is closed through [`leave`](Self::leave).
    pub engine: Engine<C>,
    job: Arc<Job>,
    /// It prints the job's notices, and may have one about any rank.
    notes_all: bool,
    preconnects: bool,
    left: Once,
}

impl<C: Runnable> Membership<C> {
    /// Opens an engine and publishes its address, through `host` or else the launcher that has started us.
    pub fn open(
        settings: &Settings,
        host: Option<Box<dyn Launcher>>,
        tag_decoder: TagDecoder,
        additions: &[Addition],
    ) -> Result<Self> {
        let job = Arc::new(Job::join(settings, host)?);
        let &Place { job: ref name, rank, size, .. } = job.place();
        let place = Some((&name[..], rank as u32));
        let engine = Engine::open(
            settings,
            Options { role: &job.role(name, rank), place, ranks: size, tag_decoder, additions, is_compact: false },
        )?;
        let notes_all = rank == 0 && engine.print_job_notices(settings);
        job.put(ADDRESS, &engine.address().to_bytes())?;
        Ok(Self { engine, job, notes_all, preconnects: settings.get(&PRECONNECT), left: Once::new() })
    }

    /// Returns when every rank has published, and this one is free to go on.
    pub fn join(&self, host: &impl Host) -> Result<()> {
        let Place { job, size, .. } = self.job.place();
        let launcher = self.job.launcher();
        self.job.fence()?;
        let released = self.listen();
        if launcher.holds() {
            // No deadline: somebody is busy with a debugger, and the launcher has said so.
            let _ = released.recv();
        }
        for rank in if self.notes_all { (0..*size).collect() } else { launcher.neighbours() } {
            self.note(job, rank)?;
        }
        if self.preconnects {
            let peers: Vec<_> = (0..*size).map(|rank| self.find(job, rank)).collect::<Result<_>>()?;
            self.engine.connect_all(host, &peers)?;
        }
        if let Some(profiler) = &self.engine.local.profiler {
            profiler.restart();
        }
        Ok(())
    }

    fn listen(&self) -> mpsc::Receiver<()> {
        let (release, released) = mpsc::channel();
        let (report, deaths) = mpsc::channel();
        self.job.listen(move |event| match event {
            Event::Released => _ = release.send(()),
            Event::Died(job, rank) => _ = report.send((job, rank)),
            _ => {}
        });
        let task = DeathReports { job: Arc::clone(&self.job), deaths, progress: Arc::clone(&self.engine.progress) };
        if let Some(service) = &*lock(&self.engine.service) {
            service.add(Box::new(task));
        }
        released
    }

    /// The job.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// What `rank` of `job` has published. The launcher is asked each time.
    pub fn address_of(&self, job: &str, rank: usize) -> Result<Vec<u8>> {
        Ok(self.job.get(job, rank, ADDRESS)?)
    }

    /// Like [`Engine::note_peer`], by rank.
    pub fn note(&self, job: &str, rank: usize) -> Result<Address> {
        self.engine.read_address(&self.job.role(job, rank), &self.address_of(job, rank)?)
    }

    /// Like [`Engine::add_peer`], by rank.
    pub fn find(&self, job: &str, rank: usize) -> Result<PeerId> {
        Ok(self.engine.add_peer(&self.note(job, rank)?, Some((job, rank as u32))))
    }

    /// Closes the engine, and then tells the launcher.
    pub fn leave(&self) -> Result<()> {
        self.engine.close()?;
        if !self.engine.is_forked() {
            self.left.call_once(|| self.job.leave());
        }
        Ok(())
    }
}

/// Passes on the deaths that the launcher reports. Without a link, there is no other way to learn of them.
struct DeathReports<C> {
    job: Arc<Job>,
    deaths: mpsc::Receiver<(String, usize)>,
    progress: Arc<Progress<State<C>>>,
}

impl<C: Runnable> ServiceTask for DeathReports<C> {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.job.launcher().descriptor().into_iter().collect()
    }

    fn run(&mut self, _: Instant) -> TaskResult {
        self.job.launcher().poll_events();
        let mut result = TaskResult::default();
        for (job, rank) in self.deaths.try_iter() {
            // One whose address is not to be had cannot have been named, nor will it be.
            let Ok(Ok(address)) = self.job.get(&job, rank, ADDRESS).map(|bytes| Address::from_bytes(&bytes)) else {
                continue;
            };
            self.progress.with_from_service(|State { endpoint, .. }| {
                let peer = endpoint.add_peer(&address, Some((&job, rank as u32)));
                endpoint.report_death(peer);
                true
            });
            result.needs_poll = true;
        }
        result
    }
}
