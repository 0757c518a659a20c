//! The service thread's duty of answering `estafet stuck`, and of reporting a lack of progress by itself.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use estafet_btl::Address;
use estafet_inspect::{Activity, Door, Report};
use estafet_mca::Settings;
use estafet_pml::{Dialect, Stopwatch};
use estafet_progress::{Attended, Duty, Progress, TICK, notice};

use super::settings::REPORT_AFTER;
use super::{Runnable, State, Transports, lock};

pub(super) struct Inspector<C> {
    /// Where such sockets are forbidden, a job runs all the same.
    door: Option<Door>,
    observer: Observer<C>,
    next_look: Instant,
    /// After how long a standstill it reports, if at all, and whether it has for this one.
    report_after: Option<Duration>,
    has_reported: bool,
}

struct Observer<C> {
    progress: Arc<Progress<State<C>>>,
    /// The parts of a report that never change.
    blank: Report,
    job: Arc<Mutex<Option<String>>>,
    dialect: Dialect,
    stopwatch: Stopwatch,
    last_call: Instant,
}

impl<C: Runnable> Observer<C> {
    /// Returns for how long nothing has moved.
    fn look(&mut self, now: Instant) -> Duration {
        self.progress.observe(|State(pml), has_called| {
            self.last_call = if has_called { now } else { self.last_call };
            self.stopwatch.look(pml, now)
        })
    }

    fn report(&mut self, now: Instant) -> Report {
        let told = self.progress.observe(|State(pml), has_called| {
            self.last_call = if has_called { now } else { self.last_call };
            self.stopwatch.look(pml, now);
            pml.report(&self.stopwatch, now, &self.dialect, Transports::route)
        });
        let Report { identity, name, size, program, pid, .. } = self.blank.clone();
        let (job, outside_seconds) =
            (lock(&self.job).clone().unwrap_or(identity.clone()), (now - self.last_call).as_secs_f64());
        let activity = Activity::after(outside_seconds);
        Report { identity, name, job, size, program, pid, activity, outside_seconds, ..told }
    }
}

impl<C: Runnable> Inspector<C> {
    pub fn new(
        settings: &Settings,
        own: &Address,
        size: usize,
        dialect: Dialect,
        job: &Arc<Mutex<Option<String>>>,
        progress: &Arc<Progress<State<C>>>,
    ) -> Self {
        let (identity, name, now) = (own.token.identity().to_string(), own.name.clone(), Instant::now());
        let program = std::fs::read_to_string("/proc/self/comm").unwrap_or_default().trim_end().into();
        let blank = Report { identity, name, size, program, pid: std::process::id(), ..Report::default() };
        let (door, progress, job) = (Door::open(&blank.identity).ok(), Arc::clone(progress), Arc::clone(job));
        let observer = Observer { progress, blank, job, dialect, stopwatch: Stopwatch::new(now), last_call: now };
        let report_after = Some(settings.get(&REPORT_AFTER)).filter(|after| !after.is_zero());
        Self { door, observer, next_look: now + TICK, report_after, has_reported: false }
    }
}

impl<C: Runnable> Duty for Inspector<C> {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.door.as_ref()?.descriptor()
    }

    fn attend(&mut self, now: Instant) -> Attended {
        // The thread's own visit then follows at once, and finds the lock free of charge.
        let news = now >= self.next_look;
        if news {
            let still = self.observer.look(now);
            let is_due = self.report_after.filter(|&after| still >= after);
            if let Some(after) = is_due.filter(|_| !self.has_reported) {
                notice(&format!("no message has moved for {after:?}"), self.observer.report(now));
            }
            (self.has_reported, self.next_look) = (is_due.is_some(), now + TICK);
        }
        let retry = self.door.as_mut().and_then(|door| door.answer(now, || self.observer.report(now)));
        Attended { news, deadline: Some(retry.unwrap_or(self.next_look)) }
    }
}
