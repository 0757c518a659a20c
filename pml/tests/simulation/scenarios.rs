//! Short stories about one rule each.

use std::time::Duration;

use estafet_btl::FailureKind;
use estafet_btl::sim::{Conditions, Fault};
use estafet_pml::{Context, Mode, Outcome};

use crate::cluster::{CALM, Cluster, EAGER, Memory, noise, pattern, peer, settings};

const LONG: usize = 5000;

#[test]
fn a_parameter_forces_each_way_and_a_counter_shows_it() {
    for (method, expected) in [("copy", [LONG, 0, 0]), ("put", [0, LONG, 0]), ("get", [0, 0, LONG])] {
        let mut cluster = Cluster::calm(2, &[("pml_rendezvous", method)]);
        let (source, mut target) = (Memory::holding(noise(1, LONG)), Memory::empty(LONG));
        cluster.send(0, 1, 1, &source, Mode::Standard);
        let receive = cluster.receive(1, Some(0), 1, &mut target);
        assert_eq!(cluster.result(1, receive).unwrap().outcome, Outcome::Done);
        assert_eq!(target.reclaim(), noise(1, LONG));
        let (sender, receiver) = (cluster[0].counters(), cluster[1].counters());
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
            let mut cluster = Cluster::new(seed, 2, CALM, || settings(&[("pml_rendezvous", method)]));
            cluster.network.refuse(step..step + run);
            let (source, mut target) = (Memory::holding(noise(1, LONG)), Memory::empty(LONG));
            let requests =
                [cluster.send(0, 1, 1, &source, Mode::Standard), cluster.receive(1, Some(0), 1, &mut target)];
            (0..2).for_each(|rank| assert_eq!(cluster.result(rank, requests[rank]).unwrap().outcome, Outcome::Done));
            assert_eq!((target.reclaim(), cluster.network.registrations()), (noise(1, LONG), 0));
            if cluster.network.pinnings() <= step {
                assert!(method == "auto" || (step > LONG / CALM.limits.rdma && cluster[0].counters().copy_bytes == 0));
                break;
            }
        }
    }
}

#[test]
fn without_credit_envelopes_still_flow_and_the_last_can_be_received_first() {
    let mut cluster = Cluster::calm(2, &[("pml_peer_credit", "1000")]);
    let sources: Vec<_> = (0..10_000).map(|n| Memory::holding(noise(n, 100))).collect();
    let sends: Vec<_> = (0..10_000).map(|n| cluster.send(0, 1, n as i64, &sources[n], Mode::Standard)).collect();
    cluster.settle();
    assert_eq!((cluster[0].counters().eager_sends, cluster[0].counters().starved_sends), (3, 9997));
    for n in (0..10_000).rev() {
        let mut target = Memory::empty(100);
        let receive = cluster.receive(1, Some(0), n as i64, &mut target);
        assert_eq!(cluster.result(1, receive).unwrap().outcome, Outcome::Done);
        assert_eq!((target.reclaim(), cluster[0].take(sends[n]).unwrap().outcome), (noise(n, 100), Outcome::Done));
    }
    assert!(cluster[0].holds_nothing() && cluster[1].holds_nothing());
}

#[test]
fn the_credit_of_all_peers_together_is_bounded() {
    let mut cluster = Cluster::calm(9, &[("pml_peer_credit", "1m"), ("pml_total_credit", "4m")]);
    let source = Memory::empty(EAGER);
    for rank in 1..9 {
        (0..2000).for_each(|_| _ = cluster.send(rank, 0, 1, &source, Mode::Standard));
    }
    cluster.settle();
    let held = (1..9).map(|rank| cluster[rank].counters().eager_sends as usize * EAGER);
    assert!(held.clone().all(|bytes| bytes > 64 << 10) && held.sum::<usize>() < 1 << 20);
}

