//! Falling back to TCP although a rank has an RDMA port. Users want to know: it is ten times slower.
//!
//! What the addresses show is told by the one rank that speaks for the job. A dial that fails is
//! known only to its dialler, which tells of the first.

use std::fmt::Display;

use estafet_btl::{Address, Failure};
use estafet_mca::Settings;
use estafet_progress::notice;

use super::routes::{Menu, Search, Via};
use super::settings::FALLBACK;

/// The entry of an address that says why its endpoint's port is of no use.
pub const EXCUSE: &str = "no verbs";

fn has_verbs(address: &Address) -> bool {
    address.entry(estafet_btl_verbs::NAME).is_some()
}

/// Whether the endpoint has an active port, of use or not.
pub fn has_port(address: &Address) -> bool {
    has_verbs(address) || address.entry(EXCUSE).is_some()
}

/// Why verbs does not join two endpoints of which at least one has a port.
pub fn excuse(own: &Address, other: &Address) -> Option<String> {
    let lacking = [own, other].into_iter().find(|address| !has_verbs(address))?;
    let unused = "it has no active RDMA port, or its `btl` parameter leaves verbs out".into();
    let why = lacking.entry(EXCUSE).map_or(unused, String::from_utf8_lossy);
    (has_port(own) || has_port(other)).then(|| format!("at {}, {why}", lacking.name))
}

pub struct Fallback {
    policy: &'static str,
    name: String,
    pub speaks_for_job: bool,
    has_told: bool,
}

impl Fallback {
    pub fn new(settings: &Settings, own: &Address) -> Self {
        Self { policy: settings.get(&FALLBACK), name: own.name.clone(), speaks_for_job: false, has_told: false }
    }

    /// Looks at a peer that is surveyed.
    pub fn survey(&mut self, menu: &Menu, own: &Address, other: &Address) {
        if self.speaks_for_job && menu.between(own, other).next() == Some(Via::Tcp) {
            excuse(own, other).into_iter().for_each(|excuse| self.tell(excuse));
        }
    }

    pub fn tell(&mut self, why: impl Display) {
        if self.policy == "warn" && !std::mem::replace(&mut self.has_told, true) {
            let advice = "btl_verbs_fallback can make this an error, or quiet";
            notice(&self.name, format_args!("falling back from verbs to TCP: {why}. {advice}"));
        }
    }

    /// Refuses a search that has come to TCP, if the user wants that.
    pub fn allow(&self, own: &Address, search: &Search) -> Result<(), Failure> {
        let remedy = "mend that, or change btl_verbs_fallback, which forbids TCP";
        let refusal = match search.failure_of_verbs() {
            Some(failure) => Some(failure.clone()),
            None => excuse(own, &search.address).map(|excuse| Failure::unreachable(excuse, remedy)),
        };
        refusal.filter(|_| self.policy == "error").map_or(Ok(()), Err)
    }
}
