//! One rule each.

use std::time::Duration;

use estafet_btl::FailureKind;
use estafet_btl::sim::{Conditions, Fault};
use estafet_endpoint::Peer;
use estafet_pml::{Context, Group, Mode, Outcome, Pattern, Scope};

use crate::cluster::{Cluster, MILD, Memory, noise, pattern, peer, settings};

const LONG: usize = 5000;

#[test]
fn a_parameter_forces_each_way_and_a_counter_shows_it() {
    for (method, expected) in [("copy", [LONG, 0, 0]), ("put", [0, LONG, 0]), ("get", [0, 0, LONG])] {
        let mut cluster = Cluster::mild(2, &[("pml_rendezvous", method)]);
        let source = Memory::holding(noise(1, LONG));
        let mut target = Memory::empty(LONG);
        cluster.send(0, 1, 1, &source, Mode::Standard);
        let receive = cluster.receive(1, Some(0), 1, &mut target);
        assert_eq!(cluster.result(1, receive).unwrap().outcome, Outcome::Done);
        assert_eq!(target.reclaim(), noise(1, LONG));
        let sender = cluster[0].counters();
        let receiver = cluster[1].counters();
        assert_eq!([sender.copy_bytes, sender.put_bytes, receiver.get_bytes], expected.map(|bytes| bytes as u64));
    }
}

/// That one alone, and all from that one on.
#[test]
fn a_message_arrives_whichever_registration_is_refused() {
    for (method, seed, run) in ["put", "get", "auto"]
        .into_iter()
        .flat_map(|method| (0..16).map(move |n| (method, n / 2, [1, 1000][n as usize % 2])))
    {
        for step in 0.. {
            let mut cluster = Cluster::new(seed, 2, MILD, || settings(&[("pml_rendezvous", method)]));
            cluster.network.refuse(step..step + run);
            let source = Memory::holding(noise(1, LONG));
            let mut target = Memory::empty(LONG);
            let requests =
                [cluster.send(0, 1, 1, &source, Mode::Standard), cluster.receive(1, Some(0), 1, &mut target)];
            for (rank, request) in requests.into_iter().enumerate() {
                assert_eq!(cluster.result(rank, request).unwrap().outcome, Outcome::Done);
            }
            assert_eq!((target.reclaim(), cluster.network.registrations()), (noise(1, LONG), 0));
            if cluster.network.pinnings() <= step {
                assert!(method == "auto" || (step > LONG / MILD.limits.rdma && cluster[0].counters().copy_bytes == 0));
                break;
            }
        }
    }
}

#[test]
fn a_full_link_to_one_peer_holds_up_no_answer_to_another() {
    let mut cluster = Cluster::new(1, 3, Conditions { queue: 1, ..MILD }, || settings(&[("pml_rendezvous", "copy")]));
    let source = Memory::holding(noise(1, LONG));
    let mut target = Memory::empty(LONG);
    cluster[0].endpoint.connect(peer(1));
    cluster.settle();
    let paused = cluster.ranks[1].take();
    let flood: Vec<_> = (0..10).map(|_| cluster.send(0, 1, 1, &source, Mode::Standard)).collect();
    let send = cluster.send(2, 0, 1, &source, Mode::Standard);
    cluster.receive(0, Some(2), 1, &mut target);
    assert_eq!(cluster.result(2, send).unwrap().outcome, Outcome::Done);
    cluster.ranks[1] = paused;
    for send in flood {
        cluster.receive(1, Some(0), 1, &mut target);
        assert_eq!(cluster.result(0, send).unwrap().outcome, Outcome::Done);
    }
}

#[test]
fn an_unmatched_send_can_be_cancelled_to_a_peer_and_to_oneself() {
    for (to, len) in [(0, 8), (1, 8), (0, LONG), (1, LONG)] {
        let mut cluster = Cluster::mild(2, &[]);
        let source = Memory::empty(len);
        let send = cluster.send(0, to, 1, &source, Mode::Synchronous);
        assert_eq!(cluster.result(0, send), None);
        cluster[0].cancel(send);
        assert_eq!(cluster.result(0, send).unwrap().outcome, Outcome::Cancelled);
        assert!(cluster[0].pml.holds_nothing() && cluster[1].pml.holds_nothing());
    }
}

#[test]
fn a_death_fails_wildcard_receives_once_and_a_close_never() {
    let mut cluster = Cluster::mild(4, &[]);
    let mut target = Memory::empty(8);
    for rank in 1..4 {
        cluster[0].endpoint.connect(peer(rank));
    }
    let pending = cluster.receive(0, None, 1, &mut target);
    cluster.settle();
    cluster.ranks[1].take().unwrap().close();
    assert_eq!(cluster.result(0, pending), None);
    cluster.ranks[2] = None;
    assert_eq!(cluster.result(0, pending).unwrap().outcome, Outcome::Failed(peer(2)));
    cluster.ranks[3] = None;
    cluster.settle();
    let next = cluster.receive(0, None, 1, &mut target);
    assert_eq!(cluster.result(0, next).unwrap().outcome, Outcome::Failed(peer(3)));
    let later = cluster.receive(0, None, 1, &mut target);
    assert_eq!(cluster.result(0, later), None);
    assert_eq!(cluster[0].probe(Some(peer(1)), pattern(Some(1), 1)), None);
    assert_eq!(cluster[0].probe(Some(peer(2)), pattern(Some(2), 1)).unwrap().outcome, Outcome::Failed(peer(2)));
}

