//! Running a program under a watchdog.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process, kill_process_group};

const WATCHDOG: Duration = Duration::from_secs(240);
const NOBODY: u32 = 65534;
/// Keeps a job that is not on hosts of its own to loopback.
pub(crate) const INTERFACES: &str = "ESTAFET_MCA_btl_tcp_if_include";

pub(crate) fn isolated(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if ["ESTAFET_", "OMPI_", "FI_", "I_MPI_", "MPIR_"].iter().any(|start| name.to_string_lossy().starts_with(start))
        {
            command.env_remove(name);
        }
    }
    // It has no parameter files, and nothing is written there.
    command.env("HOME", env!("CARGO_MANIFEST_DIR"));
    command.env(INTERFACES, "lo");
    command
}

/// What a program did.
#[derive(Debug, Default)]
pub struct Ended {
    /// As a shell would give it.
    pub status: i32,
    /// What it printed.
    pub stdout: String,
    /// What it complained of.
    pub stderr: String,
}

/// A program that has been started, in a process group of its own.
pub struct Running {
    child: Child,
    /// Lines, each marked true if it is from stdout.
    lines: mpsc::Receiver<(bool, String)>,
    seen: Ended,
    deadline: Instant,
}

/// Starts `command`.
pub fn start(command: &mut Command) -> Running {
    start_with(command, Stdio::null())
}

/// The same with that `input`, which the command does not keep.
pub fn start_with(command: &mut Command, input: Stdio) -> Running {
    if [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .any(|word| word.to_string_lossy().contains("unshare"))
    {
        crate::needs("Namespaces");
    }
    let started = command.process_group(0).stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = started.unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
    command.stdin(Stdio::null());
    let (sender, lines) = mpsc::channel();
    let pipes: [Box<dyn Read + Send>; 2] =
        [Box::new(child.stdout.take().unwrap()), Box::new(child.stderr.take().unwrap())];
    for (pipe, is_stdout) in pipes.into_iter().zip([true, false]) {
        let sender = sender.clone();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send((is_stdout, String::from_utf8_lossy(&line).into_owned())))
        });
    }
    Running { child, lines, seen: Ended::default(), deadline: Instant::now() + WATCHDOG }
}

/// Runs `command` until it, and all that share its output, have ended.
pub fn finish(command: &mut Command) -> Ended {
    start(command).finish()
}

impl Running {
    /// Gives it longer than the usual watchdog does.
    pub fn within(mut self, time: Duration) -> Self {
        self.deadline = Instant::now() + time;
        self
    }

    /// Takes in one line, or returns false at the end.
    fn read(&mut self) -> bool {
        match self.lines.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
            Ok((true, line)) => self.seen.stdout += &(line + "\n"),
            Ok((false, line)) => self.seen.stderr += &(line + "\n"),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => {
                panic!("the watchdog has fired:\n{}\n{}", self.seen.stdout, self.seen.stderr)
            }
        }
        true
    }

    /// Waits until it has printed `text` that many times.
    pub fn await_output(&mut self, text: &str, times: usize) {
        while self.seen.stdout.matches(text).count() < times {
            assert!(self.read(), "it ended without printing {text:?}: {:?}", self.seen);
        }
    }

    /// What it has printed by now.
    pub fn output_so_far(&mut self) -> &str {
        for (is_stdout, line) in self.lines.try_iter() {
            *if is_stdout { &mut self.seen.stdout } else { &mut self.seen.stderr } += &(line + "\n");
        }
        &self.seen.stdout
    }

    /// Signals the program itself.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until it, and all that share its output, have ended.
    pub fn finish(mut self) -> Ended {
        while self.read() {}
        let status = self.child.wait().unwrap();
        Ended {
            status: status.code().or(status.signal().map(|signal| 128 + signal)).unwrap(),
            ..std::mem::take(&mut self.seen)
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Launchers take their ranks along when they are asked to end.
        for signal in [Signal::TERM, Signal::KILL] {
            if matches!(self.child.try_wait(), Ok(None)) {
                let _ = kill_process_group(Pid::from_child(&self.child), signal);
                std::thread::sleep(Duration::from_secs(3));
            }
        }
    }
}

impl Ended {
    /// It succeeded.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.status == 0, "status {}\n{}\n{}", self.status, self.stdout, self.stderr);
        self
    }

    /// It succeeded, and stderr holds nothing but counters that were asked for.
    #[track_caller]
    pub fn quiet(self) -> Self {
        let ended = self.ok();
        // `mpirun` complains when the daemon that it has forked for another host has already called `exec`.
        let is_expected = |line: &str| line.contains(" eager_sends=") || line.contains("plm:rsh: Warning: setpgid");
        assert!(ended.stderr.lines().all(is_expected), "{}", ended.stderr);
        ended
    }

    /// The same for a job so large that a rank may have to wait 10 s for a CPU, and be reported for it.
    #[track_caller]
    pub fn quiet_but_for_delays(mut self) -> Self {
        self.stderr = self.stderr.split_inclusive('\n').filter(|line| !line.contains("has not answered")).collect();
        self.quiet()
    }

    /// Stderr holds every one of `parts`.
    #[track_caller]
    pub fn saying(self, parts: &[&str]) -> Self {
        assert!(parts.iter().all(|part| self.stderr.contains(part)), "expected {parts:?} in:\n{}", self.stderr);
        self
    }

    /// It failed, and stderr holds every one of `parts`.
    #[track_caller]
    pub fn failed(self, parts: &[&str]) -> Self {
        assert!(self.status != 0, "it succeeded:\n{}\n{}", self.stdout, self.stderr);
        self.saying(parts)
    }

    /// The value of a counter in each line that `pml_show_counters` has printed.
    pub fn counters(&self, name: &str) -> Vec<u64> {
        let values = self.stderr.split_whitespace().filter_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        values.map(|value| value.parse().unwrap()).collect()
    }

    /// It succeeded, and that many ranks have each sent messages through Estafet.
    #[track_caller]
    pub fn carried_by_estafet(self, ranks: usize) -> Self {
        let ended = self.ok();
        let sends = ended.counters("eager_sends").into_iter().zip(ended.counters("rendezvous_sends"));
        assert_eq!(sends.filter(|(eager, rendezvous)| eager + rendezvous > 0).count(), ranks, "{}", ended.stderr);
        ended
    }
}

/// A copy of the installation, in a directory that anybody may use.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    /// Makes one.
    pub fn create() -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        finish(Command::new("cp").arg("-r").arg(crate::prefix().join(".")).arg(sandbox.path())).ok();
        finish(Command::new("chmod").args(["-R", "a+rX"]).arg(sandbox.path())).ok();
        std::fs::set_permissions(sandbox.path(), PermissionsExt::from_mode(0o777)).unwrap();
        sandbox
    }

    /// Its prefix.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Copies a program in.
    pub fn add(&self, program: &Path) -> PathBuf {
        // By another process: a file that any thread of ours has open for writing cannot be run.
        finish(Command::new("install").arg(program).arg(self.path())).ok();
        self.path().join(program.file_name().unwrap())
    }

    /// Has `command` run here, without privileges, and with at most 1024 descriptors.
    pub fn unprivileged(&self, command: &Command) -> Command {
        let mut limited = crate::around(&["prlimit", "--nofile=1024"], command);
        limited.current_dir(self.path()).env("HOME", self.path()).env("TMPDIR", self.path());
        if geteuid().is_root() {
            limited.uid(NOBODY).gid(NOBODY);
        }
        limited
    }
}
