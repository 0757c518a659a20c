//! The checks of this host's devices and limits. They use the code that ranks use.

use std::fs::read_to_string;
use std::io::ErrorKind;

use estafet_btl_ofi::OfiBtl;
use estafet_btl_tcp::Interfaces;
use estafet_btl_verbs::{Unavailable, Verdict};
use estafet_mca::Settings;
use estafet_rcache::Watcher;
use rustix::process::{Resource, getrlimit};

use super::Finding;

/// With less, verbs shrinks its queues and registers in small pieces.
const AMPLE_MEMLOCK: u64 = 256 << 20;
/// Enough for a full host, and TCP to a few thousand ranks.
const AMPLE_DESCRIPTORS: u64 = 4096;
const LIMITS: &str =
    "in /etc/security/limits.conf, and in the unit of the batch system's daemon or the container's options";

fn is_set(settings: &Settings, name: &str) -> bool {
    settings.iter().any(|setting| setting.spec.name == name && setting.origin.is_some())
}

/// One finding for each port. Also says whether any is active.
fn rdma(settings: &Settings) -> (Vec<Finding>, bool) {
    let remedy =
        "check `ibv_devinfo`, the permissions of /dev/infiniband, and btl_verbs_if_include; jobs use TCP meanwhile";
    let has_any = std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut entries| entries.next().is_some());
    let verdicts = estafet_btl_verbs::survey(settings);
    let works = verdicts.as_ref().is_ok_and(|verdicts| verdicts.iter().any(|verdict| verdict.is_taken));
    let only = |finding| (vec![finding], false);
    match verdicts {
        _ if !works && OfiBtl::has_device() => {
            only(Finding::Fine("there is one for libfabric, which is not tried here".into()))
        }
        Err(Unavailable::NoDevice(why)) if !has_any => {
            only(Finding::Fine(format!("{why}, so ranks on other hosts are reached by TCP")))
        }
        Err(Unavailable::NoDevice(why) | Unavailable::Unusable(why)) => only(Finding::warning(why, remedy)),
        Ok(verdicts) if verdicts.is_empty() => only(Finding::warning("no RDMA port is allowed", remedy)),
        Ok(verdicts) => {
            let is_active = works || verdicts.iter().any(|verdict| verdict.is_fault);
            let finding = |Verdict { text, is_fault, .. }| match (works, is_fault) {
                (true, true) => Finding::Fine(format!("{text}, so a job passes it over")),
                (true, false) => Finding::Fine(text),
                (false, _) => Finding::warning(text, remedy),
            };
            (verdicts.into_iter().map(finding).collect(), is_active)
        }
    }
}

fn memlock(has_rdma: bool) -> Finding {
    let Some(limit) = getrlimit(Resource::Memlock).current else { return Finding::Fine("unlimited".into()) };
    let what = format!("a rank may pin {} KiB", limit >> 10);
    match limit {
        AMPLE_MEMLOCK.. => Finding::Fine(what),
        _ if !has_rdma => Finding::Fine(format!("{what}, and only RDMA pins any")),
        _ => Finding::warning(
            format!("{what}, so long messages are slow"),
            format!("set `ulimit -l` to unlimited, {LIMITS}"),
        ),
    }
}

fn userfaultfd(settings: &Settings, has_rdma: bool) -> Finding {
    let is_watching = Watcher::new(settings).is_ok_and(|watcher| watcher.is_watching());
    let (what, remedy) = match Watcher::start() {
        _ if is_watching => return Finding::Fine("it works, so registrations are cached".into()),
        Err(error) if error.kind() == ErrorKind::Unsupported => (error.to_string(), "use Linux 6.10 or later"),
        Err(error) => (
            format!("it is refused ({error})"),
            "allow it in the seccomp profile, or before Linux 5.11 set vm.unprivileged_userfaultfd=1",
        ),
        Ok(_) if is_set(settings, "mpi_leave_pinned") => ("mpi_leave_pinned turns it off".into(), "unset that"),
        Ok(_) => (
            "it is not trusted before Linux 5.19".into(),
            "set mpi_leave_pinned=1 if the program never write-protects its buffers, and unmaps from one thread at a time",
        ),
    };
    if has_rdma {
        Finding::warning(format!("{what}, so every long message is registered anew"), remedy)
    } else {
        Finding::Fine(format!("{what}, and only RDMA needs it"))
    }
}

fn descriptors() -> Finding {
    let Some(limit) = getrlimit(Resource::Nofile).maximum else { return Finding::Fine("unlimited".into()) };
    let what = format!("a rank may have {limit}, and needs 1 for each peer by TCP");
    if limit >= AMPLE_DESCRIPTORS {
        Finding::Fine(what)
    } else {
        Finding::warning(what, format!("raise `ulimit -Hn`, {LIMITS}"))
    }
}

fn interfaces(settings: &Settings) -> Finding {
    let remedy = "bring one up, or change btl_tcp_if_include and btl_tcp_if_exclude";
    let found = match Interfaces::find(settings) {
        Ok(found) => found,
        Err(error) => return Finding::warning(format!("they cannot be listed ({error})"), "allow netlink sockets"),
    };
    let names: Vec<_> = found.allowed.iter().map(|it| format!("{} {}", it.interface, it.subnet)).collect();
    if names.is_empty() {
        Finding::warning(found.problem(), remedy)
    } else if found.allowed.iter().all(|it| it.subnet.addr().is_loopback()) {
        Finding::warning(format!("TCP has only {}, so no job can span hosts", names.join(", ")), remedy)
    } else {
        Finding::Fine(format!("TCP may use {}", names.join(", ")))
    }
}

/// `works` is what a transfer has shown.
pub fn cma(settings: &Settings, works: bool) -> Finding {
    let scope = read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let remedy = match scope.trim() {
        _ if works => return Finding::Fine("ranks can copy straight from each other".into()),
        _ if is_set(settings, "btl_sm_single_copy_mechanism") => "unset btl_sm_single_copy_mechanism",
        "" | "0" | "1" => "allow process_vm_readv and process_vm_writev in the seccomp profile",
        _ => "set kernel.yama.ptrace_scope=1",
    };
    Finding::warning(
        "ranks cannot copy straight from each other, so a long message waits for a sender that computes",
        remedy,
    )
}

/// The checks that run no job, each with its subject. Also says whether an RDMA port is active.
pub fn all(settings: &Settings) -> (Vec<(&'static str, Finding)>, bool) {
    let (ports, has_rdma) = rdma(settings);
    let typo =
        |warning| ("parameters", Finding::warning(warning, "correct or remove it; `estafet info` lists them all"));
    let mut findings = Vec::from_iter(settings.warnings().iter().map(typo));
    findings.extend(ports.into_iter().map(|finding| ("RDMA devices", finding)));
    findings.extend([
        ("memlock", memlock(has_rdma)),
        ("userfaultfd", userfaultfd(settings, has_rdma)),
        ("descriptors", descriptors()),
        ("interfaces", interfaces(settings)),
    ]);
    (findings, has_rdma)
}
