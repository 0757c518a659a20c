//! One MPI job under a watchdog, on either PML.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use super::Network;
use crate::shell::{prefix, root};

#[derive(Clone, Copy, PartialEq)]
pub enum Pml {
    Ob1,
    Estafet,
}

pub struct Job {
    pub network: Network,
    pub ranks: usize,
    pub words: Vec<OsString>,
    pub directory: PathBuf,
    pub seconds: u32,
}

pub struct Output {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command) -> Result<Self> {
        let output = command.stdin(Stdio::null()).output()?;
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ok(Self { succeeded: output.status.success(), stdout, stderr })
    }

    /// The number that follows each `mark` in standard error.
    pub fn numbers_after(&self, mark: &str) -> Vec<usize> {
        let starts = self.stderr.split(mark).skip(1);
        starts.filter_map(|text| text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()).collect()
    }

    /// By Estafet's counters: how many ranks have reported, and how many messages, collectives and one-sided calls they have made.
    pub fn traffic(&self) -> (usize, u64) {
        let words = || self.stderr.split_whitespace();
        let counter = |name| words().filter_map(move |word| word.strip_prefix(name)?.parse::<u64>().ok());
        (
            counter("eager_sends=").count(),
            ["eager_sends=", "rendezvous_sends=", "collectives=", "one_sided_calls="]
                .into_iter()
                .flat_map(counter)
                .sum(),
        )
    }
}

fn hosts_script() -> String {
    root().join("tests/hosts.sh").display().to_string()
}

fn watched(seconds: u32) -> Command {
    let mut command = Command::new("timeout");
    command.args(["-k", "5", &seconds.to_string()]);
    command
}

/// Runs the words that are added to it on the first of two hosts that are made for it.
pub fn isolated(seconds: u32) -> Command {
    let mut command = watched(seconds);
    let hosts = hosts_script();
    command.args(["sh", &hosts, "run", "host a b; wire a b e0 10.0.0.x/24", "sh", &hosts, "on", "a"]);
    command
}

impl Job {
    pub fn run(&self, pml: Pml) -> Result<Output> {
        let mut command = if self.network == Network::Hosts { isolated(self.seconds) } else { watched(self.seconds) };
        match pml {
            Pml::Ob1 => command.args(["mpirun.openmpi", "--mca", "pml", "ob1"]),
            Pml::Estafet => command.arg(prefix().join("bin/estafet")).args([
                "exec",
                "--mca",
                "pml_show_counters",
                "1",
                "mpirun.openmpi",
            ]),
        };
        command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
        if self.network == Network::Hosts {
            command.args([
                "--mca",
                "plm_rsh_agent",
                &format!("sh {} shell", hosts_script()),
                "--leave-session-attached",
            ]);
            // When a spawn finds the slots used up, the two daemons can each start a process with the same rank.
            command.args(["--mca", "if_base_do_not_resolve", "1", "--host", "a:16,b:16", "--map-by", "node"]);
            // Open MPI cannot know that these hosts have their cores in common.
            command.args(["--mca", "mpi_yield_when_idle", "1"]);
            // Debian turns off `pt2pt`, the only component that has windows between hosts.
            command.args(["--mca", "osc", "^ucx"]);
        } else {
            command.args(["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"]);
        }
        if self.network == Network::Tcp {
            command.args(["--mca", if pml == Pml::Ob1 { "btl" } else { "pml_estafet_btl" }, "self,tcp"]);
        }
        command.args(["--path", ".", "-n", &self.ranks.to_string()]).args(&self.words);
        Output::of(command.current_dir(&self.directory))
    }

    /// It must succeed, and on Estafet its counters must show traffic.
    pub fn expect(&self, pml: Pml) -> Result<Output> {
        let output = self.run(pml)?;
        ensure!(output.succeeded, "{:?} failed:\n{}\n{}", self.words, output.stdout, output.stderr);
        let (ranks, messages) = output.traffic();
        ensure!(pml == Pml::Ob1 || (ranks >= self.ranks && messages > 0), "Estafet did not carry {:?}", self.words);
        Ok(output)
    }
}

/// Runs each job on Estafet, and on ob1 if it fails there. None may pass on ob1 alone.
pub fn compare(title: &str, jobs: impl Iterator<Item = Job>, mark_of_success: &str) -> Result<()> {
    let passes = |output: &Output| {
        output.succeeded
            && [&output.stdout, &output.stderr].iter().any(|text| text.to_lowercase().contains(mark_of_success))
    };
    let mut passed = 0;
    let mut messages = 0;
    let mut on_neither = 0;
    let mut on_ob1_alone = Vec::new();
    for job in jobs {
        let output = job.run(Pml::Estafet)?;
        if passes(&output) {
            passed += 1;
            messages += output.traffic().1;
        } else if passes(&job.run(Pml::Ob1)?) {
            eprintln!(
                "{title}: {:?} at {} ranks passes on ob1 alone:\n{}{}",
                job.words, job.ranks, output.stdout, output.stderr
            );
            on_ob1_alone.push(job.words);
        } else {
            eprintln!("{title}: {:?} at {} ranks passes on neither", job.words, job.ranks);
            on_neither += 1;
        }
    }
    println!("{title}: {passed} pass, with {messages} operations through Estafet; {on_neither} fail on ob1 too");
    ensure!(on_ob1_alone.is_empty(), "these pass on ob1 alone: {on_ob1_alone:?}");
    ensure!(messages > 0, "Estafet carried nothing");
    Ok(())
}
