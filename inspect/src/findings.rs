//! What the reports of a job add up to.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::Serialize;

use crate::graph::{Graph, awaited};
use crate::names::{PeerName, PeerNames};
use crate::phrases::{list, subject, time};
use crate::{Activity, Connection, Direction, LinkState, MOST_LISTED, Message, Operation, Report, Stage};

/// Of each kind. The last that is shown counts the others.
const MOST_SHOWN: usize = 3;
/// A longer cycle is given by its ends.
const LONGEST_CYCLE_SHOWN: usize = 6;

/// One conclusion.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// For programs.
    pub kind: FindingKind,
    /// For people, with the remedy.
    pub text: String,
}

/// What a finding says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// A peer has died, or is out of reach.
    DeadPeer,
    /// A rank has not answered.
    Stopped,
    /// An operation waits for its link.
    StalledLink,
    /// A receive waits while a message from the right peer has another tag or communicator.
    NearMiss,
    /// Blocked ranks wait for each other, and for nobody who could help them.
    WaitCycle,
    /// Ranks wait for one that does not call the library.
    NotCalling,
    /// Ranks wait for one that is in the library with nothing pending.
    NothingPending,
    /// Every rank waits, some of them for any source.
    AllWait,
    /// Ranks wait for one of which there is no report.
    Elsewhere,
    /// Messages move, or nobody waits.
    NotStuck,
}

impl FindingKind {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::DeadPeer => "Dead peer",
            Self::Stopped => "Stopped",
            Self::StalledLink => "Stalled link",
            Self::NearMiss => "Near miss",
            Self::WaitCycle => "Wait cycle",
            Self::NotCalling => "Not calling",
            Self::NothingPending => "Nothing pending",
            Self::AllWait => "All wait",
            Self::Elsewhere => "Elsewhere",
            Self::NotStuck => "Not stuck",
        }
    }
}

struct Analysis<'a> {
    ranks: &'a [Report],
    graph: &'a Graph<'a>,
    peer_names: PeerNames<'a>,
    /// The blocked ranks that wait for each peer.
    waiters: BTreeMap<&'a str, Vec<&'a Report>>,
}

/// The likelier causes come first.
pub fn of(ranks: &[Report], graph: &Graph<'_>) -> Vec<Finding> {
    let mut waiters = BTreeMap::<_, Vec<_>>::new();
    for report in ranks.iter().filter(|report| report.is_blocked()) {
        for (_, peer) in awaited(report) {
            waiters.entry(peer).or_default().push(report);
        }
    }
    let analysis = Analysis { ranks, graph, peer_names: PeerNames::new(ranks), waiters };
    let mut findings = Vec::new();
    for (kind, mut texts) in [
        (FindingKind::DeadPeer, analysis.dead_peers()),
        (FindingKind::Stopped, Vec::from_iter(analysis.stopped())),
        (FindingKind::StalledLink, analysis.stalled_links()),
        (FindingKind::NearMiss, analysis.near_misses(true)),
        (FindingKind::WaitCycle, graph.cycles(ranks).iter().map(|cycle| analysis.describe_cycle(cycle)).collect()),
        (FindingKind::NotCalling, Vec::from_iter(analysis.not_calling())),
        (FindingKind::NearMiss, analysis.near_misses(false)),
        (FindingKind::NothingPending, Vec::from_iter(analysis.nothing_pending())),
        (FindingKind::Elsewhere, Vec::from_iter(analysis.elsewhere())),
    ] {
        if let Some(more @ 1..) = texts.len().checked_sub(MOST_SHOWN) {
            texts[MOST_SHOWN - 1] += &format!(" There are {more} more of this kind.");
        }
        findings.extend(texts.into_iter().take(MOST_SHOWN).map(|text| Finding { kind, text }));
    }
    if findings.is_empty() {
        findings.push(analysis.otherwise());
    }
    findings
}

impl<'a> Analysis<'a> {
    fn names(&self, reports: impl IntoIterator<Item = &'a Report>) -> BTreeSet<PeerName> {
        reports.into_iter().map(|report| self.peer_names.of(report)).collect()
    }

    /// The awaited peers whose report, or lack of one, `fits`, and the ranks that wait for them.
    fn blockers(&self, fits: impl Fn(Option<&Report>) -> bool) -> (BTreeSet<PeerName>, BTreeSet<PeerName>) {
        let found = self.waiters.iter().filter(|(peer, _)| fits(self.graph.report(peer)));
        let waiters = self.names(found.clone().flat_map(|(_, waiters)| waiters).copied());
        (found.map(|(peer, _)| self.peer_names.name_of(Some(peer))).collect(), waiters)
    }

