//! Where values come from, and which place wins.

use std::env;
use std::path::{Path, PathBuf};

use crate::{Assignment, Error, Level, Param, Value, file};

/// What a parameter's name follows in the environment.
pub const ENV_PREFIX: &str = "ESTAFET_MCA_";
/// Tells a program that is not part of the installation where that is.
pub const PREFIX_VARIABLE: &str = "ESTAFET_PREFIX";

/// Replaces the usual parameter files.
pub static PARAM_FILES: Param<Vec<PathBuf>> = Param::paths(
    "mca_base_param_files",
    "Parameter files to read in place of the user's and the installation's. The leftmost wins; \
     `none` reads neither. It has no effect inside those files.",
);

/// The places to take values from. The default is none at all.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// Assignments from anywhere but our files. Within a level, the last wins.
    pub assignments: Vec<Assignment>,
    /// The user's home directory.
    pub home: Option<PathBuf>,
    /// The installation's root.
    pub prefix: Option<PathBuf>,
    /// What the user is told of settings that could not be made assignments.
    pub warnings: Vec<String>,
}

impl Sources {
    /// This process's environment, and the files that it points to.
    pub fn from_environment() -> Self {
        let mut sources = Self {
            home: env::var_os("HOME").map(PathBuf::from),
            prefix: env::var_os(PREFIX_VARIABLE).map(PathBuf::from),
            ..Self::default()
        };
        sources.add_variables(ENV_PREFIX, Level::Environment);
        sources
    }

    /// Adds every environment variable whose name starts with `prefix`.
    pub fn add_variables(&mut self, prefix: &str, level: Level) {
        for (variable, text) in env::vars_os() {
            let variable = variable.to_string_lossy();
            if let Some(name) = variable.strip_prefix(prefix) {
                self.assignments.push(Assignment::new(name, &text.to_string_lossy(), level, &*variable));
            }
        }
    }

    /// All assignments, the weakest first.
    pub(crate) fn gather(&self) -> Result<Vec<Assignment>, Error> {
        let installed = |name| self.prefix.as_ref().map(|prefix| prefix.join("etc").join(name));
        let mut all = self.assignments.clone();
        all.extend(read_if_present(installed("estafet-mca-params-override.conf"), Level::Override)?);
        match chosen_files(&all) {
            Some(paths) => {
                for path in paths.iter().rev().filter(|path| *path != Path::new("none")) {
                    all.extend(file::read(path, Level::File)?);
                }
            }
            None => {
                let users = self.home.as_ref().map(|home| home.join(".estafet/mca-params.conf"));
                all.extend(read_if_present(installed("estafet-mca-params.conf"), Level::File)?);
                all.extend(read_if_present(users, Level::File)?);
            }
        }
        all.sort_by_key(|assignment| assignment.level);
        Ok(all)
    }
}

fn chosen_files(assignments: &[Assignment]) -> Option<Vec<PathBuf>> {
    let spec = &PARAM_FILES.spec;
    let strongest = assignments.iter().filter(|a| a.name == spec.name).max_by_key(|a| a.level)?;
    match spec.kind.parse(&strongest.text)? {
        Value::Paths(paths) if !paths.is_empty() => Some(paths),
        _ => None,
    }
}

fn read_if_present(path: Option<PathBuf>, level: Level) -> Result<Vec<Assignment>, Error> {
    path.filter(|path| path.exists()).map_or(Ok(Vec::new()), |path| file::read(&path, level))
}
