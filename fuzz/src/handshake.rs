//! A stranger, as the caller of a listener and as the listener that a rank has dialled.

use std::io::Write;
use std::time::Instant;

use estafet_btl::connection::{Action, Connections};
use estafet_btl::{Address, Token};
use estafet_btl_tcp::testing::{Packet, handshake_socket};

use crate::{append, pieces, socket_pair};

const VICTIM: Token = Token([1; 16]);
const PEER: Token = Token([2; 16]);

fn endpoint(token: Token, seed: u8) -> Connections {
    Connections::new(&Address::new(token, "a rank"), Token([seed; 16]))
}

/// Panics if `input` gets an offer or a link. Returns how many challenges it has drawn.
pub fn feed(input: &[u8]) -> usize {
    let mut victim = endpoint(VICTIM, 3);
    let now = Instant::now();
    let mut challenges = 0;
    victim.dial(PEER, "its peer", now);
    let (Some(Action::Dial(dialled, _)), Some(_hello)) = (victim.next_action(), victim.next_action()) else {
        unreachable!("a dial begins so")
    };
    let mut calls = [victim.accept(now), dialled].map(|call| {
        let (ours, theirs) = socket_pair();
        (call, ours, Some(handshake_socket(theirs)))
    });
    for (place, piece) in pieces(input) {
        let (call, ours, open) = &mut calls[usize::from(place % 2)];
        let _ = ours.write(piece);
        while let Some(socket) = open {
            match socket.receive() {
                Ok(None) => break,
                Ok(Some(Packet::Message(bytes))) => {
                    assert!(!victim.is_answer(*call, &bytes));
                    victim.heard(*call, &bytes, now);
                }
                _ => *open = None,
            }
        }
        while let Some(action) = victim.next_action() {
            assert!(matches!(action, Action::Say(..) | Action::HangUp(_)), "a stranger has earned {action:?}");
            challenges += usize::from(matches!(action, Action::Say(..)));
        }
    }
    challenges
}

/// What an eavesdropper could replay: the messages of another handshake between the same two ranks.
pub fn sample(seed: u64) -> Vec<u8> {
    let mut ends = [endpoint(PEER, 4), endpoint(VICTIM, 5)];
    let now = Instant::now();
    let mut rng = fastrand::Rng::with_seed(seed);
    let first = usize::from(rng.bool());
    let mut input = Vec::new();
    ends[first].dial([VICTIM, PEER][first], "the other", now);
    let call = ends[1 - first].accept(now);
    for from in [first, 1 - first].repeat(2) {
        while let Some(action) = ends[from].next_action() {
            if let Action::Say(_, bytes) | Action::Offer(_, _, bytes) = action {
                ends[1 - from].heard(call, &bytes, now);
                if from == 0 {
                    append(&mut input, first as u8, Packet::Message(bytes).to_bytes(), &mut rng);
                }
            }
        }
    }
    input
}

#[test]
fn a_replayed_or_damaged_handshake_earns_nothing() {
    assert!((0..500).map(|seed| feed(&sample(seed))).sum::<usize>() > 100);
}
