//! Verbs, on Soft-RoCE. These run as root in the guest of `tests/rxe-vm`, one at a time, and their jobs
//! run without privileges. `cargo xtask test` leaves out the modules called `long`.

mod adapters;
mod addressing;
mod costs;
mod diagnosis;
mod failures;
mod messages;
mod openmpi;
mod pinning;
mod ports;
mod provider;
mod scale;
mod shim;
mod transport;
mod yama;

use std::sync::LazyLock;

use estafet_tests::{Job, Sandbox, finish, program};

/// It is never removed, as the guest's files do not outlive it.
static SANDBOX: LazyLock<Sandbox> = LazyLock::new(Sandbox::create);

const WAYS_TO_CONNECT: [&str; 2] = ["udcm", "rdmacm"];
/// With these, a dead peer is noticed in about two seconds.
const IMPATIENT: [(&str, &str); 2] = [("btl_verbs_heartbeat", "300ms"), ("btl_verbs_ib_timeout", "15")];
/// What Debian lets a user pin.
const STOCK_LIMIT: [&str; 2] = ["prlimit", "--memlock=8388608"];

/// A job that may pin 8 MiB a rank, and has no other way than verbs.
fn job(ranks: usize) -> Job<'static> {
    let job = Job::of(ranks).mca("btl", "self,verbs").around_job(&STOCK_LIMIT);
    if is_rank() { job } else { job.unprivileged(&SANDBOX) }
}

/// A rank only passes through its test's set-up, on its way to the body.
fn is_rank() -> bool {
    std::env::var_os("ESTAFET_RANK").is_some()
}

/// The packets that the device has received, each of which has at most 4 KiB.
fn packets() -> usize {
    let counter = std::fs::read_to_string("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts");
    counter.unwrap().trim().parse().unwrap()
}

/// Runs `work`, during which the device must carry at least that many bytes.
fn carrying<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    // The kernel keeps the last reading for 10 ms.
    let before = packets();
    let result = work();
    std::thread::sleep(std::time::Duration::from_millis(20));
    assert!(packets() - before >= bytes.div_ceil(4096), "verbs did not carry it");
    result
}

fn shell(script: &str) {
    finish(program("sh").args(["-ec", script])).ok();
}
