//! `estafet doctor`: whether this host, or those of a launcher, are fit for jobs, and what to do if it is not.

mod cluster;
mod host;
mod mpi_job;
mod trial;

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use estafet_bootstrap::{apparent_place, is_launched};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::mpi::Host;
use crate::setup::Setup;
use crate::{VERSION, print, switch};

const LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.mpich"];
const WIDTH: usize = 110;
/// That of the two columns before the text.
const MARGIN: &str = "                       ";

#[derive(clap::Args)]
pub struct Options {
    /// Fail on a warning too, as a node's health check should
    #[arg(long)]
    strict: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true)]
    as_rank: bool,
    #[arg(long, hide = true, value_name = "LIBRARY")]
    as_rank_of: Option<PathBuf>,
}

/// What a check has found. The second text is the remedy.
#[derive(PartialEq, Serialize, Deserialize)]
enum Finding {
    Fine(String),
    /// Jobs run, but more slowly, or only some of them.
    Warning(String, String),
    Error(String, String),
}

impl Finding {
    fn warning(what: impl ToString, remedy: impl ToString) -> Self {
        Self::Warning(what.to_string(), remedy.to_string())
    }

    /// Of a message that ends in its remedy, as ours do.
    fn from_message(make: fn(String, String) -> Self, message: &str, otherwise: &str) -> Self {
        let (what, remedy) = message.split_once("; ").unwrap_or((message, otherwise));
        make(what.into(), remedy.into())
    }

    /// The verdict, what has been found, and the remedy.
    fn parts(&self) -> (&str, &String, Option<&String>) {
        match self {
            Self::Fine(what) => ("ok", what, None),
            Self::Warning(what, remedy) => ("warning", what, Some(remedy)),
            Self::Error(what, remedy) => ("ERROR", what, Some(remedy)),
        }
    }

    fn text(&self, subject: &str) -> String {
        let (verdict, what, remedy) = self.parts();
        let fill = |head: &str, text: &str| {
            let options = textwrap::Options::new(WIDTH).initial_indent(head).subsequent_indent(MARGIN);
            textwrap::fill(text, options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation)) + "\n"
        };
        let remedy = remedy.map(|remedy| fill(MARGIN, &format!("Remedy: {remedy}.")));
        fill(&format!("{verdict:9}{subject:14}"), what) + &remedy.unwrap_or_default()
    }
}

fn mpis(setup: &Setup) -> Vec<Finding> {
    let mut seen = HashSet::new();
    let mut findings = Vec::new();
    for launcher in LAUNCHERS.iter().flat_map(which::which_all).flatten() {
        let path = launcher.display();
        let host = Host::of(launcher.as_os_str());
        // One MPI has several launchers in one directory.
        let name = host
            .as_ref()
            .map_or_else(|_| launcher.canonicalize().unwrap_or_default().display().to_string(), Host::to_string);
        if seen.insert((launcher.parent().and_then(|it| it.canonicalize().ok()), name.clone())) {
            let tried =
                host.and_then(|host| switch::changes(setup, &host).and_then(|_| mpi_job::run(setup, &host, &launcher)));
            findings.push(match tried {
                Ok(()) => Finding::Fine(format!("{name} has run a job on Estafet: estafet exec {path} ...")),
                Err(error) => Finding::from_message(Finding::Warning, &format!("{error:#}"), "use another MPI"),
            });
        }
    }
    let none = || {
        Finding::warning(
            "no mpirun or mpiexec is on PATH",
            "load your MPI's module, unless you use only Estafet's own API",
        )
    };
    findings.extend(findings.is_empty().then(none));
    findings
}

/// Prints each finding as it comes, or all as JSON at the end.
pub fn doctor(setup: &Setup, options: &Options) -> Result<ExitCode> {
    if let Some(library) = &options.as_rank_of {
        return mpi_job::rank(library);
    } else if options.as_rank {
        return trial::rank();
    }
    let mut is_fit = true;
    let mut findings = Vec::new();
    let mut tell = |subject: &str, finding: Finding| {
        is_fit &= matches!(finding, Finding::Fine(_)) || !(options.strict || matches!(finding, Finding::Error(..)));
        let (verdict, what, remedy) = finding.parts();
        findings.push(json!({ "check": subject, "verdict": verdict.to_lowercase(), "found": what, "remedy": remedy }));
        print(&if options.json { String::new() } else { finding.text(subject) }).map(drop)
    };
    match apparent_place().filter(|&(_, size)| size > 1 && is_launched(&setup.settings)).map(|_| setup.builder().init())
    {
        None => check(setup, tell)?,
        Some(Ok(world)) => {
            let is_reporter = world.rank() == 0;
            cluster::check(setup, world, tell)?;
            if !is_reporter {
                return Ok(ExitCode::SUCCESS);
            }
        }
        Some(Err(error)) => {
            tell("hosts", Finding::Fine(format!("this one is checked by itself, as {error}")))?;
            check(setup, tell)?;
        }
    }
    if options.json {
        print(&format!("{}\n", json!({ "version": 1, "estafet": VERSION, "passed": is_fit, "findings": findings })))?;
    }
    Ok(if is_fit { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Only a transfer that fails is an error.
fn check(setup: &Setup, mut tell: impl FnMut(&str, Finding) -> Result<()>) -> Result<()> {
    let settings = &setup.settings;
    let (findings, has_rdma) = host::all(settings);
    findings.into_iter().try_for_each(|(subject, finding)| tell(subject, finding))?;
    mpis(setup).into_iter().try_for_each(|finding| tell("MPI", finding))?;
    for transport in
        ["sm", "tcp", "verbs"].into_iter().filter(|&name| setup.allows(name) && (name != "verbs" || has_rdma))
    {
        let outcome = trial::run(setup, transport)?;
        if let (Ok(is_direct), "sm") = (&outcome, transport) {
            tell("CMA", host::cma(settings, *is_direct))?;
        }
        let fine = |_| Finding::Fine(format!("two ranks have swapped short and long messages by {transport}"));
        let remedy = format!("fix that, or leave it out with btl=^{transport}");
        let failed = |why: String| Finding::from_message(Finding::Error, &format!("by {transport}, {why}"), &remedy);
        tell("transfer", outcome.map_or_else(failed, fine))?;
    }
    Ok(())
}
