//! `estafet profile`: where a job's time in MPI has gone.
//!
//! | Module | Its job |
//! |---|---|
//! | `report` | What the ranks' files add up to, and what is saved |
//! | `advice` | What might help |
//! | `summary`, `page` | The same for a terminal, and for a browser |

mod advice;
mod page;
mod report;
mod summary;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use estafet_engine::PROFILE_DIRECTORY;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use report::Profile;

use crate::{Setup, output, print, switch};

#[derive(clap::Args)]
pub struct Options {
    /// Write NAME.json and NAME.html, in a directory that all hosts share
    #[arg(short, long, value_name = "NAME", default_value = "estafet-profile")]
    output: PathBuf,
    /// Run nothing, and show a profile that was saved, or the files that ranks have left in a directory
    #[arg(long, value_name = "PATH", conflicts_with = "command")]
    show: Option<PathBuf>,
    /// The launcher and its arguments
    #[arg(required_unless_present = "show", trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    fn file(&self, extension: &str) -> PathBuf {
        self.output.with_added_extension(extension)
    }

    fn save(&self, profile: &Profile) -> Result<String> {
        let (json, html) = (self.file("json"), self.file("html"));
        output::write(&json, &profile.to_json()?)?;
        output::write(&html, &page::html(profile))?;
        Ok(format!("{}\nThe details are in {} and {}.\n", summary::text(profile), html.display(), json.display()))
    }
}

/// Waits for the job to end. An interrupt from the terminal reaches it by itself, and a request to end is passed on.
fn run_to_end(command: &mut Command) -> Result<ExitStatus> {
    let mut job = command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    signals.thread_block()?;
    loop {
        if let Some(status) = job.try_wait()? {
            return Ok(status);
        }
        if let signal @ (Signal::SIGTERM | Signal::SIGHUP) = signals.wait()? {
            kill(Pid::from_raw(job.id() as i32), signal)?;
        }
    }
}

fn show(options: &Options, path: &Path) -> Result<ExitCode> {
    if !path.is_dir() {
        let profile = Profile::load(path)?;
        output::write(&options.file("html"), &page::html(&profile))?;
        return print(&summary::text(&profile));
    }
    let profile = Profile::gather(path, String::new())?;
    ensure!(!profile.jobs.is_empty(), "{} holds no rank's file", path.display());
    print(&options.save(&profile)?)
}

/// The summary goes to standard error, so that the job's own output stays as it is. The status is the job's.
pub fn profile(setup: &Setup, options: &Options) -> Result<ExitCode> {
    if let Some(path) = &options.show {
        return show(options, path);
    }
    ["json", "html"].into_iter().try_for_each(|extension| output::check_writable(&options.file(extension)))?;
    let beside = std::path::absolute(options.file("json"))?.with_file_name("");
    let directory = tempfile::Builder::new().prefix(".estafet-profile-").tempdir_in(beside)?;
    let path = directory.path().to_str().context("that directory's name is not UTF-8; give --output another")?;
    let setup = setup.with_all(&[(PROFILE_DIRECTORY.spec.name.into(), path.into())])?;
    let status = run_to_end(&mut switch::command(&setup, &options.command)?)?;
    let words = Vec::from_iter(options.command.iter().map(|word| word.to_string_lossy()));
    let profile = Profile::gather(directory.path(), words.join(" "))?;
    if profile.jobs.is_empty() {
        eprintln!("estafet: there is no profile, since no rank has reached MPI_Finalize on Estafet");
    } else {
        eprint!("\n{}", options.save(&profile)?);
    }
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}
