//! Errors in parameters and in their files.

use std::io;
use std::path::PathBuf;

/// Why the parameters cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("{name} cannot be {text:?} (set by {origin}): it takes {expected}")]
    BadValue { name: &'static str, text: String, origin: String, expected: String },
    #[error("{origin}: {problem}")]
    Syntax { origin: String, problem: &'static str },
    #[error("cannot read the parameter file {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
}
