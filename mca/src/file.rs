//! The syntax of parameter files.
//!
//! As in Open MPI: `name = value` or `-mca name value` on each line, and `#`, `//` and `/* */`
//! comments. Unlike there, quotes around a value and a comment after it are not part of it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::value::unquote;
use crate::{Assignment, Error, Level};

const SIZE_LIMIT: u64 = 1 << 20;

/// The file's assignments, in the order in which they stand.
pub(crate) fn read(path: &Path, level: Level) -> Result<Vec<Assignment>, Error> {
    let text = read_text(path).map_err(|source| Error::Unreadable { path: path.into(), source })?;
    let mut in_comment = false;
    let mut found = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let line = without_comments(line, &mut in_comment);
        let line = line.trim();
        if line.is_empty() {
            continue;
        }
        let origin = format!("{}:{number}", path.display());
        let Some((name, value)) = split(line) else {
            return Err(Error::Syntax { origin, problem: "a line must read `name = value`" });
        };
        found.push(Assignment::new(name, value, level, origin));
    }
    if in_comment {
        return Err(Error::Syntax { origin: path.display().to_string(), problem: "a /* comment has no end" });
    }
    Ok(found)
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(SIZE_LIMIT + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > SIZE_LIMIT {
        return Err(io::Error::other("it is larger than the limit of 1 MiB"));
    }
    let text = String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text; save it as UTF-8"))?;
    // A bare CR would otherwise hide every line behind the first comment.
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// A comment starts only at the start of a word, so that paths may hold `#`, `//` and `/*`.
fn without_comments(mut line: &str, in_comment: &mut bool) -> String {
    let mut kept = String::new();
    loop {
        if *in_comment {
            let Some((_, rest)) = line.split_once("*/") else { return kept };
            line = rest;
            *in_comment = false;
        }
        line = line.trim_start();
        if line.is_empty() || line.starts_with('#') || line.starts_with("//") {
            return kept;
        }
        if let Some(rest) = line.strip_prefix("/*") {
            line = rest;
            *in_comment = true;
            continue;
        }
        let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        kept.extend([word, " "]);
        line = rest;
    }
}

fn split(line: &str) -> Option<(&str, &str)> {
    let (name, value) = match line.split_once(' ') {
        Some(("-mca" | "--mca", rest)) => rest.split_once(' ')?,
        _ => line.split_once('=')?,
    };
    let name = unquote(name.trim());
    let legal = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    (!name.is_empty() && name.chars().all(legal)).then_some((name, value.trim()))
}
