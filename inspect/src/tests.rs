//! Conclusions that are hard to stage with real processes.

use crate::FindingKind::*;
use crate::*;

/// A job whose ranks are all blocked, each with these operations, as a direction and a peer.
fn job(size: usize, operations: impl Fn(usize) -> Vec<(Direction, Option<usize>)>) -> Vec<Report> {
    let name = |rank| format!("rank {rank} (pid {rank} on a)");
    let report = |rank: usize| {
        let operation = |&(direction, peer): &(Direction, Option<usize>)| Operation {
            direction,
            peer: peer.map(|peer| peer.to_string()),
            heading: Heading { tag: Some(7), ..Heading::default() },
            bytes: 8,
            stage: if direction == Direction::Send { Stage::Offered } else { Stage::Posted },
            age_seconds: 5.0,
        };
        let link = |peer: usize| Connection {
            peer: peer.to_string(),
            name: name(peer),
            state: LinkState::Up,
            transport: Some("sm".into()),
            failure: None,
        };
        Report {
            identity: rank.to_string(),
            name: name(rank),
            size,
            activity: Activity::Inside,
            still_seconds: 5.0,
            operations: operations(rank).iter().map(operation).collect(),
            connections: operations(rank).iter().filter_map(|(_, peer)| peer.map(link)).collect(),
            ..Report::default()
        }
    };
    (0..size).map(report).collect()
}

fn kinds(reports: Vec<Report>) -> Vec<FindingKind> {
    Survey::new(reports).jobs[0].findings.iter().map(|finding| finding.kind).collect()
}

fn receives(peers: &[usize]) -> Vec<(Direction, Option<usize>)> {
    peers.iter().map(|&peer| (Direction::Receive, Some(peer))).collect()
}

#[test]
fn a_cycle_is_none_while_a_rank_that_it_waits_for_may_still_act() {
    let mut reports = job(3, |rank| receives([&[1][..], &[0, 2], &[]][rank]));
    assert_eq!(kinds(reports.clone()), [WaitCycle, NothingPending]);
    reports[2].activity = Activity::Outside;
    assert_eq!(kinds(reports.clone()), [NotCalling]);
    reports[2].activity = Activity::Inside;
    reports[2].still_seconds = 0.0;
    assert_eq!(kinds(reports.clone()), [NotStuck]);
    assert_eq!(kinds(reports[..2].into()), [Elsewhere]);
}

#[test]
fn ranks_that_take_any_source_wait_for_whoever_is_outside_or_else_for_ever() {
    let mut reports = job(3, |_| vec![(Direction::Receive, None)]);
    assert_eq!(kinds(reports.clone()), [AllWait]);
    assert_eq!(kinds(reports[..2].into()), [Elsewhere]);
    reports[1].activity = Activity::Outside;
    assert_eq!(kinds(reports), [NotCalling]);
}

#[test]
fn a_near_miss_needs_the_right_peer_and_one_thing_wrong() {
    let with = |peer: &str, communicator, tag, purpose: Option<&str>| {
        let mut reports = job(3, |rank| receives(if rank == 0 { &[1] } else { &[] }));
        let heading = Heading { communicator, tag: Some(tag), purpose: purpose.map(Into::into), ..Heading::default() };
        reports[0].unexpected.push(Message { peer: peer.into(), heading, bytes: 8 });
        kinds(reports).contains(&NearMiss)
    };
    assert!(with("1", 0, 8, None) && with("1", 3, 7, None));
    assert!(!with("2", 0, 8, None) && !with("1", 3, 8, None) && !with("1", 0, -16, Some("MPI_Barrier")));
}

#[test]
fn a_message_that_may_only_be_early_does_not_lead() {
    let mut reports = job(2, |rank| receives(if rank == 0 { &[1] } else { &[] }));
    let heading = Heading { tag: Some(8), ..Heading::default() };
    reports[0].unexpected.push(Message { peer: "1".into(), heading, bytes: 8 });
    assert_eq!(kinds(reports.clone()), [NearMiss, NothingPending]);
    reports[1].activity = Activity::Outside;
    assert_eq!(kinds(reports), [NotCalling, NearMiss]);
}

#[test]
fn a_link_that_does_not_come_up_is_no_cycle() {
    let mut reports = job(2, |rank| vec![([Direction::Send, Direction::Receive][rank], Some(1 - rank))]);
    reports[0].operations[0].stage = Stage::Connecting;
    assert_eq!(kinds(reports), [StalledLink]);
}

#[test]
fn a_master_that_takes_any_source_and_ranks_that_have_finished_wait_for_the_one_that_computes() {
    let master = vec![(Direction::Receive, Some(1)), (Direction::Receive, None)];
    for operations in [[master, receives(&[0]), vec![]], Default::default()] {
        let mut reports = job(3, |rank| operations[rank].clone());
        reports[2].activity = Activity::Outside;
        assert_eq!(kinds(reports), [NotCalling]);
    }
}

#[test]
fn a_great_ring_and_many_pairs_each_take_a_few_lines() {
    const SIZE: usize = 20_000;
    let listing = |peer: fn(usize) -> usize| {
        let survey = Survey::new(job(SIZE, |rank| vec![(Direction::Send, Some(peer(rank)))]));
        survey.jobs[0].listing(Detail::Grouped, str::to_owned)
    };
    let ring = listing(|rank| (rank + SIZE - 1) % SIZE);
    let pairs = listing(|rank| rank ^ 1);
    assert!(ring.contains("so on through 19997 more") && ring.contains("send to its rank - 1: tag 7"), "{ring}");
    assert!(pairs.contains("There are 9997 more") && pairs.contains("send to some of ranks 0-19999"), "{pairs}");
    assert!(ring.lines().count() < 8 && pairs.lines().count() < 10);
}
