//! `estafet env`: changes to the environment, as a script.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::mpi::Host;

/// One change to the environment.
pub enum Change {
    Set(String, OsString),
    /// Puts `first` at the head of a list of paths, which starts as `otherwise` if it is not set.
    Prepend {
        variable: &'static str,
        first: PathBuf,
        otherwise: Option<&'static str>,
    },
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    /// For sh, bash and zsh: eval "$(estafet env)"
    #[default]
    Sh,
    /// For csh and tcsh: eval "`estafet env --format csh`"
    Csh,
    /// A Tcl modulefile, for Environment Modules and Lmod
    Modulefile,
}

/// `text` as one word with no special meaning left in it. A backslash does that in all three
/// languages, where quotes do not.
pub fn quote(text: impl AsRef<OsStr>) -> Result<String> {
    let text = text.as_ref();
    let plain = text.to_str().filter(|text| !text.contains(char::is_control));
    let text = plain.with_context(|| format!("{text:?} cannot be written into a script; use printable UTF-8"))?;
    let special = |c: char| c.is_ascii() && !c.is_alphanumeric() && !"/._-+,:".contains(c);
    let escaped = text.chars().flat_map(|c| special(c).then_some('\\').into_iter().chain([c]));
    Ok(if text.is_empty() { "\"\"".into() } else { escaped.collect() })
}

impl Format {
    fn line(self, change: &Change) -> Result<String> {
        match change {
            Change::Set(variable, value) => {
                let legal = variable.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
                ensure!(legal, "{variable:?} cannot be the name of a variable");
                let value = quote(value)?;
                Ok(match self {
                    Self::Sh => format!("export {variable}={value};\n"),
                    Self::Csh => format!("setenv {variable} {value};\n"),
                    Self::Modulefile => format!("$assign {variable} {value}\n"),
                })
            }
            Change::Prepend { variable, first, otherwise: None } => {
                let first = quote(first)?;
                Ok(match self {
                    Self::Sh => format!("export {variable}={first}\"${{{variable}:+:${variable}}}\";\n"),
                    Self::Csh => format!("setenv {variable} {first}\"`printenv {variable} | sed s/^/:/`\";\n"),
                    Self::Modulefile => format!("prepend-path {variable} {first}\n"),
                })
            }
            Change::Prepend { variable, first, otherwise: Some(otherwise) } => {
                let first = quote(first)?;
                let otherwise = quote(otherwise)?;
                Ok(match self {
                    Self::Sh => format!(
                        "[ -n \"${{{variable}-}}\" ] || {variable}={otherwise};\n\
                         export {variable}={first}:\"${variable}\";\n"
                    ),
                    Self::Csh => format!(
                        "printenv {variable} > /dev/null || setenv {variable} {otherwise};\n\
                         setenv {variable} {first}:\"`printenv {variable}`\";\n"
                    ),
                    Self::Modulefile => {
                        format!("prepend-path {variable} {first}\nappend-path {variable} {otherwise}\n")
                    }
                })
            }
        }
    }

    /// The script that makes those `changes`, for `host` and the installation at `prefix`.
    pub fn script(self, changes: &[Change], prefix: &Path, host: &Host) -> Result<String> {
        let heading = match self {
            Self::Modulefile => modulefile_heading(prefix, host)?,
            _ => String::new(),
        };
        [Ok(heading)].into_iter().chain(changes.iter().map(|change| self.line(change))).collect()
    }
}

fn modulefile_heading(prefix: &Path, host: &Host) -> Result<String> {
    let summary = quote(format!("Estafet {} carries the messages of {host}", crate::VERSION))?;
    // `man` finds the pages from PATH.
    let bin = quote(prefix.join("bin"))?;
    Ok(format!(
        "#%Module1.0
proc ModulesHelp {{}} {{
    puts stderr {summary}
    puts stderr {{Run programs with mpirun as usual. Under Open MPI, one job opts out with --mca pml ob1.}}
    puts stderr {{`estafet doctor` checks a host, and `man estafet` has the rest.}}
}}
module-whatis {summary}
prepend-path PATH {bin}
# Only pushenv restores a variable on unloading. Environment Modules has it from 5.1.
set assign [expr {{[llength [info commands pushenv]] ? {{pushenv}} : {{setenv}}}}]
"
    ))
}
