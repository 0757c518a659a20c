//! The service thread's task of answering `estafet stuck`, and of reporting a lack of progress by itself.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use estafet_btl::Address;
use estafet_inspect::{Activity, Report, ReportSocket};
use estafet_mca::Settings;
use estafet_pml::{Context, ProgressTimer, TagDecoder};
use estafet_progress::{Progress, ServiceTask, TaskResult, notice};
use estafet_sys::lock;

use crate::local::Local;
use crate::params::REPORT_AFTER;
use crate::reports;
use crate::state::{Runnable, State};

pub fn program_name() -> String {
    std::fs::read_to_string("/proc/self/comm").unwrap_or_default().trim_end().into()
}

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
    local: Arc<Local>,
    /// The collectives and one-sided calls at the last look. In shared memory they do not take the lock.
    calls: u64,
}

impl<C: Runnable> Observer<C> {
    /// Returns for how long nothing has moved, and a partial report if one `is_wanted`.
    fn look(&mut self, now: Instant, is_wanted: bool) -> (Duration, Option<Report>) {
        let calls = self.local.collectives.get() + self.local.one_sided_calls.get();
        self.progress.observe(|state @ State { endpoint, pml, .. }, has_called| {
            if has_called | (std::mem::replace(&mut self.calls, calls) != calls) {
                self.last_call = now;
            }
            let still = self.timer.look(pml, endpoint.peers(), calls, now);
            let route = |peer| endpoint.transport().route(peer);
            let report = is_wanted.then(|| pml.report(endpoint, &self.timer, now, &self.tag_decoder, route));
            (still, report.map(|report| reports::add_waits_and_windows(report, state)))
        })
    }

    fn report(&mut self, now: Instant) -> Report {
        let mut partial = self.look(now, true).1.expect("it was wanted");
        if let Some(name_of) = self.local.context_names.get() {
            partial.name_communicators(|communicator| name_of(Context(communicator.try_into().ok()?)));
        }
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
        local: &Arc<Local>,
    ) -> Self {
        let now = Instant::now();
        let blank = Report {
            identity: own.token.identity().to_string(),
            name: own.name.clone(),
            size,
            program: program_name(),
            pid: std::process::id(),
            ..Report::default()
        };
        let socket = ReportSocket::open(&blank.identity).ok();
        let timer = ProgressTimer::new(now);
        let observer = Observer {
            progress: Arc::clone(progress),
            blank,
            job: Arc::clone(job),
            tag_decoder: reports::with_own_tags(tag_decoder),
            local: Arc::clone(local),
            calls: 0,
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
