//! `estafet info`.

use anyhow::{Result, ensure};
use estafet_engine::notice;
use estafet_mca::Setting;
use serde_json::json;

use crate::setup::Setup;

const HELP_WIDTH: usize = 96;

#[derive(clap::Args)]
pub struct Options {
    /// List only the parameters whose names contain this
    name: Option<String>,
    /// List only those that have been set
    #[arg(long)]
    set: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

/// Warnings go to stderr too.
pub fn listing(Setup { settings, .. }: &Setup, options: &Options) -> Result<String> {
    for warning in settings.warnings().iter() {
        notice("warning", warning);
    }
    let part = options.name.as_deref().unwrap_or_default().to_ascii_lowercase();
    let mut listed = Vec::from_iter(settings.iter().filter(|setting| setting.spec.name.contains(&part)));
    ensure!(!listed.is_empty(), "no parameter has {part:?} in its name; `estafet info` lists them all");
    listed.retain(|setting| !options.set || setting.origin.is_some());
    if !options.json {
        return Ok(Vec::from_iter(listed.into_iter().map(entry)).join("\n"));
    }
    let parameters = Vec::from_iter(listed.into_iter().map(|Setting { spec, value, origin }| {
        json!({
            "name": spec.name,
            "value": value.to_string(),
            "default": spec.default,
            "set_by": origin,
            "takes": spec.kind.to_string(),
            "help": spec.help,
        })
    }));
    Ok(format!("{}\n", json!({ "version": 1, "parameters": parameters, "warnings": settings.warnings() })))
}

fn entry(Setting { spec, value, origin }: &Setting) -> String {
    let origin = origin.as_ref().map_or("default".into(), |origin| format!("set by {origin}"));
    let help = format!("{} It takes {}.", spec.help, spec.kind);
    format!("{} = {value}  ({origin})\n{}\n", spec.name, textwrap::indent(&textwrap::fill(&help, HELP_WIDTH), "    "))
}
