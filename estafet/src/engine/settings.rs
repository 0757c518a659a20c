//! The parameters of the whole.

use std::time::Duration;

use estafet_mca::{Param, Selection, Settings, Sources, Spec};

use super::Addition;
use crate::Error;

const BUILT_IN: &[&[&str]] = &[&["self"], &["sm", "vader"], &["tcp"], &["verbs", "openib"], &["ofi"]];

/// Which transports to use.
pub static BTL: Param<Selection> = Param::components(
    "btl",
    BUILT_IN,
    "The transports to use, such as `self,sm`, or to leave out, such as `^sm`. A rank can always \
     reach itself. Unless it is named here, ofi is used only with EFA, Slingshot or Omni-Path.",
);

pub(super) static FALLBACK: Param<&str> = Param::choice(
    "btl_verbs_fallback",
    &["warn", "quiet", "error"],
    "What happens when two ranks would use TCP although one of them has an active RDMA port.",
);

pub(super) static PRECONNECT: Param<bool> = Param::flag(
    "mpi_preconnect_all",
    "false",
    "Whether every rank makes its links to all others at start-up, and not when it first needs them.",
);

pub(super) static REPORT_AFTER: Param<Duration> = Param::duration(
    "pml_report_after",
    "0",
    "When none of a rank's messages has moved for this long, it prints to stderr what `estafet stuck` would show of \
     it, once, and goes on. With 0 it never does.",
);

pub(super) static VERBOSE: Param<usize> = Param::number(
    "btl_base_verbose",
    "0",
    0..=100,
    "Above 0, a rank prints a line to stderr for each link that comes up: its transport, and why each better one \
     was passed over.",
);

pub(super) static SHOW_COUNTERS: Param<bool> =
    Param::flag("pml_show_counters", "false", "Whether each rank prints its counters to stderr when it closes.");

pub(super) static SHOW_TRANSPORTS: Param<bool> = Param::flag(
    "pml_show_transports",
    "false",
    "Whether a job prints one line to stderr that names Estafet's version and the transports in use.",
);

/// Every parameter that there is.
pub fn all_params() -> Vec<&'static Spec> {
    let own = [
        &BTL.spec,
        &FALLBACK.spec,
        &PRECONNECT.spec,
        &REPORT_AFTER.spec,
        &VERBOSE.spec,
        &SHOW_COUNTERS.spec,
        &SHOW_TRANSPORTS.spec,
        &estafet_mca::PARAM_FILES.spec,
    ];
    let layers = [
        estafet_bootstrap::PARAMS,
        estafet_btl::SELF_PARAMS,
        estafet_btl_ofi::params::ALL,
        estafet_btl_sm::params::ALL,
        estafet_btl_tcp::params::ALL,
        estafet_btl_verbs::params::ALL,
        estafet_rcache::params::ALL,
        estafet_pml::params::ALL,
        estafet_progress::params::ALL,
    ];
    [&own[..], &layers.concat()].concat()
}

/// Reads and checks them all.
pub fn load_settings(sources: &Sources) -> Result<Settings, Error> {
    load_settings_with(sources, &[])
}

/// The same with those of `additions`, whose names `btl` then takes too.
pub fn load_settings_with(sources: &Sources, additions: &[Addition]) -> Result<Settings, Error> {
    let (mut specs, mut names) = (all_params(), BUILT_IN.to_vec());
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
