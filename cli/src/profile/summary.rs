//! A profile on one screen.

use estafet_inspect::{CallKind, Times, Volume};

use super::report::{Job, Profile, Rank};
use crate::output::printable;

const WIDTH: usize = 100;
const LABEL: usize = 14;
const MOST_JOBS: usize = 3;
const MOST_COLLECTIVES: usize = 3;
/// The classes of sizes, each with the most bits that its lengths have.
const CLASSES: [(&str, usize); 5] =
    [("under 256 B", 8), ("under 4 KiB", 12), ("under 64 KiB", 16), ("under 1 MiB", 20), ("longer", usize::MAX)];

pub const PROVIDER_NOTE: &str = "Only what Estafet's libfabric provider has carried is counted. The MPI's own shared \
                                 memory and its own work are not, and its collectives appear as messages.";

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn bytes(count: u64) -> String {
    let power = count.max(1).ilog2() as usize / 10;
    let scaled = count as f64 / (1u64 << (10 * power)) as f64;
    let digits = usize::from(scaled < 10.0 && scaled.fract() > 0.0);
    format!("{scaled:.digits$} {}", ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power])
}

pub fn title(job: &Job) -> String {
    let missing = match job.size.saturating_sub(job.ranks.len()) {
        0 => String::new(),
        missing => format!(" ({missing} left no file)"),
    };
    format!("{}: {} ranks{missing}, {:.2} s", printable(&job.program), job.size, job.seconds())
}

/// Each sort of call that the job has made, with its longest collectives below their sum. Those are marked with true.
pub fn time_rows(job: &Job, most_collectives: usize) -> Vec<(String, bool, Times)> {
    let mut rows = vec![(if job.is_provider { "In the provider" } else { "In MPI" }.into(), false, job.times(None))];
    for (name, kind) in
        [("Messages", CallKind::Messages), ("Collectives", CallKind::Collectives), ("Windows", CallKind::Windows)]
    {
        rows.extend((!job.is_provider).then(|| (name.into(), false, job.times(Some(kind)))));
        let details = job.calls.iter().filter(|calls| calls.kind == kind && kind == CallKind::Collectives);
        rows.extend(details.take(most_collectives).map(|calls| (printable(&calls.name), true, calls.seconds)));
    }
    rows
}

fn sizes(job: &Job) -> String {
    let mut classes = [Volume::default(); CLASSES.len()];
    for (bits, &volume) in job.sizes.iter().enumerate() {
        classes[CLASSES.iter().position(|&(_, most)| bits <= most).expect("the last takes all")] += volume;
    }
    let all = job.sent().messages as f64;
    let used = CLASSES.iter().zip(classes).filter(|(_, volume)| volume.messages > 0);
    Vec::from_iter(used.map(|((name, _), volume)| format!("{} {name}", percent(volume.messages as f64 / all))))
        .join(", ")
}

fn protocols(job: &Job) -> String {
    let ways =
        [("copy_bytes", "copied"), ("put_bytes", "written by the sender"), ("get_bytes", "read by the receiver")];
    let used = ways.into_iter().filter(|(counter, _)| job.counter(counter) > 0);
    let ways = Vec::from_iter(used.map(|(counter, how)| format!("{} {how}", bytes(job.counter(counter)))));
    let ways = if ways.is_empty() { String::new() } else { format!(" ({})", ways.join(", ")) };
    format!("{} eager, {} rendezvous{ways}", job.counter("eager_sends"), job.counter("rendezvous_sends"))
}

fn lateness(rank: &Rank) -> String {
    format!(
        "{}: others have waited {:.2} s for it, and it has waited {:.2} s",
        printable(&rank.name),
        rank.awaited_seconds,
        rank.in_mpi.waiting
    )
}

/// All but the times, each with its label.
pub fn facts(job: &Job) -> Vec<(&'static str, String)> {
    let sent = job.sent();
    let counts = format!(
        "{} messages with {}, {} collectives, {} one-sided calls",
        sent.messages,
        bytes(sent.bytes),
        job.counter("collectives"),
        job.counter("one_sided_calls")
    );
    let mut facts = vec![("All ranks", counts)];
    if sent.messages > 0 {
        let transports = job
            .transports
            .iter()
            .map(|(name, it)| format!("{} ({} messages, {})", printable(name), it.sent.messages, bytes(it.sent.bytes)));
        facts.extend([
            ("Sizes", sizes(job)),
            ("Transports", Vec::from_iter(transports).join(", ")),
            ("Protocols", protocols(job)),
        ]);
    }
    facts.extend(job.late().map(|rank| ("Waited for", lateness(rank))));
    facts.extend(job.late_ranks.is_empty().then(|| ("Waited for", "no rank stands out".into())));
    facts.extend(job.advice.iter().map(|advice| ("Advice", advice.replace(char::is_control, " "))));
    facts.extend(job.is_provider.then(|| ("Note", PROVIDER_NOTE.into())));
    facts
}

fn job_text(job: &Job) -> String {
    let mut text = format!(
        "Profile of {}\n\n{:24}{:>10}{:>22}{:>14}\n",
        title(job),
        "",
        "of the time",
        "waiting for a peer",
        "moving data"
    );
    for (name, is_detail, times) in time_rows(job, MOST_COLLECTIVES) {
        let [all, waiting, moving] = [times.total(), times.waiting, times.moving].map(|it| percent(job.share(it)));
        let name = format!("{}{name}", if is_detail { "  " } else { "" });
        text += &format!("{name:24.24}{all:>11}{waiting:>22}{moving:>14}\n");
    }
    text += "\n";
    let margin = " ".repeat(LABEL);
    for (label, fact) in facts(job) {
        let head = format!("{label:LABEL$}");
        text += &textwrap::fill(&fact, textwrap::Options::new(WIDTH).initial_indent(&head).subsequent_indent(&margin));
        text += "\n";
    }
    text
}

pub fn text(profile: &Profile) -> String {
    let mut parts = Vec::from_iter(profile.jobs.iter().take(MOST_JOBS).map(job_text));
    parts.extend(
        profile.jobs.len().checked_sub(MOST_JOBS + 1).map(|more| format!("The page has {} more jobs.\n", more + 1)),
    );
    parts.join("\n")
}
