//! Jobs and ranks as text. Ranks that do the same, with whichever peers, share one entry.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::names::{PeerName, PeerNames};
use crate::phrases::{bytes, count, list, time};
use crate::{Activity, Direction, Heading, Job, LinkState, LockState, Operation, Report, Stage};

const MOST_GROUPS: usize = 6;
/// For a group's operations, and for its messages.
const MOST_LINES: usize = 4;

/// How much a listing shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detail {
    /// What fits on a screen.
    Grouped,
    /// Each rank by itself, with all that it has reported.
    Full,
}

type Shape<'a> = (Direction, &'a Heading, u64, Stage);

fn shape(operation: &Operation) -> Shape<'_> {
    (operation.direction, &operation.heading, operation.bytes, operation.stage)
}

/// What ranks must share to be shown together.
fn grouping_key(report: &Report) -> (Activity, bool, BTreeSet<Shape<'_>>) {
    let operations = report.operations.iter().filter(|_| report.is_still());
    (report.activity, report.is_still(), operations.map(shape).collect())
}

/// Who has such an operation or message, and with whom.
#[derive(Default)]
struct Line {
    peers: BTreeMap<PeerName, BTreeSet<PeerName>>,
    count: usize,
    age_seconds: f64,
}

impl Line {
    fn add(&mut self, rank: PeerName, peer: PeerName) {
        self.peers.entry(rank).or_default().insert(peer);
        self.count += 1;
    }

    /// The peers, as what all of the `size` ranks' have in common.
    fn peers(&self, size: usize) -> String {
        let all: BTreeSet<_> = self.peers.values().flatten().cloned().collect();
        let step = |(rank, peers): (&PeerName, &BTreeSet<PeerName>)| match (rank, Vec::from_iter(peers).as_slice()) {
            (&PeerName::Rank(rank), &[&PeerName::Rank(peer)]) if rank.max(peer) < size => {
                Some(peer.checked_sub(rank).unwrap_or_else(|| size - (rank - peer)))
            }
            _ => None,
        };
        match Vec::from_iter(self.peers.iter().map(step).collect::<BTreeSet<_>>())[..] {
            _ if self.peers.values().all(|peers| *peers == all) => list(&all),
            [Some(step)] if step <= size / 2 => format!("its rank + {step}"),
            [Some(step)] => format!("its rank - {}", size - step),
            _ => format!("some of {}", list(&all)),
        }
    }

    /// What is not plain from its peers, in a group of that many `members`.
    fn remarks(&self, members: usize) -> String {
        let is_repeated = self.count > self.peers.values().map(BTreeSet::len).sum();
        let times = is_repeated.then(|| format!(", {} in all", self.count));
        let place =
            (self.peers.len() < members).then(|| format!(", at {}", list(&self.peers.keys().cloned().collect())));
        times.into_iter().chain(place).collect()
    }
}

struct Group<'a> {
    members: Vec<&'a Report>,
    peer_names: &'a PeerNames<'a>,
    most_lines: usize,
}

