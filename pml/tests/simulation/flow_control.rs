//! Credit, and buffering beyond it.

use std::time::Duration;

use estafet_btl::Armed;
use estafet_pml::{Mode, Outcome};

use crate::cluster::{Cluster, EAGER, Memory, noise, peer};

#[test]
fn without_credit_envelopes_still_flow_and_the_last_can_be_received_first() {
    let mut cluster = Cluster::mild(2, &[("pml_peer_credit", "1000")]);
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
    assert!(cluster[0].pml.holds_nothing() && cluster[1].pml.holds_nothing());
}

#[test]
fn the_credit_of_all_peers_together_is_bounded() {
    let mut cluster = Cluster::mild(9, &[("pml_peer_credit", "1m"), ("pml_total_credit", "4m")]);
    let source = Memory::empty(EAGER);
    for rank in 1..9 {
        for _ in 0..2000 {
            _ = cluster.send(rank, 0, 1, &source, Mode::Standard);
        }
    }
    cluster.settle();
    let held = (1..9).map(|rank| cluster[rank].counters().eager_sends as usize * EAGER);
    assert!(held.clone().all(|bytes| bytes > 64 << 10) && held.sum::<usize>() < 1 << 20);
}

#[test]
fn a_send_that_waits_long_for_credit_says_so_once() {
    let mut cluster = Cluster::mild(2, &[("pml_peer_credit", "0")]);
    let source = Memory::empty(8);
    for _ in 0..2 {
        cluster.send(0, 1, 1, &source, Mode::Standard);
        cluster.settle();
        for _ in 0..3 {
            cluster.pass(Duration::from_secs(6));
        }
    }
    assert!(matches!(&cluster.notices[..], [only] if only.contains("node 1") && only.contains("pml_peer_credit")));
}

#[test]
fn a_lost_peers_credit_goes_to_the_next() {
    let mut cluster = Cluster::mild(12, &[("pml_total_credit", "8m")]);
    let source = Memory::empty(0);
    for rank in 1..12 {
        cluster[0].endpoint.connect(peer(rank));
        cluster.settle();
        if rank < 11 {
            cluster.ranks[rank] = None;
            cluster.settle();
        }
    }
    for _ in 0..4000 {
        _ = cluster.send(11, 0, 1, &source, Mode::Standard);
    }
    cluster.settle();
    assert_eq!(cluster[11].counters().eager_sends, (512 << 10) / 160);
}

/// Sends one message after another, as `MPI_Send` would, until one does not complete. Returns how many did.
fn send_until_blocked(cluster: &mut Cluster, source: &Memory, most: usize, is_receiver_blocked: bool) -> usize {
    let completes = |_: &usize| {
        let send = cluster.send(0, 1, 1, source, Mode::Standard);
        cluster.settle();
        while is_receiver_blocked && cluster[1].arm() == Armed::Busy {
            cluster[1].disarm();
            cluster.settle();
        }
        cluster[1].disarm();
        cluster[0].take(send).is_some()
    };
    (0..most).take_while(completes).count()
}

/// Field case 56.
#[test]
fn the_whole_window_is_there_in_every_round() {
    let mut cluster = Cluster::mild(2, &[("pml_peer_credit", "16000")]);
    let source = Memory::empty(0);
    for count in [100, 23, 100, 49, 100, 100] {
        assert_eq!(send_until_blocked(&mut cluster, &source, count, false), count);
        for _ in 0..count {
            let receive = cluster.receive(1, Some(0), 1, &mut Memory::empty(0));
            assert_eq!(cluster[1].take(receive).unwrap().outcome, Outcome::Done);
        }
    }
    assert_eq!(send_until_blocked(&mut cluster, &source, 1000, false), 100);
}

/// Field case 55.
#[test]
fn a_blocked_receiver_takes_more_up_to_its_limit_and_a_slow_one_does_not() {
    let mut cluster = Cluster::mild(2, &[("pml_peer_credit", "16000"), ("pml_unexpected_limit", "160000")]);
    let source = Memory::empty(0);
    for (is_receiver_blocked, expected) in [(false, 100), (true, 1100), (false, 100)] {
        assert_eq!(send_until_blocked(&mut cluster, &source, 5000, is_receiver_blocked), expected);
        for _ in 0..=expected {
            let receive = cluster.receive(1, Some(0), 1, &mut Memory::empty(0));
            assert_eq!(cluster.result(1, receive).unwrap().outcome, Outcome::Done);
        }
    }
}
