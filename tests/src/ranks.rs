//! What the ranks of many tests do.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use estafet::{Communicator, Error, PeerErrorKind, Result};
use rustix::process::{Signal, getpid, kill_process};

use crate::noise;

/// A shell that hides a rank's violent end from the launcher, which would end the job.
pub const UNNOTICED: &[&str] =
    &["sh", "-c", "exec 3>&2 2>/dev/null; (\"$@\" 2>&3); s=$?; [ $s = 137 ] || exit $s", "sh"];

/// Before the rank has joined its job.
pub fn own_rank() -> usize {
    std::env::var("ESTAFET_RANK").unwrap().parse().unwrap()
}

/// Prints a line in one write, so that those of several ranks do not mix.
pub fn say(line: impl Display) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// Ends this rank as a crash would.
pub fn die() {
    kill_process(getpid(), Signal::KILL).unwrap();
}

/// Returns the error's text.
#[track_caller]
pub fn assert_lost<T>(result: Result<T>, rank: usize, kind: PeerErrorKind) -> String {
    let Some(Error::Peer(error)) = result.err() else { panic!("it did not fail for its peer") };
    assert!(error.kind() == kind && error.peer().starts_with(&format!("rank {rank} (pid ")), "{error}");
    error.to_string()
}

/// What each of this process's descriptors is.
pub fn descriptors() -> Vec<String> {
    let links = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.unwrap().path().read_link().ok());
    links.map(|link| link.display().to_string()).collect()
}

/// Every rank swaps a message of `len` bytes with every rank, and checks it.
pub fn swap_with_all(world: &Communicator, len: usize) {
    let seed = |from: usize, to: usize| len + 1000 * from + to;
    let send = |to| world.isend(to, 9, noise(seed(world.rank(), to), len)).unwrap();
    let sends: Vec<_> = (0..world.size()).map(send).collect();
    for from in 0..world.size() {
        let mut bytes = vec![0; len];
        assert_eq!(world.recv(from, 9, &mut bytes).unwrap().len, len);
        assert!(bytes == noise(seed(from, world.rank()), len), "{len} bytes from {from} are wrong");
    }
    for send in sends {
        drop(send.wait().unwrap());
    }
}

/// Waits until all ranks have come here.
pub fn barrier(world: &Communicator) {
    swap_with_all(world, 0);
}

/// Sends an empty message.
pub fn signal(world: &Communicator, to: usize) {
    world.send::<u8>(to, 99, &[]).unwrap();
}

/// Receives it.
pub fn await_signal(world: &Communicator, from: usize) {
    world.recv::<u8>(from, 99, &mut []).unwrap();
}

/// Tells the other of two ranks our pid, and returns theirs.
pub fn swap_pids(world: &Communicator) -> i32 {
    let mut pid = [0];
    world.send(1 - world.rank(), 98, &[std::process::id()]).unwrap();
    world.recv(1 - world.rank(), 98, &mut pid).unwrap();
    pid[0]
}

/// Waits, outside the library, until it `holds`.
pub fn until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Whether every thread of `pid` is in `state`, such as 'S' for asleep.
pub fn all_threads_are(pid: i32, state: char) -> bool {
    let stats = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(|task| task.unwrap().path().join("stat"));
    stats.filter_map(|stat| std::fs::read_to_string(stat).ok()).all(|stat| stat.contains(&format!(") {state} ")))
}