    fn dead_peers(&self) -> Vec<String> {
        let mut reporters = BTreeMap::<_, Vec<_>>::new();
        for report in self.ranks {
            // Only a probe that is repeated can go on waiting for a peer that has closed.
            let named: HashSet<_> = report.operations.iter().flat_map(|operation| &operation.peer).collect();
            let is_missed =
                |it: &Connection| it.state == LinkState::Closed && report.is_blocked() && named.contains(&it.peer);
            let is_gone = |it: &&Connection| it.state == LinkState::Lost || is_missed(it);
            for lost in report.connections.iter().filter(is_gone) {
                reporters
                    .entry((self.peer_names.name_of(Some(&lost.peer)), &lost.name, &lost.failure))
                    .or_default()
                    .push(report);
            }
        }
        let describe = |((_, name, failure), reporters): ((_, _, &Option<String>), Vec<_>)| {
            format!(
                "{name} {}. That is known to {}.",
                failure.as_deref().unwrap_or("is lost"),
                list(&self.names(reporters))
            )
        };
        reporters.into_iter().map(describe).collect()
    }

    fn stopped(&self) -> Option<String> {
        let silent = self.ranks.iter().filter(|report| report.activity == Activity::Silent);
        let pid = silent.clone().next()?.pid;
        let ranks = subject(&self.names(silent), ["does", "do"]);
        let advice = format!(
            "Look for a signal or a debugger that has stopped it (`ps {pid}`), a host that swaps, or a lack of descriptors"
        );
        Some(format!("{ranks} not answer. {advice}."))
    }

