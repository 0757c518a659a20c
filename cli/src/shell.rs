//! `estafet env`: changes to the environment, as a script.

use std::ffi::OsStr;

use anyhow::{Context, Result, ensure};

use crate::switch::Change;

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
fn quote(text: impl AsRef<OsStr>) -> Result<String> {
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
                    Self::Modulefile => format!("setenv {variable} {value}\n"),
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

    pub fn script(self, changes: &[Change]) -> Result<String> {
        let heading = if matches!(self, Self::Modulefile) { "#%Module1.0\n" } else { "" };
        [Ok(heading.into())].into_iter().chain(changes.iter().map(|change| self.line(change))).collect()
    }
}
