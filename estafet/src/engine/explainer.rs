//! `btl_base_verbose`: each peer's path, and why it is no better one.

use std::collections::HashMap;

use estafet_btl::{Address, Failure, Identity, PeerId};
use estafet_progress::notice;

use super::fallback::EXCUSE;
use super::routes::{Menu, Via, distance};

/// A link that has come up.
pub struct News {
    pub peer: PeerId,
    pub identity: Identity,
    pub name: String,
    pub via: Via,
    /// Why our dials in better transports have failed.
    pub failure: Option<Failure>,
}

pub struct Explainer {
    /// The transports that are not open here, and why.
    absences: Vec<(&'static str, String)>,
    /// A peer that dials us does not show its address.
    addresses: HashMap<Identity, Address>,
    /// What is to be told once the transports can be asked, after the poll.
    pub news: Vec<News>,
}

impl Explainer {
    pub fn new(absences: Vec<(&'static str, String)>) -> Self {
        Self { absences, addresses: HashMap::new(), news: Vec::new() }
    }

    pub fn survey(&mut self, address: &Address) {
        self.addresses.insert(address.token.identity(), address.clone());
    }

    /// `detail` is what the transport says of the link.
    pub fn tell(&self, menu: &Menu, own: &Address, News { identity, name, via, failure, .. }: News, detail: String) {
        let detail = if detail.is_empty() { detail } else { format!(" ({detail})") };
        let mut parts = vec![format!("reaches {name} by {}{detail}", menu.name(via))];
        let is_better = |absent: &str| menu.choices().all(|it| it.name != absent || it.via < via) && via > Via::Sm;
        let absences = self.absences.iter().filter(|(absent, _)| is_better(absent));
        parts.extend(absences.map(|(absent, why)| format!("not {absent}: {why}")));
        for better in menu.choices().filter(|it| Via::Own < it.via && it.via < via && it.is_offered_by(own)) {
            let why = match (self.addresses.get(&identity), &failure) {
                (None, _) => "that rank has dialled, and its own line says why".into(),
                (Some(other), _) if !better.is_offered_by(other) => {
                    let excuse = other.entry(EXCUSE).filter(|_| better.via == Via::Verbs);
                    excuse.map_or("that rank lacks it".into(), |why| format!("there, {}", String::from_utf8_lossy(why)))
                }
                (Some(other), _) if !(better.reaches)(own, other) => {
                    distance(own, other).unwrap_or("it does not reach").into()
                }
                (_, Some(failure)) => format!("that rank {}", failure.cause),
                (_, None) => "that rank's own dial has failed in it".into(),
            };
            parts.push(format!("not {}: {why}", better.name));
        }
        notice(&own.name, parts.join("; "));
    }
}
