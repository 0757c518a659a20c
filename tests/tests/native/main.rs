//! The Rust API and the command, with real processes.

mod command;
mod containers;
mod failures;
mod flow;
mod memory;
mod messages;
mod waiting;

use std::time::Duration;

use estafet::Communicator;
use estafet_tests::noise;

/// Both sides of every threshold.
const SIZES: [usize; 14] =
    [0, 1, 48, 49, 2048, 2049, 5000, 16384, 16385, 32767, 32768, 100_001, 1 << 20, (8 << 20) + 5];
const METHODS: [&str; 4] = ["auto", "copy", "put", "get"];

/// Every rank swaps a message of `len` bytes with every rank, and checks it.
fn swap_with_all(world: &Communicator, len: usize) {
    let seed = |from: usize, to: usize| len + 1000 * from + to;
    let send = |to| world.isend(to, 9, noise(seed(world.rank(), to), len)).unwrap();
    let sends: Vec<_> = (0..world.size()).map(send).collect();
    for from in 0..world.size() {
        let mut bytes = vec![0; len];
        assert_eq!(world.recv(from, 9, &mut bytes).unwrap().len, len);
        assert!(bytes == noise(seed(from, world.rank()), len), "{len} bytes from {from} are wrong");
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
}

fn signal(world: &Communicator, to: usize) {
    world.send::<u8>(to, 99, &[]).unwrap();
}

fn await_signal(world: &Communicator, from: usize) {
    world.recv::<u8>(from, 99, &mut []).unwrap();
}

/// Tells the other of two ranks our pid, and returns theirs.
fn swap_pids(world: &Communicator) -> i32 {
    let mut pid = [0];
    world.send(1 - world.rank(), 98, &[std::process::id()]).unwrap();
    world.recv(1 - world.rank(), 98, &mut pid).unwrap();
    pid[0]
}

fn until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Whether every thread of `pid` is in `state`, such as 'S' for asleep.
fn all_threads_are(pid: i32, state: char) -> bool {
    let stats = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(|task| task.unwrap().path().join("stat"));
    stats.filter_map(|stat| std::fs::read_to_string(stat).ok()).all(|stat| stat.contains(&format!(") {state} ")))
}
