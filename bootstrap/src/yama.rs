//! Cross-memory attach under Yama. At its default scope, only a process's ancestors may reach its memory, and the
//! descendants of one process that it names. A rank names its launcher.

use std::{env, fs};

use rustix::process::{PTracer, Pid, getppid, set_ptracer};

use crate::detect::PLACE_VARIABLES;

/// Lets the other ranks of this job, and nothing that their launcher has not started, read and write this process.
pub fn allow_cma_from_job() {
    let is_restricted = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() == "1");
    if is_restricted && let Some(launcher) = launcher() {
        // If this fails, long messages are copied through shared memory.
        let _ = set_ptracer(PTracer::ProcessID(launcher));
    }
}

/// The nearest ancestor that is no wrapper of this rank. A wrapper has the rank's variable in its own environment.
fn launcher() -> Option<Pid> {
    let assignment = PLACE_VARIABLES.iter().find_map(|[name, _]| Some(format!("{name}={}", env::var(name).ok()?)))?;
    let mut ancestor = getppid()?;
    loop {
        let directory = format!("/proc/{}", ancestor.as_raw_nonzero());
        let Ok(environment) = fs::read(format!("{directory}/environ")) else {
            // It is another user's, as Slurm's step daemon is. Init's descendants would be everybody.
            return (!ancestor.is_init()).then_some(ancestor);
        };
        if !environment.split(|&byte| byte == 0).any(|entry| entry == assignment.as_bytes()) {
            return Some(ancestor);
        }
        let status = fs::read_to_string(format!("{directory}/status")).ok()?;
        ancestor = Pid::from_raw(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?)?;
    }
}
