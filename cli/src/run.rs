//! `estafet run`: the launcher for one machine.
//!
//! Ranks write straight to our stdout and stderr, and rank 0 reads our stdin. Each has a session of
//! its own, so that a signal reaches it once, through us, and reaches its children too.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use estafet_bootstrap::Exchange;
use estafet_engine::notice;
use estafet_sys::CpuSet;
use nix::sys::signal::{SigHandler, SigSet, Signal, killpg, raise};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpid, getppid, setsid};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit, WaitId, WaitIdOptions, getrlimit, setrlimit, waitid};

use crate::binding::Binding;
use crate::{Setup, mpir};

pub const MOST_RANKS: i64 = 4096;
/// The descriptors that we need beside one for each rank.
const OWN_DESCRIPTORS: u64 = 32;
const FORWARDED: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGCONT,
];
/// After a failure, the others get a moment to report what they saw of it, and then one to clean up.
const ENDING: [(Duration, Signal); 2] =
    [(Duration::from_millis(500), Signal::SIGTERM), (Duration::from_secs(3), Signal::SIGKILL)];

/// The ranks that have not been reaped, so their pids are still theirs. Dropping it kills them.
#[derive(Default)]
struct Ranks {
    by_pid: HashMap<Pid, usize>,
    /// The status of the first that failed, and when it did.
    failure: Option<(u8, Instant)>,
}

impl Ranks {
    fn signal(&self, signal: Signal) {
        // It fails only for a group that has ended.
        for &pid in self.by_pid.keys() {
            _ = killpg(pid, signal);
        }
    }

    /// Collects the rank with this pid, if it has ended.
    fn reap(&mut self, pid: Pid) -> Option<()> {
        let id = WaitId::Pid(rustix::process::Pid::from_raw(pid.as_raw())?);
        let rank = *self.by_pid.get(&pid)?;
        let ended =
            waitid(id.clone(), WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).ok()??;
        let (status, how) = match (ended.exit_status(), ended.terminating_signal()) {
            (Some(code), _) => (code as u8, format!("exited with status {code}")),
            (_, signal) => {
                let signal = signal?;
                (
                    128 + signal as u8,
                    format!(
                        "was killed by signal {signal}{}",
                        Signal::try_from(signal).map_or(String::new(), |name| format!(" ({name})"))
                    ),
                )
            }
        };
        if status != 0 && self.failure.is_none() {
            notice(&format!("rank {rank} (pid {pid})"), format_args!("{how}; ending the job"));
            self.failure = Some((status, Instant::now()));
        }
        if self.failure.is_some() {
            // Whatever it has started goes too, while its pid still names the group.
            let _ = killpg(pid, Signal::SIGKILL);
        }
        self.by_pid.remove(&pid);
        waitid(id, WaitIdOptions::EXITED).ok().map(drop)
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

/// How to start a job.
pub struct Shape {
    pub size: usize,
    pub binding: Binding,
    /// The ranks wait in start-up for our first SIGUSR1.
    pub hold: bool,
}

/// Runs `words` as a job, and returns the status of the first rank that fails.
pub fn run(setup: &Setup, Shape { size, binding, hold }: Shape, words: &[OsString]) -> Result<ExitCode> {
    let mut places = binding.places().into_iter().cycle();
    let handled: SigSet = FORWARDED.into_iter().chain([Signal::SIGCHLD, Signal::SIGTSTP]).collect();
    handled.thread_block()?;
    restore_sigchld()?;
    allow_descriptors(size as u64 + OWN_DESCRIPTORS)?;
    let signals = SignalFd::with_flags(&handled, nix::sys::signalfd::SfdFlags::SFD_CLOEXEC)?;
    let mut ranks = Ranks::default();
    let mut pids = Vec::new();
    let is_debugged = mpir::is_being_debugged();
    let mut exchange = Exchange::new(size, hold || is_debugged)?;
    for rank in 0..size {
        let mut command = setup.command(words);
        detach(command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() }), places.next());
        let child =
            exchange.spawn(&mut command).with_context(|| format!("cannot start {:?} as rank {rank}", words[0]))?;
        ranks.by_pid.insert(Pid::from_raw(child.id() as i32), rank);
        pids.push(child.id());
    }
    mpir::announce(&words[0], &pids);
    if is_debugged && !hold {
        exchange.release();
    }
    let exchange = Arc::new(exchange);
    let mut holder = hold.then(|| Arc::clone(&exchange));
    std::thread::spawn(move || {
        exchange.serve(|pids| {
            if hold {
                list_held(pids)
            }
        })
    });

    let mut ending = ENDING.iter().peekable();
    while !ranks.by_pid.is_empty() {
        let left = ranks.failure.zip(ending.peek()).map(|((_, when), (after, _))| after.saturating_sub(when.elapsed()));
        match poll(&mut [PollFd::new(&signals, PollFlags::IN)], left.map(Timespec::try_from).transpose()?.as_ref()) {
            Ok(0) => ending.next().into_iter().for_each(|&(_, signal)| ranks.signal(signal)),
            Ok(_) => take_signal(&signals, &mut ranks, &mut holder)?,
            Err(_) => {}
        }
    }
    Ok(ranks.failure.map_or(0, |(status, _)| status).into())
}

/// Raises the soft limit, as far as the hard one lets it.
fn allow_descriptors(needed: u64) -> rustix::io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.map(|current| current.max(needed).min(maximum.unwrap_or(u64::MAX)));
    setrlimit(Resource::Nofile, Rlimit { current, maximum })
}

fn list_held(pids: &[u32]) {
    for (rank, pid) in pids.iter().enumerate() {
        notice(&format!("rank {rank} (pid {pid})"), "held");
    }
    notice("all ranks are held", format_args!("release them with `kill -USR1 {}`", getpid()));
}

fn take_signal(signals: &SignalFd, ranks: &mut Ranks, holder: &mut Option<Arc<Exchange>>) -> Result<()> {
    let Some(info) = signals.read_signal()? else { return Ok(()) };
    match Signal::try_from(info.ssi_signo as i32)? {
        Signal::SIGCHLD => {
            // When several have ended, the signal names the first.
            let pids = [Pid::from_raw(info.ssi_pid as i32)].into_iter().chain(ranks.by_pid.keys().copied());
            for pid in pids.collect::<Vec<_>>() {
                _ = ranks.reap(pid);
            }
        }
        Signal::SIGTSTP => {
            ranks.signal(Signal::SIGSTOP);
            raise(Signal::SIGSTOP)?;
        }
        Signal::SIGUSR1 if let Some(exchange) = holder.take() => exchange.release(),
        signal => ranks.signal(signal),
    }
    Ok(())
}

/// If whoever started us ignores SIGCHLD, so do we, and the kernel would discard the ranks' statuses.
#[expect(unsafe_code)]
fn restore_sigchld() -> nix::Result<SigHandler> {
    // SAFETY: it installs no handler.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }
}

/// Gives the child its own session, its CPUs and no blocked signals, and has it killed if we are.
#[expect(unsafe_code)]
fn detach(command: &mut Command, place: Option<CpuSet>) {
    let launcher = getpid();
    let in_child = move || {
        setsid()?;
        place.iter().try_for_each(CpuSet::bind_current_thread)?;
        SigSet::empty().thread_set_mask()?;
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != launcher {
            raise(Signal::SIGKILL)?;
        }
        Ok(())
    };
    // SAFETY: it makes plain system calls, and does not allocate.
    unsafe { command.pre_exec(in_child) };
}