#[test]
fn a_send_that_waits_long_for_credit_says_so_once() {
    let mut cluster = Cluster::calm(2, &[("pml_peer_credit", "0")]);
    let source = Memory::empty(8);
    for _ in 0..2 {
        cluster.send(0, 1, 1, &source, Mode::Standard);
        cluster.settle();
        (0..3).for_each(|_| cluster.pass(Duration::from_secs(6)));
    }
    assert!(matches!(&cluster.notices[..], [only] if only.contains("node 1") && only.contains("pml_peer_credit")));
}

#[test]
fn a_full_link_to_one_peer_holds_up_no_answer_to_another() {
    let mut cluster = Cluster::new(1, 3, Conditions { queue: 1, ..CALM }, || settings(&[("pml_rendezvous", "copy")]));
    let (source, mut target) = (Memory::holding(noise(1, LONG)), Memory::empty(LONG));
    cluster[0].connect(peer(1));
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
        let (mut cluster, source) = (Cluster::calm(2, &[]), Memory::empty(len));
        let send = cluster.send(0, to, 1, &source, Mode::Synchronous);
        assert_eq!(cluster.result(0, send), None);
        cluster[0].cancel(send);
        assert_eq!(cluster.result(0, send).unwrap().outcome, Outcome::Cancelled);
        assert!(cluster[0].holds_nothing() && cluster[1].holds_nothing());
    }
}

#[test]
fn a_death_fails_wildcard_receives_once_and_a_close_never() {
    let (mut cluster, mut target) = (Cluster::calm(4, &[]), Memory::empty(8));
    (1..4).for_each(|rank| cluster[0].connect(peer(rank)));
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
    assert_eq!(cluster[0].probe(Some(peer(1)), pattern(Some(1), 1), false), None);
    assert_eq!(cluster[0].probe(Some(peer(2)), pattern(Some(2), 1), false).unwrap().outcome, Outcome::Failed(peer(2)));
}

#[test]
fn a_receive_finds_out_that_its_peer_died_unconnected() {
    let (mut cluster, mut target) = (Cluster::calm(2, &[]), Memory::empty(8));
    cluster.ranks[1] = None;
    let receive = cluster.receive(0, Some(1), 1, &mut target);
    (0..3).for_each(|_| cluster.pass(Duration::from_millis(500)));
    assert_eq!(cluster.result(0, receive).unwrap().outcome, Outcome::Failed(peer(1)));
    assert_eq!(cluster[0].failure(peer(1)).unwrap().kind, FailureKind::Unreachable);
}

#[test]
fn the_launchers_word_fails_wildcard_receives_once_even_after_a_dial_has_failed() {
    for has_dialled in [false, true] {
        let (mut cluster, mut target) = (Cluster::calm(2, &[]), Memory::empty(8));
        let (pending, address) = (cluster.receive(0, None, 1, &mut target), cluster.addresses[1].clone());
        cluster.ranks[1] = None;
        if has_dialled {
            cluster[0].connect(peer(1));
        }
        assert_eq!(cluster.result(0, pending), None);
        cluster[0].mourn(&address);
        assert_eq!(cluster.result(0, pending).map(|status| status.outcome), Some(Outcome::Failed(peer(1))));
        assert_eq!(
            (cluster[0].failure(peer(1)).unwrap().kind, cluster[0].last_death()),
            (FailureKind::Died, Some(peer(1)))
        );
        cluster[0].mourn(&address);
        let later = cluster.receive(0, None, 1, &mut target);
        assert_eq!(cluster.result(0, later), None);
    }
}

#[test]
fn the_launchers_word_explains_a_link_that_ends_before_its_first_frame() {
    let mut silent_links = 0;
    for seed in 0..20 {
        let mut cluster = Cluster::new(seed, 2, Conditions { unawareness: 20, ..CALM }, || settings(&[]));
        cluster[1].connect(peer(0));
        while cluster[0].counters().links == 0 {
            cluster[0].poll();
        }
        cluster.ranks[1] = None;
        let address = cluster.addresses[1].clone();
        cluster[0].mourn(&address);
        cluster.settle();
        assert_eq!(cluster[0].last_death(), Some(peer(1)));
        silent_links += usize::from(cluster.network.faults().contains_key(&Fault::SilentLink));
    }
    assert!(silent_links > 0);
}

