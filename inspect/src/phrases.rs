//! Ranks, sizes, times and envelopes as text.

use std::collections::BTreeSet;
use std::fmt;

use crate::names::PeerName;
use crate::{Direction, Heading, Stage};

/// A list of ranks ends after this many runs.
const MOST_RUNS: usize = 8;

impl fmt::Display for PeerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank) => write!(f, "rank {rank}"),
            Self::Named(name) => f.write_str(name),
            Self::AnySource => f.write_str("any rank"),
        }
    }
}

/// Such as "ranks 0-3, 7".
pub fn list(peers: &BTreeSet<PeerName>) -> String {
    let numbers: Vec<_> =
        peers.iter().filter_map(|peer| if let PeerName::Rank(n) = peer { Some(*n) } else { None }).collect();
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => (format!("{first}-{last}"), run.len()),
        _ => (run[0].to_string(), 1),
    });
    let others = peers.iter().skip(numbers.len()).map(|peer| (peer.to_string(), 1));
    let (parts, counts): (Vec<_>, Vec<usize>) = runs.chain(others).take(MOST_RUNS).unzip();
    let noun = ["", "rank ", "ranks "][numbers.len().min(2)];
    match peers.len() - counts.iter().sum::<usize>() {
        0 => format!("{noun}{}", parts.join(", ")),
        more => format!("{noun}{} and {more} more", parts.join(", ")),
    }
}

/// That list as the subject of a verb, in the form for one or for many.
pub fn subject(peers: &BTreeSet<PeerName>, [one, many]: [&str; 2]) -> String {
    format!("{} {}", list(peers), if peers.len() == 1 { one } else { many })
}

/// Such as "1 receive" and "2 receives".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Exact where a unit divides it.
pub fn bytes(len: u64) -> String {
    let mut units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    let unit = units.find(|&(shift, _)| len > 0 && len.is_multiple_of(1 << shift));
    unit.map_or_else(|| count(len, "byte"), |(shift, unit)| format!("{} {unit}", len >> shift))
}

pub fn time(seconds: f64) -> String {
    match seconds as u64 {
        whole @ ..120 => format!("{whole} s"),
        whole @ ..7200 => format!("{} min", whole / 60),
        whole => format!("{} h", whole / 3600),
    }
}

/// With its name, if the program has given it one.
pub(crate) fn communicator(number: u64, name: Option<&str>) -> String {
    name.map_or_else(|| format!("communicator {number}"), |name| format!("communicator {name:?} ({number})"))
}

impl Heading {
    /// Without its communicator.
    pub(crate) fn tag_text(&self) -> String {
        match (&self.purpose, self.tag) {
            (Some(purpose), _) => purpose.clone(),
            (None, Some(tag)) => format!("tag {tag}"),
            (None, None) => "any tag".into(),
        }
    }

    /// The `communicator` of a window's messages, which all windows have in common.
    pub const NO_COMMUNICATOR: u64 = u32::MAX as u64;
}

impl fmt::Display for Heading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.communicator {
            Self::NO_COMMUNICATOR => f.write_str(&self.tag_text()),
            number => write!(f, "{} on {}", self.tag_text(), communicator(number, self.communicator_name.as_deref())),
        }
    }
}

impl Direction {
    /// What comes before its peer.
    pub(crate) fn phrase(self) -> &'static str {
        match self {
            Self::Send => "send to",
            Self::Receive => "receive from",
            Self::Probe => "probe for",
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Posted => "no message yet",
            Self::Connecting => "no link yet",
            Self::Queued => "no room on the link",
            Self::Offered => "no receive yet",
            Self::Starved => "no receive yet, and out of credit",
            Self::Cancelling => "being cancelled",
            Self::Moving => "matched and under way",
        })
    }
}
