//! `estafet info`.

use anyhow::{Result, ensure};
use estafet_engine::notice;
use estafet_mca::{Setting, Settings};

const HELP_WIDTH: usize = 96;

/// The parameters whose names contain `part`. Warnings go to stderr.
pub fn listing(settings: &Settings, part: Option<&str>) -> Result<String> {
    for warning in settings.warnings().iter() {
        notice("warning", warning);
    }
    let part = part.unwrap_or_default().to_ascii_lowercase();
    let entries: Vec<_> = settings.iter().filter(|setting| setting.spec.name.contains(&part)).map(entry).collect();
    ensure!(!entries.is_empty(), "no parameter has {part:?} in its name; `estafet info` lists them all");
    Ok(entries.join("\n"))
}

fn entry(Setting { spec, value, origin }: &Setting) -> String {
    let origin = origin.as_ref().map_or("default".into(), |origin| format!("set by {origin}"));
    let help = format!("{} It takes {}.", spec.help, spec.kind);
    format!("{} = {value}  ({origin})\n{}\n", spec.name, textwrap::indent(&textwrap::fill(&help, HELP_WIDTH), "    "))
}
