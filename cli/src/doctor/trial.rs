//! A short job of two ranks over one transport.

use std::io::{Read, Seek};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::print;
use crate::setup::Setup;

const LENGTHS: [usize; 3] = [8, 32 << 10, 17 << 20];
const DEADLINE: Duration = Duration::from_secs(30);
/// What a rank prints if it has read its peer's memory itself.
const DIRECT: &str = "this rank has read its peer's memory";

/// What a job has printed, or else why it has failed.
pub fn finish(command: &mut Command) -> Result<Result<String, String>> {
    let mut output = tempfile::tempfile()?;
    let mut job = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
    let began = Instant::now();
    let status = loop {
        match job.try_wait()? {
            Some(status) => break status,
            None if began.elapsed() < DEADLINE => std::thread::sleep(Duration::from_millis(10)),
            None => {
                // Its ranks go with it.
                job.kill().and_then(|()| job.wait())?;
                return Ok(Err(format!("two ranks have not finished in {DEADLINE:?}")));
            }
        }
    };
    let mut said = Vec::new();
    output.rewind().and_then(|()| output.read_to_end(&mut said))?;
    let said = String::from_utf8_lossy(&said);
    let is_cause = |line: &&str| line.contains(char::is_alphabetic) && !line.contains("estafet: warning: ");
    let cause = said.lines().find(is_cause).unwrap_or("the job has failed").trim_start_matches("estafet: ");
    Ok(if status.success() { Ok(said.to_string()) } else { Err(cause.into()) })
}

/// Returns whether the bytes have moved by RDMA, or else why they have not moved.
pub fn run(setup: &Setup, transport: &str) -> Result<Result<bool, String>> {
    let program = std::env::current_exe()?;
    let mut command = setup.command(&[program.clone().into()]);
    command.args(["run", "-n", "2", "--mca", "btl", transport, "--mca", "pml_rendezvous", "get"]);
    Ok(finish(command.arg(program).args(["doctor", "--as-rank"]))?.map(|said| said.contains(DIRECT)))
}

/// One of those ranks.
pub fn rank() -> Result<ExitCode> {
    let world = estafet::init()?;
    let other = (world.rank() + 1) % world.size();
    for len in LENGTHS {
        let bytes_of = |rank: usize| Vec::from_iter((0..len).map(|at| (at % 251 + rank) as u8));
        let send = world.isend(other, 0, bytes_of(world.rank()))?;
        let mut received = vec![0u8; len];
        world.recv(other, 0, &mut received)?;
        send.wait()?;
        ensure!(received == bytes_of(other), "a message of {len} bytes has arrived damaged");
    }
    print(if world.counters().get_bytes > 0 { DIRECT } else { "" })
}
