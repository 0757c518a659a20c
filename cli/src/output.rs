//! The files that users name.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

const LONGEST_FILE: u64 = 64 << 20;

/// Its text, less a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(LONGEST_FILE + 1)));
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() as u64 <= LONGEST_FILE, "{} is longer than {} MiB", path.display(), LONGEST_FILE >> 20);
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Fails now if `path` could not be written after a long run. It changes nothing.
pub fn check_writable(path: &Path) -> Result<()> {
    let tried = match fs::metadata(path) {
        // Opening a pipe would wait for its reader, and closing it would end that.
        Ok(found) if !found.is_file() && !found.is_dir() => Ok(()),
        Ok(_) => File::options().append(true).open(path).map(drop),
        Err(_) if path.is_symlink() => Ok(()),
        Err(_) => File::create_new(path).and_then(|_| fs::remove_file(path)),
    };
    tried.with_context(|| format!("cannot write {}", path.display()))
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// Text from a file, less what a terminal or XML would take for a command.
pub fn printable(text: &str) -> String {
    text.chars()
        .take(80)
        .map(|it| if it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}') { ' ' } else { it })
        .collect()
}
