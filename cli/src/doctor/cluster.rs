//! `estafet doctor` under a launcher: each host's own checks, and messages between the hosts.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use estafet::World;
use estafet::transport::Address;
use serde::{Deserialize, Serialize};

use super::{Finding, host};
use crate::setup::Setup;

/// Each host is paired with at most this many others, which among 16 hosts is all of them.
const MOST_ROUNDS: usize = 15;
const SHORT: usize = 8;
const LONG: usize = 4 << 20;
/// Each size is timed for this long, and at least three times.
const DURATION: Duration = Duration::from_millis(100);
/// A pair is an outlier if its latency or its bandwidth is worse than the median by this factor.
const OUTLIER: f64 = 2.0;
const LONGEST_REPORT: usize = 1 << 20;
/// The names of so many hosts are listed for a finding.
const MOST_NAMED: usize = 4;

const PING: u32 = 0;
const DONE: u32 = 1;
const REPORT: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Figures {
    transport: String,
    microseconds: f64,
    gigabytes_per_second: f64,
}

/// What one rank has found.
#[derive(Serialize, Deserialize)]
struct Report {
    name: String,
    findings: Vec<(String, Finding)>,
    /// With each later rank that it has been paired with.
    pairs: Vec<(usize, Result<Figures, String>)>,
}

/// The first rank of each host. On a single host, the first few ranks.
fn participants(world: &World) -> Result<Vec<usize>> {
    let own = Address::local("")?;
    let kernel = u64::from_str_radix(&own.host.replace('-', "").chars().take(16).collect::<String>(), 16);
    let mut places = vec![[0; 2]; world.size()];
    world.allgather(&[[kernel.unwrap_or(0), own.network]], &mut places)?;
    let mut seen = HashSet::new();
    let firsts = Vec::from_iter((0..world.size()).filter(|&rank| seen.insert(places[rank])));
    Ok(if firsts.len() > 1 { firsts } else { (0..world.size().min(MOST_ROUNDS + 1)).collect() })
}

/// Whom `at` meets in this `round` of a round-robin among `count`, in which no two pairs share a host.
fn partner(at: usize, round: usize, count: usize) -> Option<usize> {
    let last = count.next_multiple_of(2) - 1;
    let other = match (2 * round + last - at % last) % last {
        _ if at == last => round,
        other if other == at => last,
        other => other,
    };
    (round < last && other < count).then_some(other)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// The median time in seconds for `bytes` to go one way, in a ping-pong with `other`.
fn time(world: &World, other: usize, bytes: &[u8]) -> Result<f64> {
    let mut echo = vec![0; bytes.len()];
    let mut round_trip = || {
        let began = Instant::now();
        world.send(other, PING, bytes)?;
        world.recv(other, PING, &mut echo).map(|_| began.elapsed().as_secs_f64() / 2.0)
    };
    // The first makes the link, and registers the buffers.
    round_trip()?;
    let began = Instant::now();
    let mut times = Vec::new();
    while times.len() < 3 || began.elapsed() < DURATION {
        times.push(round_trip()?);
    }
    ensure!(
        echo == bytes,
        "a message of {} bytes has come back damaged; check both hosts' memory and adapters",
        bytes.len()
    );
    Ok(median(times))
}

fn measure(world: &World, other: usize) -> Result<Figures> {
    let bytes = Vec::from_iter((0..LONG).map(|at| (at % 251) as u8));
    let times = time(world, other, &bytes[..SHORT]).and_then(|short| Ok((short, time(world, other, &bytes)?)));
    let done = world.send::<u8>(other, DONE, &[]);
    let (short, long) = times?;
    done?;
    let transport = world.transport_to(other).unwrap_or_default();
    Ok(Figures { transport, microseconds: short * 1e6, gigabytes_per_second: LONG as f64 / long / 1e9 })
}

fn echo(world: &World, other: usize) -> estafet::Result<()> {
    let mut bytes = vec![0u8; LONG];
    loop {
        let status = world.recv(other, None, &mut bytes)?;
        if status.tag != PING {
            return Ok(());
        }
        world.send(other, PING, &bytes[..status.len])?;
    }
}

fn examine(setup: &Setup, world: &World, ranks: &[usize], at: usize) -> Report {
    let findings =
        host::all(&setup.settings).0.into_iter().map(|(subject, finding)| (subject.into(), finding)).collect();
    let mut pairs = Vec::new();
    for other in (0..MOST_ROUNDS).filter_map(|round| partner(at, round, ranks.len())) {
        if at < other {
            pairs.push((other, measure(world, ranks[other]).map_err(|error| format!("{error:#}"))));
        } else {
            // The other end reports what goes wrong.
            let _ = echo(world, ranks[other]);
        }
    }
    let name = format!("{} (rank {})", rustix::system::uname().nodename().to_string_lossy(), world.rank());
    Report { name, findings, pairs }
}

/// Each finding once, with the hosts that have it.
fn host_findings<'a>(reports: impl Iterator<Item = &'a Report> + Clone) -> Vec<(&'a str, Finding)> {
    let mut groups: Vec<(&(String, Finding), Vec<&str>)> = Vec::new();
    for report in reports.clone() {
        // Each host has other IP addresses.
        for finding in
            report.findings.iter().filter(|it| !matches!(it, (subject, Finding::Fine(_)) if subject == "interfaces"))
        {
            match groups.iter_mut().find(|(other, _)| *other == finding) {
                Some((_, names)) => names.push(&report.name),
                None => groups.push((finding, vec![&report.name])),
            }
        }
    }
    let hosts = reports.count();
    let with_names = |((subject, finding), names): (&'a (String, Finding), Vec<&str>)| {
        let place = match names.len() {
            count if count == hosts => "every host".into(),
            count @ ..=MOST_NAMED => names[..count].join(", "),
            count => format!("{} and {} more", names[..MOST_NAMED].join(", "), count - MOST_NAMED),
        };
        let finding = match finding {
            Finding::Fine(what) => Finding::Fine(format!("on {place}, {what}")),
            Finding::Warning(what, remedy) | Finding::Error(what, remedy) => {
                Finding::warning(format!("on {place}, {what}"), remedy)
            }
        };
        (&subject[..], finding)
    };
    groups.into_iter().map(with_names).collect()
}

