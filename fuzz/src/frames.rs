//! A member that sends anything on the two rails of its link, to a PML with requests of every kind.
#![expect(unsafe_code)]

use std::io::{Read, Write};

use estafet_btl::{Address, FailureKind, PeerId, Region, RegionMut, Token};
use estafet_btl_tcp::testing::with_link;
use estafet_endpoint::Endpoint;
use estafet_mca::{Assignment, Level, Settings, Sources};
use estafet_pml::{Completion, Context, Envelope, Mode, Pattern, Pml, Rank, ReceiveBuffer, SendBuffer, Tag};

use crate::{append, pieces, socket_pair};

const PEER: PeerId = PeerId(0);
const LEN: usize = 300;
const UNTOUCHED: u8 = 0xee;
/// The first rank's requests: two receives, and then two sends.
const REQUESTS: [u64; 4] = [1 << 32, 1 << 32 | 1, 1 << 32 | 2, 1 << 32 | 3];

struct Never;

impl Completion for Never {}

fn settings() -> Settings {
    let values = [
        ("btl_tcp_if_include", "nothing"),
        ("btl_tcp_eager_limit", "100"),
        ("btl_tcp_max_send_size", "64"),
        ("pml_peer_credit", "2000"),
    ];
    let assignments = values.map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "fuzz")).into();
    let specs = [estafet_btl_tcp::params::ALL, estafet_pml::params::ALL].concat();
    Settings::load(&specs, &Sources { assignments, ..Default::default() }).unwrap()
}

/// Panics if `input` reaches outside a receive's buffer, or into one whose request has ended, or
/// leaves a request pending. Returns how the peer was lost, and how many bytes it has changed.
pub fn feed(input: &[u8]) -> (FailureKind, usize) {
    let settings = settings();
    let mut address = Address::new(Token([1; 16]), "the victim");
    let [(first, main), (second, extra)] = [socket_pair(), socket_pair()];
    let mut rails = [first, second];
    let transport = with_link(&settings, &mut address, Token([2; 16]).identity(), [main, extra]).unwrap();
    let mut endpoint = Endpoint::new(transport, None);
    let mut pml = Pml::<Never>::new(&settings);
    endpoint.poll(&mut pml);

    // Five parts, of which the second and the fourth are lent.
    let mut memory = vec![UNTOUCHED; 5 * LEN];
    let source = [7; LEN];
    // SAFETY: both outlive the PML, and `memory` is reached through this region alone until the PML is gone.
    let (whole, from) = unsafe { (RegionMut::new(memory.as_mut_ptr(), 5 * LEN), Region::new(source.as_ptr(), LEN)) };
    let parts = [1, 3].map(|part| whole.part(part * LEN..(part + 1) * LEN));
    let receives = parts.map(|into| {
        pml.receive(
            &mut endpoint,
            Some(PEER),
            Pattern::new(Context(0), None, None),
            ReceiveBuffer::Contiguous(into),
            None,
        )
    });
    let info = Envelope::new(Context(0), Rank(0), Tag(0)).into();
    let sends = [8, LEN].map(|len| {
        pml.send(&mut endpoint, PEER, info, SendBuffer::Contiguous(from.part(0..len)), Mode::Synchronous, None)
    });

    let mut reclaimed = [false; 2];
    for (place, piece) in pieces(input) {
        let rail = &mut rails[usize::from(place % 2)];
        let _ = (rail.write(piece), rail.read(&mut [0; 4096]));
        while place < 128 && endpoint.poll(&mut pml) {}
        for (n, receive) in receives.into_iter().enumerate() {
            if pml.status(receive).is_some() && !std::mem::replace(&mut reclaimed[n], true) {
                parts[n].write(0, &[UNTOUCHED; LEN]);
            }
        }
    }
    drop(rails);
    assert!(
        (0..100_000).any(|_| !endpoint.poll(&mut pml) && endpoint.peers()[PEER].failure().is_some()),
        "the end of the link goes unnoticed"
    );
    assert!(receives.into_iter().chain(sends).all(|request| pml.take(request).is_some()));
    let kind = endpoint.peers()[PEER].failure().unwrap().kind;
    drop((pml, endpoint));
    let changed: Vec<_> =
        memory.chunks(LEN).map(|part| part.iter().filter(|&&byte| byte != UNTOUCHED).count()).collect();
    assert!([true, reclaimed[0], true, reclaimed[1], true].iter().zip(&changed).all(|(closed, &n)| !closed || n == 0));
    (kind, changed.iter().sum())
}

/// Credit, two offers, and then records whose words are those that matter here.
pub fn sample(seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut input = Vec::new();
    let mut records = vec![(0, 10, vec![1000], 0), (0, 5, vec![5, 300, 0, 0], 0), (0, 5, vec![6, 400, 0, 0], 0)];
    for _ in 0..rng.usize(..8) {
        let [a, b] = [(); 2].map(|()| rng.choice([0, 0, 1, 100, 200, 299, 300, 301, u64::MAX]).unwrap());
        let request = REQUESTS[rng.usize(..4)];
        let len = rng.choice([1, 100, 200, 300]).unwrap();
        records.push(match rng.u8(..8) {
            0..3 => (rng.u8(..2), 16, vec![rng.u64(1..3), a], len),
            3 => (0, 3, vec![request, a], len),
            4 => (0, 8, vec![request, a, b], 0),
            5 => (0, 7, vec![request, 9, 0, a, b, 0, 1], 0),
            6 => (0, 1, vec![0, 0], len),
            _ => (rng.u8(..2), rng.u8(17..19), Vec::new(), 0),
        });
    }
    for (rail, kind, words, len) in records {
        let padding = rng.u8(..3);
        let mut bytes = [&[kind, 8 * words.len() as u8, padding][..], &u32::to_le_bytes(len)].concat();
        bytes.extend(words.into_iter().flat_map(u64::to_le_bytes));
        bytes.resize(bytes.len() + usize::from(padding) + len as usize, 1);
        append(&mut input, rail, bytes, &mut rng);
    }
    input
}

#[test]
fn no_record_reaches_outside_a_posted_buffer() {
    let results: Vec<_> = (0..2000).map(|seed| feed(&sample(seed))).collect();
    assert!(results.iter().filter(|(kind, _)| *kind == FailureKind::Protocol).count() > 500);
    assert!(results.iter().filter(|(_, changed)| *changed > 0).count() > 50);
}
