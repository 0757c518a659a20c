//! What `estafet doctor` says of each port. It opens them as a rank would.

use estafet_mca::Settings;
use estafet_rcache::Budget;

use crate::port::{OpenPort, open_best, refusal};
use crate::port_selection::{ActivePort, PassedOver, Ports, Unavailable};

/// What has been found of a port, or of a device that does not open.
pub struct Verdict {
    /// A sentence that starts with its name.
    pub text: String,
    /// It is active and allowed, and does not work.
    pub is_fault: bool,
    /// A rank on this CPU would use it.
    pub is_taken: bool,
}

impl From<PassedOver> for Verdict {
    fn from(PassedOver { name, why, is_fault }: PassedOver) -> Self {
        Self { text: format!("{name} {why}"), is_fault, is_taken: false }
    }
}

/// Makes a reliable queue pair on each port, and says which of them a job would take. The best comes first.
pub fn survey(settings: &Settings) -> Result<Vec<Verdict>, Unavailable> {
    let mut ports = Ports::find(settings, 0)?;
    let mut verdicts = Vec::from_iter(ports.passed_over.drain(..).map(Verdict::from));
    let taken = Vec::from_iter(open_best(settings, &mut ports).into_iter().map(|open| open.address.name));
    let best = ports.candidates.iter().find(|candidate| taken.first() == Some(&candidate.name()));
    let examine = |candidate: &ActivePort| {
        let open = match OpenPort::open(settings, candidate, Budget::new(settings).bytes) {
            Ok(open) => open,
            Err(error) => return refusal(settings, candidate, &error).into(),
        };
        let place = taken.iter().position(|name| *name == open.address.name);
        let role = match (place, best) {
            (Some(0), _) if ports.candidates.len() == 1 => "a job takes it".into(),
            (Some(0), _) => "a job takes it, as none that works is faster, or as fast and nearer".into(),
            (Some(_), Some(best)) if best.merit == candidate.merit => "a job stripes long messages over it too".into(),
            (Some(_), _) => "a job takes it for the peers that the first does not reach".into(),
            (None, Some(best)) => {
                format!("a rank on this CPU passes it over, as {}", candidate.merit.shortcoming(best.merit))
            }
            (None, None) => "a job fails to open it beside another".into(),
        };
        let adapter = &open.port.adapter;
        let facts = format!(
            "{}, max_qp {}, {} bytes inline",
            candidate.merit,
            adapter.device.limits.max_qp,
            adapter.most_inline()
        );
        let text = format!("verbs works from {} ({facts}), and {role}", adapter.name);
        Verdict { text, is_fault: false, is_taken: place.is_some() }
    };
    verdicts.splice(..0, ports.candidates.iter().map(examine));
    Ok(verdicts)
}