/// One finding for each of `pairs`, which have names.
fn pair_findings(pairs: &[(String, &Result<Figures, String>)]) -> Vec<Finding> {
    let measured = || pairs.iter().filter_map(|(_, outcome)| outcome.as_ref().ok());
    let latency = median(measured().map(|figures| figures.microseconds).collect());
    let bandwidth = median(measured().map(|figures| figures.gigabytes_per_second).collect());
    let has_rdma = measured().any(|figures| matches!(&figures.transport[..], "verbs" | "ofi"));
    let finding = |(name, outcome): &(String, &Result<Figures, String>)| {
        let Figures { transport, microseconds, gigabytes_per_second } = match outcome {
            Ok(figures) => figures,
            Err(why) => return Finding::from_message(Finding::Error, &format!("{name}: {why}"), "check both hosts"),
        };
        let what = format!("{name}: {transport}, {microseconds:.2} us, {gigabytes_per_second:.2} GB/s");
        let remedy = "see which host the outliers have in common, and check its cable, its port's speed and its load";
        if has_rdma && transport == "tcp" {
            Finding::warning(
                format!("{what}. Outlier: others use RDMA"),
                "run this with --mca btl_base_verbose 1 to see why",
            )
        } else if *microseconds > OUTLIER * latency || OUTLIER * gigabytes_per_second < bandwidth {
            Finding::warning(format!("{what}. Outlier: the medians are {latency:.2} us, {bandwidth:.2} GB/s"), remedy)
        } else {
            Finding::Fine(what)
        }
    };
    pairs.iter().map(finding).collect()
}

fn receive_report(world: &World, rank: usize) -> Result<Report> {
    let mut bytes = vec![0u8; LONGEST_REPORT];
    let len = world.recv(rank, REPORT, &mut bytes)?.len;
    Ok(serde_json::from_slice(&bytes[..len])?)
}

/// Only rank 0 has findings to `tell`.
pub fn check(setup: &Setup, world: World, mut tell: impl FnMut(&str, Finding) -> Result<()>) -> Result<()> {
    let ranks = participants(&world).context("the ranks cannot tell each other their hosts")?;
    let Some(at) = ranks.iter().position(|&rank| rank == world.rank()) else { return Ok(world.close()?) };
    let own = examine(setup, &world, &ranks, at);
    if at > 0 {
        world.send(0, REPORT, &serde_json::to_vec(&own)?)?;
        return Ok(world.close()?);
    }
    let mut reports = vec![Some(own)];
    for &rank in &ranks[1..] {
        let report = receive_report(&world, rank);
        if let Err(error) = &report {
            tell("hosts", Finding::from_message(Finding::Error, &format!("{error:#}"), "check that host"))?;
        }
        reports.push(report.ok());
    }
    host_findings(reports.iter().flatten()).into_iter().try_for_each(|(subject, finding)| tell(subject, finding))?;
    let name =
        |at: usize| reports.get(at).and_then(Option::as_ref).map_or("a host that has not reported", |it| &it.name);
    let pairs = reports.iter().flatten().flat_map(|report| {
        report.pairs.iter().map(|(other, outcome)| (format!("{} and {}", report.name, name(*other)), outcome))
    });
    pair_findings(&Vec::from_iter(pairs)).into_iter().try_for_each(|finding| tell("pair", finding))?;
    Ok(world.close()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_sixteen_hosts_all_meet_once_and_more_meet_fifteen_others() {
        for count in [2, 3, 15, 16, 100] {
            for at in 0..count {
                let met =
                    Vec::from_iter((0..MOST_ROUNDS).filter_map(|round| Some((round, partner(at, round, count)?))));
                assert!(met.iter().all(|&(round, other)| other != at && partner(other, round, count) == Some(at)));
                assert_eq!(
                    HashSet::<_>::from_iter(met.iter().map(|&(_, other)| other)).len(),
                    MOST_ROUNDS.min(count - 1)
                );
            }
        }
    }

    #[test]
    fn a_slow_pair_and_one_on_tcp_among_verbs_are_outliers() {
        let pairs =
            [("verbs", 1.0, 20.0), ("verbs", 1.2, 19.0), ("verbs", 1.1, 5.0), ("verbs", 9.0, 20.0), ("tcp", 1.0, 20.0)];
        let outcomes = pairs.map(|(transport, microseconds, gigabytes_per_second)| {
            Ok(Figures { transport: transport.into(), microseconds, gigabytes_per_second })
        });
        let findings = pair_findings(&Vec::from_iter(outcomes.iter().map(|outcome| (String::new(), outcome))));
        assert_eq!(
            Vec::from_iter(findings.iter().map(|it| it.parts().0)),
            ["ok", "ok", "warning", "warning", "warning"]
        );
    }
}
