//! The Rust API and the command, with real processes.

mod command;
mod containers;
mod cuts;
mod failures;
mod flow;
mod memory;
mod messages;
mod paths;
mod sockets;
mod waiting;

use std::time::Duration;

use estafet::{Communicator, Error, PeerErrorKind, Result};
use estafet_tests::{finish, noise, program};
use rustix::process::{Signal, getpid, kill_process};

/// Both sides of every threshold.
const SIZES: [usize; 14] =
    [0, 1, 48, 49, 2048, 2049, 5000, 16384, 16385, 32767, 32768, 100_001, 1 << 20, (8 << 20) + 5];
/// Each transport, with each way in which it can move a long message.
const METHODS: [(&str, &str); 6] =
    [("sm", "auto"), ("sm", "copy"), ("sm", "put"), ("sm", "get"), ("tcp", "put"), ("tcp", "copy")];
/// A shell that hides a rank's violent end from the launcher, which would end the job.
const UNNOTICED: &[&str] = &["sh", "-c", "exec 3>&2 2>/dev/null; (\"$@\" 2>&3); s=$?; [ $s = 137 ] || exit $s", "sh"];

fn own_rank() -> usize {
    std::env::var("ESTAFET_RANK").unwrap().parse().unwrap()
}

fn die() {
    kill_process(getpid(), Signal::KILL).unwrap();
}

/// Returns the error's text.
#[track_caller]
fn assert_lost<T>(result: Result<T>, rank: usize, kind: PeerErrorKind) -> String {
    let Some(Error::Peer(error)) = result.err() else { panic!("it did not fail for its peer") };
    assert!(error.kind() == kind && error.peer().starts_with(&format!("rank {rank} (pid ")), "{error}");
    error.to_string()
}

fn descriptors() -> Vec<String> {
    let links = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.unwrap().path().read_link().ok());
    links.map(|link| link.display().to_string()).collect()
}

/// This process's TCP sockets in `state`, such as "listening": where each is, and where its peer.
fn tcp_sockets(state: &str) -> Vec<(String, String)> {
    let (table, own) =
        (finish(program("ss").args(["-Htnp", "state", state])).ok().stdout, format!("pid={},", std::process::id()));
    let rows = table.lines().filter(|row| row.contains(&own)).map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.map(|row| (row[2].into(), row[3].into())).collect()
}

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

/// Waits until all ranks have come here.
fn barrier(world: &Communicator) {
    swap_with_all(world, 0);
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
