//! Tests whose body runs as the ranks of a job.
//!
//! The test program starts itself under a launcher, asking for that one test. In a rank, the
//! test's first job runs its body and exits, so jobs of one test differ only in how they are started.

use std::ffi::OsString;
use std::process::Command;

use crate::{Ended, Sandbox, finish, hosts, prefix, program};

const CASE: &str = "TEST_CASE";

/// In a rank: what was given to [`Job::case`].
pub fn case() -> String {
    std::env::var(CASE).unwrap_or_default()
}

/// The command that runs `body`, a closure written in the test itself, as one rank of any launcher's job.
pub fn as_rank(case: &str, body: impl FnOnce()) -> Command {
    let path = std::any::type_name_of_val(&body);
    if std::env::var_os(CASE).is_some() {
        body();
        std::process::exit(0);
    }
    let test = path.split_once("::").unwrap().1.trim_end_matches("::{{closure}}");
    let own = std::env::current_exe().unwrap();
    // A name that matched no test would pass for a success.
    let listed = finish(program(&own).args(["--list", "--exact", test]));
    assert!(listed.stdout.starts_with(test), "the body of a job must be a closure in its test, not in {test}");
    let mut command = program(own);
    command.args(["--exact", test, "--nocapture", "--quiet"]).env(CASE, case);
    command
}

/// How to start a job.
#[derive(Clone, Default)]
pub struct Job<'a> {
    ranks: usize,
    params: Vec<String>,
    case: String,
    around_job: Vec<OsString>,
    around_rank: Vec<OsString>,
    sandbox: Option<&'a Sandbox>,
    /// The set-up, and the hosts that the ranks take in turn.
    hosts: Option<(String, &'a str)>,
}

impl<'a> Job<'a> {
    /// With this many ranks.
    pub fn of(ranks: usize) -> Self {
        Self { ranks, ..Self::default() }
    }

    /// Sets a parameter.
    pub fn mca(mut self, name: &str, value: &str) -> Self {
        self.params.extend(["--mca", name, value].map(String::from));
        self
    }

    /// Gives the launcher an option.
    pub fn option(mut self, option: &str) -> Self {
        self.params.push(option.into());
        self
    }

    /// Gives the ranks a word to read with [`case`].
    pub fn case(self, case: impl ToString) -> Self {
        Self { case: case.to_string(), ..self }
    }

    /// Starts the launcher through this command.
    pub fn around_job(self, words: &[&str]) -> Self {
        Self { around_job: words.iter().map(Into::into).collect(), ..self }
    }

    /// Starts each rank through this command.
    pub fn around_rank(self, words: &[&str]) -> Self {
        Self { around_rank: words.iter().map(Into::into).collect(), ..self }
    }

    /// Runs on the hosts that `setup` makes, with no interface named. `places` has a letter for each
    /// rank's host, and starts over when it runs out.
    pub fn on_hosts(self, setup: &str, places: &'a str) -> Self {
        Self { hosts: Some((setup.into(), places)), ..self }
    }

    /// Runs without privileges.
    pub fn unprivileged(self, sandbox: &'a Sandbox) -> Self {
        Self { sandbox: Some(sandbox), ..self }
    }

    /// Runs `body`, a closure written in the test itself, in every rank.
    pub fn run(self, body: impl FnOnce()) -> Ended {
        finish(&mut self.command(body))
    }

    /// The same over shared memory and then over TCP. Both must be [quiet](Ended::quiet).
    pub fn run_on_each(self, body: impl FnOnce() + Copy) {
        for btl in ["self,sm", "self,tcp"] {
            drop(self.clone().mca("btl", btl).run(body).quiet());
        }
    }

    /// The command that would.
    pub fn command(self, body: impl FnOnce()) -> Command {
        let rank = as_rank(&self.case, body);
        let own = std::path::PathBuf::from(rank.get_program());
        let (prefix, own) =
            self.sandbox.map_or((prefix(), own.clone()), |sandbox| (sandbox.path().into(), sandbox.add(&own)));
        let words = [self.around_job, vec![prefix.join("bin/estafet").into()]].concat();
        let mut command = program(&words[0]);
        command.args(&words[1..]).args(["run", "-n", &self.ranks.to_string()]).args(self.params);
        if let Some((_, places)) = self.hosts {
            let host = format!("$(echo {places} | cut -c $((ESTAFET_RANK % {} + 1)))", places.len());
            command.args(["sh", "-c", &format!("exec sh \"$0\" on {host} \"$@\""), &hosts::script()]);
        }
        command.args(self.around_rank);
        command.arg(own).args(rank.get_args()).env(CASE, self.case);
        match (self.sandbox, self.hosts) {
            (Some(sandbox), _) => sandbox.unprivileged(&command),
            (_, Some((setup, _))) => hosts::on_hosts(&setup, &command),
            _ => command,
        }
    }
}
