//! The Rust API and the command, with real processes.

mod bench;
mod collectives;
mod command;
mod connecting;
mod containers;
mod copying;
mod costs;
mod cuts;
mod debuggers;
mod doctor;
mod embedding;
mod failures;
mod flow;
mod launchers;
mod memory;
mod messages;
mod ofi;
mod paths;
mod soak;
mod sockets;
mod stuck;
mod topology;
mod waiting;
mod windows;

use estafet_tests::ranks::*;
use estafet_tests::{finish, program};

/// Both sides of every threshold.
const SIZES: [usize; 14] = [0, 1, 48, 49, 2048, 2049, 5000, 8193, 16384, 65536, 65537, 100_001, 1 << 20, (8 << 20) + 5];
/// Each transport, with each way in which it can move a long message.
const METHODS: [(&str, &str); 6] =
    [("sm", "auto"), ("sm", "copy"), ("sm", "put"), ("sm", "get"), ("tcp", "put"), ("tcp", "copy")];

/// This process's TCP sockets in `state`, such as "listening": where each is, and where its peer.
fn tcp_sockets(state: &str) -> Vec<(String, String)> {
    let table = finish(program("ss").args(["-Htnp", "state", state])).ok().stdout;
    let own = format!("pid={},", std::process::id());
    let rows = table.lines().filter(|row| row.contains(&own)).map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.map(|row| (row[2].into(), row[3].into())).collect()
}

/// For an engine that a test opens beside the job's own.
fn engine_options(role: &str) -> estafet_engine::Options<'_> {
    estafet_engine::Options {
        role,
        place: None,
        ranks: 2,
        tag_decoder: Box::new(|_| Default::default()),
        additions: &[],
        is_compact: false,
    }
}
