//! What this machine lacks for the tests, and the tests that are left out for it. With `CI` set, a lack is an error.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use crate::shell::{output, run};

/// A test that needs something missing panics with this and the need's name. `TEST_WITHOUT` lists those names.
const MARKER: &str = "left out for lack of ";
/// What a failure says when a program, header or library is not installed.
const NOT_INSTALLED: [&str; 4] = ["No such file or directory", "not found", "cannot run", "unable to find"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Cxx,
    Packages,
    Conda,
    Namespaces,
    Tun,
}

/// Why something is missing, and what has been left out for it.
struct Lack {
    why: String,
    left_out: Vec<String>,
}

#[derive(Default)]
pub struct Machine(Mutex<BTreeMap<Need, Lack>>);

impl Machine {
    fn lacks(&self) -> std::sync::MutexGuard<'_, BTreeMap<Need, Lack>> {
        self.0.lock().expect("no thread panics with it")
    }

    /// Takes note of the `outcome` of looking for `need`.
    pub fn find(&self, need: Need, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if std::env::var_os("CI").is_none() => {
                self.lacks().insert(need, Lack { why: format!("{error:#}"), left_out: Vec::new() });
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub fn find_kernel_features(&self) -> Result<()> {
        let unshare = "--map-root-user --net --mount --pid --fork --mount-proc true";
        let namespaces = output(Command::new("unshare").args(unshare.split(' ')));
        self.find(Need::Namespaces, namespaces.map(drop).context("user namespaces are not allowed"))?;
        let tun = File::options().read(true).write(true).open("/dev/net/tun");
        self.find(Need::Tun, tun.map(drop).context("/dev/net/tun cannot be opened"))
    }

    pub fn has(&self, need: Need) -> bool {
        !self.lacks().contains_key(&need)
    }

    /// Whether `what` can run. Otherwise it is listed.
    pub fn allows(&self, what: &str, needs: &[Need]) -> bool {
        let mut lacks = self.lacks();
        let lack = lacks.iter_mut().find(|(need, _)| needs.contains(need));
        lack.map(|(_, lack)| lack.left_out.push(what.into())).is_none()
    }

    /// Runs `cargo test`. A test may fail only for what is missing.
    pub fn run_tests(&self, cargo: &mut Command) -> Result<()> {
        let missing = Vec::from_iter(self.lacks().keys().copied());
        if missing.is_empty() {
            return run(cargo);
        }
        run(Command::new(cargo.get_program())
            .current_dir(crate::shell::root())
            .args(cargo.get_args())
            .arg("--no-run"))?;
        let (printed, pipe) = std::io::pipe()?;
        cargo.env("TEST_WITHOUT", format!("{missing:?}")).env("RUST_BACKTRACE", "0");
        let mut child = cargo.stdout(pipe.try_clone()?).stderr(pipe).spawn()?;
        cargo.stdout(Stdio::null()).stderr(Stdio::null());
        let mut text = String::new();
        for line in BufReader::new(printed).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned() + "\n";
            if line.ends_with("... ok\n") {
                print!("{line}");
            }
            text += &line;
        }
        child.wait()?;
        ensure!(!text.contains("process didn't exit successfully"), "a test program has crashed:\n{text}");

        let mut failures = String::new();
        for (name, said) in failed_tests(&text) {
            let is_cause = |need: &Need| match need {
                Need::Packages => NOT_INSTALLED.iter().any(|words| said.contains(words)),
                need => said.contains(&format!("{MARKER}{need:?}")),
            };
            if self.allows(name, &Vec::from_iter(missing.iter().copied().filter(is_cause))) {
                failures += &format!("\n---- {name} ----\n{said}");
            }
        }
        ensure!(failures.is_empty(), "tests have failed:{failures}");
        Ok(())
    }

    pub fn list_what_was_left_out(&self) {
        for Lack { why, left_out } in self.lacks().values() {
            println!("\nLeft out, since {}:", why.trim());
            left_out.iter().for_each(|what| println!("    {what}"));
        }
        println!("\nAll that has run has passed.");
    }
}

/// The name and the output of each test that has failed, from what `cargo test` has printed. That output may quote the
/// test harnesses of a job's ranks, so only a line of Cargo's own ends a test program's last report.
fn failed_tests(printed: &str) -> impl Iterator<Item = (&str, &str)> {
    let programs = printed.split("\nerror: test failed");
    programs.flat_map(|text| text.split("\n---- ").skip(1)).filter_map(|report| report.split_once(" stdout ----\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_keeps_what_follows_the_summary_of_a_rank() {
        let said = "status 101\nfailures:\n    job\ncannot run ss\n\nfailures:\n    job\n";
        let printed = format!("failures:\n\n---- job stdout ----\n{said}\nerror: test failed\nnot found\n");
        assert_eq!(Vec::from_iter(failed_tests(&printed)), [("job", said)]);
    }
}