#[test]
fn two_ranks_that_close_with_unmatched_sends_both_get_out() {
    let (mut cluster, source) = (Cluster::calm(2, &[]), Memory::empty(LONG));
    let sends = [0, 1].map(|rank| cluster.send(rank, 1 - rank, 1, &source, Mode::Standard));
    (0..2).for_each(|rank| cluster[rank].begin_close());
    assert_eq!(cluster[0].awaited_peer(), Some(peer(1)));
    for (rank, send) in sends.into_iter().enumerate() {
        assert_eq!(cluster.result(rank, send).unwrap().outcome, Outcome::Declined(peer(1 - rank)));
        assert!(cluster[rank].is_drained());
    }
}

#[test]
fn a_context_that_has_ended_leaves_nothing_for_its_successor() {
    let (mut cluster, source) = (Cluster::calm(2, &[]), Memory::empty(8));
    cluster.send(0, 1, 1, &source, Mode::Standard);
    cluster.settle();
    cluster[1].discard_messages(|envelope| envelope.context() == Context(1));
    assert!(cluster[1].probe(None, pattern(None, 1), false).is_some());
    cluster[1].discard_messages(|envelope| envelope.context() == Context(0));
    assert!(cluster[1].holds_nothing());
}

#[test]
fn work_deferred_since_the_last_poll_is_done_before_sleep() {
    let prompt = Conditions { delay: 0.0, ..CALM };
    let mut cluster = Cluster::new(1, 2, prompt, || settings(&[("pml_rendezvous", "copy")]));
    let (source, mut target) = (Memory::empty(LONG), Memory::empty(LONG));
    cluster.send(0, 1, 1, &source, Mode::Standard);
    cluster.settle();
    cluster.receive(1, Some(0), 1, &mut target);
    cluster[0].poll();
    cluster[1].poll();
    let before = cluster[0].counters().copy_bytes;
    cluster[0].arm();
    assert!(cluster[0].counters().copy_bytes > before);
}

#[test]
fn a_lost_peers_credit_goes_to_the_next() {
    let mut cluster = Cluster::calm(12, &[("pml_total_credit", "8m")]);
    let source = Memory::empty(0);
    for rank in 1..12 {
        cluster[0].connect(peer(rank));
        cluster.settle();
        if rank < 11 {
            cluster.ranks[rank] = None;
            cluster.settle();
        }
    }
    (0..4000).for_each(|_| _ = cluster.send(11, 0, 1, &source, Mode::Standard));
    cluster.settle();
    assert_eq!(cluster[11].counters().eager_sends, (512 << 10) / 160);
}

/// It is registered for want of credit, meets a full link, and then leaves eagerly in the course of a later send.
#[test]
fn no_send_is_seen_to_end_while_it_is_registered() {
    let mut have_ended = 0;
    for seed in 0..300 {
        let params = [("pml_rendezvous", "get"), ("pml_peer_credit", "400")];
        let mut cluster = Cluster::new(seed, 2, Conditions { delay: 0.7, ..CALM }, || settings(&params));
        let (source, empty, mut target) = (Memory::empty(100), Memory::empty(0), Memory::empty(100));
        cluster.send(0, 1, 1, &source, Mode::Standard);
        cluster.settle();
        let late = cluster.send(0, 1, 1, &source, Mode::Standard);
        cluster.receive(1, Some(0), 1, &mut target);
        (0..20).for_each(|_| _ = cluster[1].poll());
        (0..seed % 4).for_each(|_| _ = cluster[0].poll());
        let was_registered = cluster.network.registrations() == 1;
        cluster[0].send(peer(1), crate::cluster::label(0, 2), empty.source(true), Mode::Standard, None);
        if was_registered && cluster[0].take(late).is_some() {
            assert_eq!(cluster.network.registrations(), 0, "seed {seed}");
            have_ended += 1;
        }
    }
    assert!(have_ended > 0);
}
