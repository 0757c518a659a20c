//! Messages to the user.

use std::fmt::Display;
use std::io::Write;

/// Tells the user of trouble that is not an error yet. A healthy run never calls this.
pub fn notice(who: &str, what: impl Display) {
    // One write, so that lines from several ranks do not mix. With no stderr there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("estafet: {who}: {what}\n").as_bytes());
}
