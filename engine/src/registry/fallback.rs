//! Falling back to TCP although a rank has an RDMA port. Users want to know: it is ten times slower.
//!
//! What the addresses show is reported by one rank, for the whole job. A connection that fails is known only to the
//! rank that has tried it, which reports the first.

use std::fmt::Display;

use estafet_btl::{Address, Failure};
use estafet_endpoint::routes::{NewLink, Search};
use estafet_mca::Settings;
use estafet_progress::notice;

use super::candidates::{Candidates, TCP, VERBS};
use super::params::FALLBACK;

/// The entry of an address that says why its endpoint's port is of no use.
pub const NO_VERBS: &str = "no verbs";

fn has_verbs(address: &Address) -> bool {
    address.entry(estafet_btl_verbs::NAME).is_some()
}

/// Whether the endpoint has an active port, of use or not.
pub fn has_port(address: &Address) -> bool {
    has_verbs(address) || address.entry(NO_VERBS).is_some()
}

/// Why verbs does not join two endpoints of which at least one has a port.
pub fn why_not_verbs(own: &Address, other: &Address) -> Option<String> {
    let lacking = [own, other].into_iter().find(|address| !has_verbs(address))?;
    let unused = "it has no active RDMA port, or its `btl` parameter leaves verbs out".into();
    let why = lacking.entry(NO_VERBS).map_or(unused, String::from_utf8_lossy);
    (has_port(own) || has_port(other)).then(|| format!("at {}, {why}", lacking.name))
}

pub struct Fallback {
    policy: &'static str,
    name: String,
    pub warns_for_job: bool,
    has_warned: bool,
}

impl Fallback {
    pub fn new(settings: &Settings, own: &Address) -> Self {
        Self { policy: settings.get(&FALLBACK), name: own.name.clone(), warns_for_job: false, has_warned: false }
    }

    pub fn note_peer(&mut self, candidates: &Candidates, own: &Address, other: &Address) {
        if self.warns_for_job
            && candidates.between(own, other).next() == Some(TCP)
            && let Some(why) = why_not_verbs(own, other)
        {
            self.warn(why);
        }
    }

    pub fn note_link(&mut self, link: &NewLink) {
        if let Some((VERBS, failure)) = &link.failed {
            self.warn(format_args!("{} {failure}", link.name));
        }
    }

    fn warn(&mut self, why: impl Display) {
        if self.policy == "warn" && !std::mem::replace(&mut self.has_warned, true) {
            let advice = "btl_verbs_fallback can make this an error, or quiet";
            notice(&self.name, format_args!("falling back from verbs to TCP: {why}. {advice}"));
        }
    }

    /// Refuses a search that has come to TCP, if the user wants that.
    pub fn allow(&self, own: &Address, search: &Search) -> Result<(), Failure> {
        let remedy = "fix that, or change btl_verbs_fallback, which forbids TCP";
        let refusal = match &search.failed {
            Some((VERBS, failure)) => Some(failure.clone()),
            _ => why_not_verbs(own, &search.address).map(|why| Failure::unreachable(why, remedy)),
        };
        refusal.filter(|_| self.policy == "error").map_or(Ok(()), Err)
    }
}