    /// Bytes also stand still while their other end does not call, and that is another finding.
    fn stalled_links(&self) -> Vec<String> {
        let at = |report: &'a Report| {
            let is_there = |peer| self.graph.report(peer).is_some_and(Report::is_blocked);
            let is_stalled =
                |it: &Operation, peer| it.stage == Stage::Connecting || (it.is_in_transit() && is_there(peer));
            let (operation, peer) = awaited(report).find(|&(operation, peer)| is_stalled(operation, peer))?;
            let link = report.connections.iter().find(|connection| connection.peer == peer)?;
            let me = self.peer_names.of(report);
            let phrase = operation.direction.phrase();
            let transport = link.transport.as_ref()?;
            let advice = "Check the network and its firewalls; the transport's timeout will make this an error";
            Some(format!("{me} is in a {phrase} {} by {transport}: {}. {advice}.", link.name, operation.stage))
        };
        self.ranks.iter().filter(|report| report.is_blocked()).filter_map(at).collect()
    }

    /// Those whose senders can send nothing more, if `are_final`, and else the others.
    fn near_misses(&self, are_final: bool) -> Vec<String> {
        let at = |report: &'a Report| {
            let gone: HashSet<_> =
                report.connections.iter().filter(|it| it.failure.is_some()).map(|it| &it.peer).collect();
            let is_final = |message: &Message| self.graph.is_stuck(&message.peer) || gone.contains(&message.peer);
            let messages: Vec<_> =
                report.unexpected.iter().take(MOST_LISTED).filter(|it| is_final(it) == are_final).collect();
            // An early message from a rank that may send more is nothing new to a receive from any source.
            let is_candidate = |it: &&Operation| it.stage == Stage::Posted && (are_final || it.peer.is_some());
            let receives = report.operations.iter().filter(is_candidate).take(MOST_LISTED + 1);
            let mut pairs = receives.flat_map(|receive| messages.iter().map(move |message| (receive, message)));
            let (receive, message) = pairs.find(|(receive, message)| is_near_miss(receive, message))?;
            let sender = self.peer_names.name_of(Some(&message.peer));
            let wanted = &receive.heading;
            let sent = &message.heading;
            let (sent, advice) = match &wanted.purpose {
                _ if wanted.communicator != sent.communicator => (sent.to_string(), "the communicator at both ends"),
                Some(_) => (sent.tag_text(), "that every rank calls its collectives in the same order"),
                None => (sent.tag_text(), "the tag at both ends"),
            };
            let me = self.peer_names.of(report);
            let from = self.peer_names.name_of(receive.peer.as_deref());
            let check = if are_final { "Check" } else { "Unless the right one is still to come, check" };
            Some(format!(
                "{me} waits for {wanted} from {from}, and what it has from {sender} is {sent}. {check} {advice}."
            ))
        };
        self.ranks.iter().filter(|report| report.is_blocked()).filter_map(at).collect()
    }

    fn describe_cycle(&self, cycle: &[(&Report, &Operation)]) -> String {
        let step = |(report, operation): &(&Report, &Operation)| {
            let me = self.peer_names.of(report);
            let peer = self.peer_names.name_of(operation.peer.as_deref());
            format!("{me} is in a {} {peer} ({})", operation.direction.phrase(), operation.heading.tag_text())
        };
        let steps = match cycle {
            [first, second, between @ .., last] if cycle.len() > LONGEST_CYCLE_SHOWN => {
                vec![step(first), step(second), format!("so on through {} more", between.len()), step(last)]
            }
            _ => cycle.iter().map(step).collect(),
        };
        let all = |holds: fn(&Operation) -> bool| cycle.iter().all(|(_, operation)| holds(operation));
        let advice = if all(|it| it.stage == Stage::Starved) {
            "Each is too far ahead of its receiver: receive earlier, or raise pml_peer_credit"
        } else if all(|it| it.direction == Direction::Send && it.heading.purpose.is_none()) {
            "A long or synchronous send waits for its receive: post the receives first, or use MPI_Sendrecv"
        } else if all(|it| it.direction != Direction::Send && it.heading.purpose.is_none()) {
            "Have one of them send first"
        } else {
            "Check that they all make their calls in the same order"
        };
        format!("{}. {advice}.", steps.join(", "))
    }

    fn not_calling(&self) -> Option<String> {
        let is_outside = |report: &Report| report.activity == Activity::Outside;
        let (mut blockers, mut waiters) = self.blockers(|report| report.is_some_and(is_outside));
        let mut outside: Vec<_> = self.waiters.keys().flat_map(|peer| self.graph.report(peer)).collect();
        if blockers.is_empty() {
            // One with no operation is in MPI_Finalize, or in a wait that its host's own transports serve.
            let takes_any = |it: &Report| it.operations.is_empty() || it.operations.iter().any(|it| it.peer.is_none());
            outside = self.ranks.iter().filter(|report| is_outside(report)).collect();
            blockers = self.names(outside.iter().copied());
            waiters = self.names(self.ranks.iter().filter(|report| report.is_blocked() && takes_any(report)));
        }
        let longest = outside
            .into_iter()
            .filter(|it| is_outside(it))
            .max_by(|a, b| a.outside_seconds.total_cmp(&b.outside_seconds));
        let Report { name, outside_seconds, .. } = longest.filter(|_| !waiters.is_empty())?;
        Some(format!(
            "{} not called the library for {}, and {} for that. See what {name} does, with `gdb -p` or `top`.",
            subject(&blockers, ["has", "have"]),
            time(*outside_seconds),
            subject(&waiters, ["waits", "wait"])
        ))
    }

    fn nothing_pending(&self) -> Option<String> {
        let (blockers, waiters) = self.blockers(|it| it.is_some_and(|it| it.is_blocked() && it.operations.is_empty()));
        let waiters = subject(&waiters, ["waits", "wait"]);
        let idle = subject(&blockers, ["is", "are"]);
        let advice = "Look there for a send or a receive that was left out";
        let text =
            format!("{idle} in the library with nothing to do, as in MPI_Finalize, and {waiters} for that. {advice}.");
        (!blockers.is_empty()).then_some(text)
    }

    fn elsewhere(&self) -> Option<String> {
        let (blockers, waiters) = self.blockers(|report| report.is_none());
        let advice = "Run `estafet stuck --json` on every host, and give the files to `estafet stuck --merge`";
        let text =
            format!("{} for {}, of which there is no report.", subject(&waiters, ["waits", "wait"]), list(&blockers));
        (!blockers.is_empty()).then(|| format!("{text} {advice}."))
    }

    fn otherwise(&self) -> Finding {
        let still = self.ranks.iter().map(|report| report.still_seconds).fold(f64::INFINITY, f64::min);
        let is_whole = self.ranks.iter().all(|report| report.size <= self.ranks.len());
        let (kind, text) = match self.ranks.iter().any(Report::is_blocked) {
            _ if !self.ranks.iter().all(Report::is_still) => {
                (FindingKind::NotStuck, "messages have moved within the last second.".into())
            }
            _ if !is_whole => {
                let advice = "They are on other hosts, or have not started Estafet, or have ended";
                (FindingKind::Elsewhere, format!("nothing moves here, and some ranks are not seen. {advice}."))
            }
            false => (
                FindingKind::NotStuck,
                format!("no rank is in the library, and no message has moved for {}.", time(still)),
            ),
            true => {
                let advice = "Look for a send that was left out, or a wait for something other than a message";
                (
                    FindingKind::AllWait,
                    format!("no message has moved for {}, and none is on its way. {advice}.", time(still)),
                )
            }
        };
        Finding { kind, text }
    }
}

/// It has not matched, so with the same communicator the tags differ.
fn is_near_miss(receive: &Operation, message: &Message) -> bool {
    let wanted = &receive.heading;
    let sent = &message.heading;
    let is_from_there = receive.peer.as_ref().is_none_or(|peer| *peer == message.peer);
    let is_same_tag = wanted.tag.is_some() && wanted.tag == sent.tag;
    let is_alike = wanted.purpose.is_some() == sent.purpose.is_some();
    is_from_there
        && is_alike
        && if wanted.communicator == sent.communicator { wanted.tag != sent.tag } else { is_same_tag }
}