impl Group<'_> {
    fn sum(&self, part: impl Fn(&Report) -> u64) -> u64 {
        self.members.iter().fold(0, |sum, report| sum.saturating_add(part(report)))
    }

    fn state(&self) -> String {
        let least =
            |part: fn(&Report) -> f64| time(self.members.iter().map(|it| part(it)).fold(f64::INFINITY, f64::min));
        match self.members[0].activity {
            Activity::Silent => "no answer".into(),
            Activity::Outside => format!("outside the library for {}", least(|it| it.outside_seconds)),
            Activity::Inside if self.members[0].is_still() => format!("waiting for {}", least(|it| it.still_seconds)),
            Activity::Inside => "moving messages".into(),
        }
    }

    /// The first of `lines`, and a count of what they leave out of `total`.
    fn cut(&self, lines: impl Iterator<Item = (usize, String)>, total: u64, noun: &str) -> Vec<String> {
        let (counts, mut lines): (Vec<_>, Vec<_>) = lines.take(self.most_lines).unzip();
        let left = total.saturating_sub(counts.into_iter().sum::<usize>() as u64);
        lines.extend((left > 0).then(|| format!("and {}", count(left, noun))));
        lines
    }

    fn operations(&self) -> Vec<String> {
        let mut lines = BTreeMap::<_, Line>::new();
        for (report, operation) in self.members.iter().flat_map(|it| it.operations.iter().map(move |op| (it, op))) {
            let line = lines.entry(shape(operation)).or_default();
            line.add(self.peer_names.of(report), self.peer_names.name_of(operation.peer.as_deref()));
            line.age_seconds = line.age_seconds.max(operation.age_seconds);
        }
        let describe = |((direction, heading, len, stage), line): (Shape<'_>, Line)| {
            let peers = line.peers(self.members[0].size);
            let remarks = line.remarks(self.members.len());
            let len = if direction == Direction::Probe { String::new() } else { format!(", {}", bytes(len)) };
            let age = time(line.age_seconds);
            (line.count, format!("{} {peers}: {heading}{len}, {stage}, {age} old{remarks}", direction.phrase()))
        };
        self.cut(lines.into_iter().map(describe), self.sum(|it| it.totals.operations), "other operation")
    }

    fn unexpected(&self) -> Vec<String> {
        let mut lines = BTreeMap::<_, Line>::new();
        for (report, message) in self.members.iter().flat_map(|it| it.unexpected.iter().map(move |one| (it, one))) {
            let line = lines.entry((&message.heading, message.bytes)).or_default();
            line.add(self.peer_names.of(report), self.peer_names.name_of(Some(&message.peer)));
        }
        let describe = |((heading, len), line): ((&Heading, u64), Line)| {
            let peers = line.peers(self.members[0].size);
            let remarks = line.remarks(self.members.len());
            (line.count, format!("unexpected from {peers}: {heading}, {}{remarks}", bytes(len)))
        };
        self.cut(lines.into_iter().map(describe), self.sum(|it| it.totals.unexpected), "other unexpected message")
    }

    /// Each epoch and each lock, with the ranks that have it.
    fn windows(&self) -> Vec<String> {
        let mut lines = BTreeMap::<_, BTreeSet<_>>::new();
        for (report, window) in self.members.iter().flat_map(|it| it.windows.iter().map(move |window| (it, window))) {
            let lock = |lock: &LockState| {
                let (verb, kind) = (
                    if lock.is_held { "holds" } else { "awaits" },
                    if lock.is_exclusive { "exclusive" } else { "shared" },
                );
                format!("{verb} the {kind} lock of target {}", lock.target)
            };
            for what in
                window.locks.iter().map(lock).chain(window.epochs.iter().map(|call| format!("in an epoch of {call}")))
            {
                let communicator =
                    crate::phrases::communicator(window.communicator, window.communicator_name.as_deref());
                lines.entry((communicator, what)).or_default().insert(self.peer_names.of(report));
            }
        }
        let total = lines.len() as u64;
        let describe = |((communicator, what), ranks): (_, BTreeSet<_>)| {
            let place = if ranks.len() < self.members.len() { format!(", at {}", list(&ranks)) } else { String::new() };
            (1, format!("window on {communicator}: {what}{place}"))
        };
        self.cut(lines.into_iter().map(describe), total, "other epoch")
    }

    /// Links, deferred work and pinned memory, on one line.
    fn resources(&self) -> Option<String> {
        let mut links = BTreeMap::<_, BTreeSet<_>>::new();
        for connection in
            self.members.iter().flat_map(|it| it.connections.iter().filter(|link| link.peer != it.identity))
        {
            let how = match connection.state {
                LinkState::Idle => continue,
                LinkState::Up => connection.transport.as_deref().unwrap_or("up"),
                LinkState::Connecting => "connecting",
                LinkState::Closed => "closed",
                LinkState::Lost => "lost",
            };
            links.entry(how).or_default().insert(self.peer_names.name_of(Some(&connection.peer)));
        }
        let mut parts: Vec<_> = links.iter().map(|(how, peers)| format!("{how} to {}", list(peers))).collect();
        if let Some(first) = parts.first_mut() {
            first.insert_str(0, "links: ");
        }
        let deferred = [
            (self.sum(|it| it.deferred.headers), "header"),
            (self.sum(|it| it.deferred.sends), "send"),
            (self.sum(|it| it.deferred.transfers), "transfer"),
            (self.sum(|it| it.deferred.rdma), "RDMA operation"),
            (self.sum(|it| it.deferred.completions), "completion"),
        ];
        parts.extend(deferred.into_iter().filter(|it| it.0 > 0).map(|(n, noun)| count(n, noun) + " deferred"));
        parts.extend(Some(self.sum(|it| it.pinned_bytes)).filter(|&len| len > 0).map(|len| bytes(len) + " pinned"));
        (!parts.is_empty()).then(|| parts.join("; "))
    }
}

impl fmt::Display for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.members[..] {
            [only] => write!(f, "{}: {}", only.name, self.state())?,
            _ => write!(
                f,
                "{}: {}",
                list(&self.members.iter().map(|it| self.peer_names.of(it)).collect()),
                self.state()
            )?,
        }
        let mut lines =
            self.operations().into_iter().chain(self.unexpected()).chain(self.windows()).chain(self.resources());
        lines.try_for_each(|line| write!(f, "\n    {line}"))
    }
}

/// Its name and state, and an indented line for each thing that it has.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer_names = PeerNames::new(std::slice::from_ref(self));
        Group { members: vec![self], peer_names: &peer_names, most_lines: 4 * MOST_LINES }.fmt(f)
    }
}

impl Job {
    /// Its conclusions, and then its ranks. `wrap` may fold a conclusion.
    pub fn listing(&self, detail: Detail, wrap: impl Fn(&str) -> String) -> String {
        let Some(Report { program, size, pid, .. }) = self.ranks.first() else { return String::new() };
        let mut lines = vec![match self.ranks.len() {
            _ if *size == 0 => "Processes that no job has named".into(),
            seen if seen < *size => format!("{program} (pid {pid}): {seen} of {size} ranks"),
            _ => format!("{program} (pid {pid}): {}", count(*size as u64, "rank")),
        }];
        lines.extend(self.findings.iter().map(|it| wrap(&format!("{}: {}", it.kind.title(), it.text))));
        lines.push(String::new());

        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for (at, report) in self.ranks.iter().enumerate() {
            alike.entry(((detail == Detail::Full).then_some(at), grouping_key(report))).or_default().push(report);
        }
        let mut groups: Vec<_> = alike.into_values().collect();
        // A small group is more likely to hold the cause, so it comes first.
        groups.sort_by_key(|members| (members.len(), members[0].rank()));
        let [most_groups, most_lines] =
            if detail == Detail::Full { [usize::MAX; 2] } else { [MOST_GROUPS, MOST_LINES] };
        let peer_names = PeerNames::new(&self.ranks);
        let left_out = groups.split_off(groups.len().min(most_groups));
        lines.extend(
            groups.into_iter().map(|members| Group { members, peer_names: &peer_names, most_lines }.to_string()),
        );
        if !left_out.is_empty() {
            lines.push(format!(
                "--all also shows {}",
                list(&left_out.concat().iter().map(|it| peer_names.of(it)).collect())
            ));
        }
        lines.join("\n") + "\n"
    }
}
