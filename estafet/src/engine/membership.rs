//! An engine as a rank of a job: it publishes its address, finds others' as it needs them, and hears the launcher.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Once, mpsc};
use std::time::Instant;

use estafet_bootstrap::{Event, Job, Key, Launcher, Place};
use estafet_btl::{Address, PeerId, WIRE_VERSION};
use estafet_mca::Settings;
use estafet_progress::{Attended, Duty, Host, Progress};

use super::{Addition, Dialect, Engine, Runnable, State, lock};
use crate::Result;

const ADDRESS: Key = Key { name: "estafet-address", kind: "address", version: WIRE_VERSION };

/// An engine and its job.
pub struct Membership<C> {
    /// It is closed through [`leave`](Self::leave).
    pub engine: Engine<C>,
    job: Arc<Job>,
    /// It speaks for the job, and may have something to say of any rank.
    surveys_all: bool,
    left: Once,
}

impl<C: Runnable> Membership<C> {
    /// Opens an engine and publishes its address, through `host` or else the launcher that has started us.
    pub fn open(
        settings: &Settings,
        host: Option<Box<dyn Launcher>>,
        dialect: Dialect,
        additions: &[Addition],
    ) -> Result<Self> {
        let job = Arc::new(Job::join(settings, host)?);
        let &Place { job: ref name, rank, size, .. } = job.place();
        let engine = Engine::open(settings, &job.role(name, rank), size, dialect, additions)?;
        engine.name_job(name.clone());
        let surveys_all = rank == 0 && engine.report(settings);
        job.put(ADDRESS, &engine.address().to_bytes())?;
        Ok(Self { engine, job, surveys_all, left: Once::new() })
    }

    /// Returns when every rank has published, and this one is free to go on.
    pub fn join(&self, host: &impl Host) -> Result<()> {
        let (Place { job, size, .. }, launcher) = (self.job.place(), self.job.launcher());
        self.job.fence()?;
        let released = self.listen();
        if launcher.holds() {
            // No deadline: somebody is busy with a debugger, and the launcher has said so.
            let _ = released.recv();
        }
        let surveyed = if self.surveys_all { (0..*size).collect() } else { launcher.neighbours() };
        surveyed.into_iter().try_for_each(|rank| self.survey(job, rank))?;
        if self.engine.preconnects {
            let peers: Vec<_> = (0..*size).map(|rank| self.find(job, rank)).collect::<Result<_>>()?;
            self.engine.connect_all(host, &peers)?;
        }
        Ok(())
    }

    fn listen(&self) -> mpsc::Receiver<()> {
        let ((release, released), (report, deaths)) = (mpsc::channel(), mpsc::channel());
        self.job.listen(move |event| match event {
            Event::Released => _ = release.send(()),
            Event::Died(job, rank) => _ = report.send((job, rank)),
            _ => {}
        });
        let duty = Obituaries { job: Arc::clone(&self.job), deaths, progress: Arc::clone(&self.engine.progress) };
        if let Some((_, service)) = &*lock(&self.engine.service) {
            service.add(Box::new(duty));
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

    /// Like [`Engine::survey`], by rank.
    pub fn survey(&self, job: &str, rank: usize) -> Result<()> {
        self.engine.survey(&self.job.role(job, rank), &self.address_of(job, rank)?).map(drop)
    }

    /// Like [`Engine::add_peer`], by rank.
    pub fn find(&self, job: &str, rank: usize) -> Result<PeerId> {
        self.engine.add_peer(&self.job.role(job, rank), &self.address_of(job, rank)?)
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

/// Tells the PML of the deaths that the launcher reports. Without a link, it has no other way to learn of them.
struct Obituaries<C> {
    job: Arc<Job>,
    deaths: mpsc::Receiver<(String, usize)>,
    progress: Arc<Progress<State<C>>>,
}

impl<C: Runnable> Duty for Obituaries<C> {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.job.launcher().descriptor()
    }

    fn attend(&mut self, _: Instant) -> Attended {
        self.job.launcher().attend();
        let mut news = false;
        // One whose address is not to be had cannot have been named, nor will it be.
        let addresses = self.deaths.try_iter().flat_map(|(job, rank)| self.job.get(&job, rank, ADDRESS));
        for address in addresses.flat_map(|bytes| Address::from_bytes(&bytes)) {
            self.progress.visit(|State(pml)| {
                pml.mourn(&address);
                true
            });
            news = true;
        }
        Attended { news, deadline: None }
    }
}
