//! One value for one parameter, and its precedence.

/// How strong an assignment is. A later variant beats an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// A setting of the host's own that has the same meaning for us.
    Inherited,
    /// One of our parameter files.
    File,
    /// One of our parameters, in a file of the host's.
    HostFile,
    /// The environment.
    Environment,
    /// A command line, ours or the host launcher's.
    CommandLine,
    /// An administrator's override file.
    Override,
}

/// One `name = value`, not yet checked.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub(crate) name: String,
    pub(crate) text: String,
    pub(crate) level: Level,
    pub(crate) origin: String,
    pub(crate) warning: Option<String>,
}

impl Assignment {
    /// `origin` tells a user where to find the assignment. Letter case in `name` is ignored.
    pub fn new(name: &str, text: &str, level: Level, origin: impl Into<String>) -> Self {
        Self { name: name.to_ascii_lowercase(), text: text.into(), level, origin: origin.into(), warning: None }
    }

    /// The same, with something that the user is told if it wins.
    pub fn with_warning(self, warning: Option<String>) -> Self {
        Self { warning, ..self }
    }
}
