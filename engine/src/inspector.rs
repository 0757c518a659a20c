//! The service thread's task of answering `estafet stuck`, and of reporting a lack of progress by itself.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use estafet_btl::Address;
use estafet_inspect::{Activity, Report, ReportSocket};
use estafet_mca::Settings;
use estafet_pml::{ProgressTimer, TagDecoder};
use estafet_progress::{Progress, ServiceTask, TaskResult, notice};
use estafet_sys::lock;

use crate::params::REPORT_AFTER;
use crate::state::{Runnable, State};

pub struct Inspector<C> {
    /// Where such sockets are forbidden, a job runs all the same.
    socket: Option<ReportSocket>,
    observer: Observer<C>,
    /// How long nothing must move before it prints a report, if it ever does, and whether it has for this stall.
    report_after: Option<Duration>,
    has_reported: bool,
}

struct Observer<C> {
    progress: Arc<Progress<State<C>>>,
    /// The parts of a report that never change.
    blank: Report,
    job: Arc<Mutex<Option<String>>>,
    tag_decoder: TagDecoder,
    timer: ProgressTimer,
    last_call: Instant,
}

impl<C: Runnable> Observer<C> {
    /// Returns for how long nothing has moved, and a partial report if one `is_wanted`.
    fn look(&mut self, now: Instant, is_wanted: bool) -> (Duration, Option<Report>) {
        self.progress.observe(|State { endpoint, pml, .. }, has_called| {
            if has_called {
                self.last_call = now;
            }
            let still = self.timer.look(pml, endpoint.peers(), now);
            let route = |peer| endpoint.transport().route(peer);
            (still, is_wanted.then(|| pml.report(endpoint, &self.timer, now, &self.tag_decoder, route)))
        })
    }

    fn report(&mut self, now: Instant) -> Report {
        let partial = self.look(now, true).1.expect("it was wanted");
        let Report { identity, name, size, program, pid, .. } = self.blank.clone();
        let job = lock(&self.job).clone().unwrap_or(identity.clone());
        let outside_seconds = (now - self.last_call).as_secs_f64();
        let activity = Activity::after(outside_seconds);
        Report { identity, name, job, size, program, pid, activity, outside_seconds, ..partial }
    }
}

impl<C: Runnable> Inspector<C> {
    pub fn new(
        settings: &Settings,
        own: &Address,
        size: usize,
        tag_decoder: TagDecoder,
        job: &Arc<Mutex<Option<String>>>,
        progress: &Arc<Progress<State<C>>>,
    ) -> Self {
        let now = Instant::now();
        let blank = Report {
            identity: own.token.identity().to_string(),
            name: own.name.clone(),
            size,
            program: std::fs::read_to_string("/proc/self/comm").unwrap_or_default().trim_end().into(),
            pid: std::process::id(),
            ..Report::default()
        };
        let socket = ReportSocket::open(&blank.identity).ok();
        let timer = ProgressTimer::new(now);
        let observer = Observer {
            progress: Arc::clone(progress),
            blank,
            job: Arc::clone(job),
            tag_decoder,
            timer,
            last_call: now,
        };
        let report_after = Some(settings.get(&REPORT_AFTER)).filter(|after| !after.is_zero());
        Self { socket, observer, report_after, has_reported: false }
    }
}

impl<C: Runnable> ServiceTask for Inspector<C> {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.socket.iter().filter_map(ReportSocket::descriptor).collect()
    }

    fn run(&mut self, now: Instant) -> TaskResult {
        let (still, _) = self.observer.look(now, false);
        let overdue = self.report_after.filter(|&after| still >= after);
        if let Some(after) = overdue.filter(|_| !self.has_reported) {
            notice(&format!("no message has moved for {after:?}"), self.observer.report(now));
        }
        self.has_reported = overdue.is_some();
        let retry = self.socket.as_mut().and_then(|socket| socket.answer(now, || self.observer.report(now)));
        TaskResult { needs_poll: false, deadline: retry }
    }
}
