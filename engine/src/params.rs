//! The parameters of the whole.

use std::path::PathBuf;
use std::time::Duration;

use estafet_mca::{Param, Settings, Sources, Spec};

use crate::api::Error;
use crate::registry::{Addition, BTL, BUILT_IN, transport_params};

pub(crate) static PRECONNECT: Param<bool> = Param::flag(
    "mpi_preconnect_all",
    "false",
    "Whether every rank makes its links to all others at start-up, and not when it first needs them.",
);

pub(crate) static REPORT_AFTER: Param<Duration> = Param::duration(
    "pml_report_after",
    "0",
    "When none of a rank's messages has moved for this long, it prints to stderr what `estafet stuck` would show of \
     it, once, and goes on. With 0 it never does.",
);

/// Where ranks leave their profiles.
pub static PROFILE_DIRECTORY: Param<Vec<PathBuf>> = Param::path(
    "pml_profile_directory",
    "If it is set, each rank times its calls, and leaves a file there when it closes. `estafet profile` sets it.",
);

pub(crate) static SHOW_COUNTERS: Param<bool> =
    Param::flag("pml_show_counters", "false", "Whether each rank prints its counters to stderr when it closes.");

pub(crate) static SHOW_TRANSPORTS: Param<bool> = Param::flag(
    "pml_show_transports",
    "false",
    "Whether a job prints one line to stderr that names Estafet's version and the transports in use.",
);

/// Every parameter that there is.
pub fn all_params() -> Vec<&'static Spec> {
    let own = [
        &PRECONNECT.spec,
        &PROFILE_DIRECTORY.spec,
        &REPORT_AFTER.spec,
        &SHOW_COUNTERS.spec,
        &SHOW_TRANSPORTS.spec,
        &estafet_mca::PARAM_FILES.spec,
    ];
    let layers = [estafet_bootstrap::PARAMS, estafet_pml::params::ALL, estafet_progress::params::ALL];
    [&own[..], &transport_params(), &layers.concat()].concat()
}

/// Reads and checks them all.
pub fn load_settings(sources: &Sources) -> Result<Settings, Error> {
    load_settings_with(sources, &[])
}

/// The same with those of `additions`, whose names `btl` then takes too.
pub fn load_settings_with(sources: &Sources, additions: &[Addition]) -> Result<Settings, Error> {
    let mut specs = all_params();
    let mut names = BUILT_IN.to_vec();
    for Addition { name, params, .. } in additions {
        if names.concat().contains(name) || name.contains(|c: char| !c.is_ascii_lowercase() && !c.is_ascii_digit()) {
            let advice = "give it a name of its own, in lower-case letters and digits";
            return Err(Error::Parameter(format!("a transport cannot be added as {name:?}; {advice}")));
        }
        // Declarations last for ever, and a program starts Estafet once or so.
        names.push(vec![*name].leak());
        specs.extend(*params);
    }
    if !additions.is_empty() {
        specs.retain(|spec| spec.name != BTL.spec.name);
        specs.push(Box::leak(Box::new(Param::components(BTL.spec.name, names.leak(), BTL.spec.help).spec)));
    }
    Settings::load(&specs, sources).map_err(|error| Error::Parameter(error.to_string()))
}
