//! `btl_base_verbose`: each peer's transport, and why it is no better one.

use std::collections::HashMap;

use estafet_btl::{Address, Identity};
use estafet_endpoint::routes::NewLink;
use estafet_progress::notice;

use super::candidates::{Candidates, SELF, SM, VERBS, why_not_local};
use super::fallback::NO_VERBS;

pub struct Explainer {
    /// The transports that are not open here, and why.
    unavailable: Vec<(&'static str, String)>,
    /// A peer that connects to us does not show its address.
    addresses: HashMap<Identity, Address>,
}

impl Explainer {
    pub fn new(unavailable: Vec<(&'static str, String)>) -> Self {
        Self { unavailable, addresses: HashMap::new() }
    }

    pub fn note_peer(&mut self, address: &Address) {
        self.addresses.insert(address.token.identity(), address.clone());
    }

    /// `detail` is what the transport says of the link.
    pub fn explain(&self, candidates: &Candidates, own: &Address, link: &NewLink, detail: String) {
        let chosen = link.transport;
        let detail = if detail.is_empty() { detail } else { format!(" ({detail})") };
        let mut parts = vec![format!("reaches {} by {}{detail}", link.name, candidates.name(chosen))];
        let is_better = |name: &str| candidates.iter().all(|it| it.name != name || it.id < chosen) && chosen > SM;
        let unavailable = self.unavailable.iter().filter(|(name, _)| is_better(name));
        parts.extend(unavailable.map(|(name, why)| format!("not {name}: {why}")));
        for better in candidates.iter().filter(|it| SELF < it.id && it.id < chosen && it.is_offered_by(own)) {
            let why = match (self.addresses.get(&link.identity), &link.failed) {
                (None, _) => "that rank has connected, and its own line says why".into(),
                (Some(other), _) if !better.is_offered_by(other) => {
                    let why = other.entry(NO_VERBS).filter(|_| better.id == VERBS);
                    why.map_or("that rank lacks it".into(), |why| format!("there, {}", String::from_utf8_lossy(why)))
                }
                (Some(other), _) if !(better.reaches)(own, other) => {
                    why_not_local(own, other).unwrap_or("it does not reach").into()
                }
                (_, Some((_, failure))) => format!("that rank {}", failure.cause),
                (_, None) => "that rank has failed to connect by it".into(),
            };
            parts.push(format!("not {}: {why}", better.name));
        }
        notice(&own.name, parts.join("; "));
    }
}