#[test]
fn a_receive_finds_out_that_its_peer_died_unconnected() {
    let mut cluster = Cluster::mild(2, &[]);
    let mut target = Memory::empty(8);
    cluster.ranks[1] = None;
    let receive = cluster.receive(0, Some(1), 1, &mut target);
    for _ in 0..3 {
        cluster.pass(Duration::from_millis(500));
    }
    assert_eq!(cluster.result(0, receive).unwrap().outcome, Outcome::Failed(peer(1)));
    assert_eq!(cluster[0].failure(peer(1)).unwrap().kind, FailureKind::Unreachable);
}

#[test]
fn the_launchers_report_fails_wildcard_receives_once_even_after_a_connect_has_failed() {
    for has_connected in [false, true] {
        let mut cluster = Cluster::mild(2, &[]);
        let mut target = Memory::empty(8);
        let pending = cluster.receive(0, None, 1, &mut target);
        let address = cluster.addresses[1].clone();
        cluster.ranks[1] = None;
        if has_connected {
            cluster[0].endpoint.connect(peer(1));
        }
        assert_eq!(cluster.result(0, pending), None);
        cluster[0].report_death(&address);
        assert_eq!(cluster.result(0, pending).map(|status| status.outcome), Some(Outcome::Failed(peer(1))));
        assert_eq!(cluster[0].failure(peer(1)).unwrap().kind, FailureKind::Died);
        cluster[0].report_death(&address);
        let later = cluster.receive(0, None, 1, &mut target);
        assert_eq!(cluster.result(0, later), None);
    }
}

#[test]
fn the_launchers_report_explains_a_link_that_ends_before_its_first_frame() {
    let mut silent_links = 0;
    for seed in 0..20 {
        let mut cluster = Cluster::new(seed, 2, Conditions { detection_delay: 20, ..MILD }, || settings(&[]));
        cluster[1].endpoint.connect(peer(0));
        while cluster[0].counters().links == 0 {
            cluster[0].poll();
        }
        cluster.ranks[1] = None;
        let address = cluster.addresses[1].clone();
        cluster[0].report_death(&address);
        cluster.settle();
        assert_eq!(cluster[0].pml.deaths(), 1);
        silent_links += usize::from(cluster.network.faults().contains_key(&Fault::SilentLink));
    }
    assert!(silent_links > 0);
}

#[test]
fn two_ranks_that_close_with_unmatched_sends_both_get_out() {
    let mut cluster = Cluster::mild(2, &[]);
    let source = Memory::empty(LONG);
    let sends = [0, 1].map(|rank| cluster.send(rank, 1 - rank, 1, &source, Mode::Standard));
    for rank in 0..2 {
        cluster[rank].begin_close();
    }
    assert_eq!(cluster[0].pml.awaited_peer(), Some(peer(1)));
    for (rank, send) in sends.into_iter().enumerate() {
        assert_eq!(cluster.result(rank, send).unwrap().outcome, Outcome::Declined(peer(1 - rank)));
        assert!(cluster[rank].is_drained());
    }
}

#[test]
fn a_context_that_has_ended_leaves_nothing_for_its_successor() {
    let mut cluster = Cluster::mild(2, &[]);
    let source = Memory::empty(8);
    cluster.send(0, 1, 1, &source, Mode::Standard);
    cluster.settle();
    let node = &mut cluster[1];
    node.pml.end_scope(&mut node.endpoint, Scope::Context(Context(1)));
    assert!(node.probe(None, pattern(None, 1)).is_some());
    node.pml.end_scope(&mut node.endpoint, Scope::Context(Context(0)));
    assert!(cluster[1].pml.holds_nothing());
}

#[test]
fn work_deferred_since_the_last_poll_is_done_before_sleep() {
    let prompt = Conditions { delay: 0.0, ..MILD };
    let mut cluster = Cluster::new(1, 2, prompt, || settings(&[("pml_rendezvous", "copy")]));
    let source = Memory::empty(LONG);
    let mut target = Memory::empty(LONG);
    cluster.send(0, 1, 1, &source, Mode::Standard);
    cluster.settle();
    cluster.receive(1, Some(0), 1, &mut target);
    cluster[0].poll();
    cluster[1].poll();
    let before = cluster[0].counters().copy_bytes;
    cluster[0].arm();
    assert!(cluster[0].counters().copy_bytes > before);
}

/// Field case 53. Context 0 has ranks 0 and 1, and context 1 has rank 2, to which there is no link.
#[test]
fn only_a_members_death_fails_wildcard_receives_with_or_without_a_link() {
    let mut cluster = Cluster::mild(4, &[]);
    let mut target = Memory::empty(8);
    for (context, members, watched) in [(0, 0..2, vec![]), (1, 2..3, vec![peer(2)])] {
        let identities = Vec::from_iter(cluster.addresses[members].iter().map(|address| address.token.identity()));
        let is_member = Box::new(move |peer: &Peer| identities.contains(&peer.identity()));
        cluster[0].pml.declare_group(Scope::Context(Context(context)), Group { is_member, watched });
    }
    cluster[0].endpoint.connect(peer(1));
    cluster[0].endpoint.connect(peer(3));
    cluster.settle();
    let mut post = |cluster: &mut Cluster, context| {
        cluster[0].receive(None, Pattern::new(Context(context), None, None), target.target(false), None)
    };
    let before = post(&mut cluster, 0);
    cluster.ranks[3] = None;
    cluster.ranks[2] = None;
    cluster.settle();
    let after = post(&mut cluster, 0);
    let across = post(&mut cluster, 1);
    for _ in 0..3 {
        cluster.pass(Duration::from_millis(500));
    }
    assert_eq!(cluster.result(0, across).unwrap().outcome, Outcome::Failed(peer(2)));
    assert_eq!([before, after].map(|request| cluster[0].take(request)), [None, None]);
    cluster.ranks[1] = None;
    for request in [before, after] {
        assert_eq!(cluster.result(0, request).unwrap().outcome, Outcome::Failed(peer(1)));
    }
}
