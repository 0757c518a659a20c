//! Sandboxes, namespaces and strangers.

use std::io::Write;
use std::os::unix::net::UnixStream;

use estafet::init;
use estafet_sys::CpuSet;
use estafet_tests::costs::refuse;
use estafet_tests::{Job, Sandbox, case};
use rustix::net::{AddressFamily, RecvFlags, SocketAddrUnix, SocketType};
use rustix::process::{Resource, Rlimit, setrlimit};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use crate::{SIZES, barrier, descriptors, own_rank, swap_with_all, tcp_sockets, until};

fn forbid(calls: &[libc::c_long]) {
    refuse(calls.iter().map(|&call| (call, Vec::new())).collect(), libc::EPERM);
}

/// Field case 1.
#[test]
fn where_cma_is_refused_data_is_copied_without_a_word() {
    for when in ["before", "after"] {
        Job::of(2)
            .mca("pml_rendezvous", "get")
            .case(when)
            .run(|| {
                let calls = [
                    libc::SYS_process_vm_readv,
                    libc::SYS_process_vm_writev,
                    libc::SYS_membarrier,
                    libc::SYS_pidfd_open,
                ];
                if case() == "before" {
                    forbid(&calls);
                }
                let world = init().unwrap();
                swap_with_all(&world, 1 << 20);
                assert_eq!(world.counters().copy_bytes > 0, case() == "before");
                forbid(&calls);
                for len in SIZES.into_iter().chain([64 << 20]) {
                    swap_with_all(&world, len);
                }
                assert!(world.counters().copy_bytes > 64 << 20);
            })
            .quiet();
    }
}

/// Field case 2. Without address randomisation, a rank that read its own memory would find a buffer there.
#[test]
fn ranks_in_namespaces_of_their_own_find_a_path() {
    for spaces in ["-r", "-rpf", "-rpfi", "-rpfim"] {
        Job::of(3)
            .around_rank(&["setarch", "-R", "unshare", spaces])
            .case(spaces)
            .run(|| {
                assert_eq!(std::process::id() == 1, case().contains('p'));
                let world = init().unwrap();
                for len in SIZES {
                    swap_with_all(&world, len);
                }
            })
            .quiet();
    }
}

#[test]
fn ranks_that_seem_local_and_cannot_share_memory_use_tcp() {
    let body = || {
        match (&case()[..], own_rank()) {
            ("no memfd", 1) => forbid(&[libc::SYS_memfd_create]),
            ("small files", 1) => setrlimit(Resource::Fsize, Rlimit { current: Some(1 << 20), maximum: None }).unwrap(),
            _ => {}
        }
        let world = init().unwrap();
        for len in SIZES {
            swap_with_all(&world, len);
        }
        assert_eq!(tcp_sockets("established").len(), [1, 2, 1][world.rank()]);
        barrier(&world);
    };
    for case in ["no memfd", "small files"] {
        Job::of(3).case(case).run(body).ok().saying(&["rank 1 (pid", "sm cannot be used"]);
    }
}

#[test]
fn ranks_that_cannot_reach_each_others_segments_use_tcp() {
    let body = || {
        let world = init().unwrap();
        let is_unix = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_UNIX as u64);
        let unix_sockets = vec![SeccompRule::new(vec![is_unix.unwrap()]).unwrap()];
        refuse([(libc::SYS_readlinkat, Vec::new()), (libc::SYS_socket, unix_sockets)].into(), libc::EPERM);
        // So that both ends have their filters, and connect at once.
        std::thread::sleep(std::time::Duration::from_millis(300));
        for len in SIZES {
            swap_with_all(&world, len);
        }
        barrier(&world);
    };
    for _ in 0..5 {
        Job::of(3).mca("btl_base_verbose", "1").run(body).ok().saying(&["by tcp"]);
    }
}

/// The filter refuses a short mask, as the kernel of a host with 4,096 CPUs does.
#[test]
fn a_host_with_more_than_a_thousand_cpus_tells_a_rank_its_own() {
    Job::of(1)
        .run(|| {
            let own = CpuSet::current();
            let is_short = SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Lt, 4096 / 8).unwrap();
            let rules = [(libc::SYS_sched_getaffinity, vec![SeccompRule::new(vec![is_short]).unwrap()])];
            refuse(rules.into(), libc::EINVAL);
            assert!(rustix::thread::sched_getaffinity(None).is_err());
            assert!(own.count() > 0 && CpuSet::current() == own);
        })
        .quiet();
}

const SMALL_SHM: &str = "mount -t tmpfs -o size=1m none /dev/shm && cd /dev/shm && export TMPDIR=$PWD HOME=$PWD";

/// Field case 3.
#[test]
fn a_tiny_or_full_dev_shm_does_not_matter() {
    Job::of(8)
        .around_job(&["unshare", "-rm", "sh", "-c", &format!("{SMALL_SHM} && exec \"$@\""), "sh"])
        .run(|| {
            let world = init().unwrap();
            assert!(std::fs::write(format!("/dev/shm/filler-{}", world.rank()), vec![1; 2 << 20]).is_err());
            for _ in 0..40 {
                swap_with_all(&world, 16_000);
            }
        })
        .quiet();
}

/// Field case 4. Ranks that outlived their launcher would keep its output open, and meet the watchdog.
#[test]
fn nothing_is_left_behind_by_sigkill_at_any_moment() {
    let traffic = || {
        let world = init().unwrap();
        for round in 0..if case().is_empty() { usize::MAX } else { 3 } {
            swap_with_all(&world, SIZES[round % 13]);
        }
    };
    for moment in 1..=20 {
        let script = format!(
            "{SMALL_SHM} && timeout -s KILL {}e-3 \"$@\" | cat > /dev/null; find /dev/shm -mindepth 1",
            moment * moment / 4 + 1
        );
        let job = Job::of(4).around_job(&["unshare", "-rm", "sh", "-c", &script, "sh"]).run(traffic).ok();
        assert_eq!(job.stdout, "");
    }
    Job::of(4).case("briefly").unprivileged(&Sandbox::create()).run(traffic).quiet();
}

/// The name at which this very process listens for peers.
fn own_listener() -> String {
    let ours = descriptors();
    let table = std::fs::read_to_string("/proc/net/unix").unwrap();
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let row = rows.find(|row| {
        row.len() == 8 && row[7].starts_with("@estafet-sm-") && ours.contains(&format!("socket:[{}]", row[6]))
    });
    row.unwrap()[7][1..].into()
}

#[test]
fn strangers_get_nothing_and_leave_nothing() {
    Job::of(2)
        .run(|| {
            let world = init().unwrap();
            swap_with_all(&world, 8);
            let name = SocketAddrUnix::new_abstract_name(own_listener().as_bytes()).unwrap();
            let baseline = descriptors().len();
            let call = || {
                let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
                rustix::net::connect(&socket, &name).unwrap();
                UnixStream::from(socket)
            };
            let silent = call();
            drop(call());
            for greeting in [&b"GET / HTTP/1.0\r\n\r\n"[..], &[0; 20], &[0; 49], &[3], &[0xff; 5000]] {
                let mut stranger = call();
                stranger.write_all(greeting).unwrap();
                assert_eq!(rustix::net::recv(&stranger, &mut [0; 100], RecvFlags::empty()).unwrap().0, 0);
                swap_with_all(&world, 100_000);
            }
            drop(silent);
            until(|| descriptors().len() <= baseline);
            assert_eq!(world.counters().links, 2);
        })
        .quiet();
}

#[test]
fn closing_gives_back_every_descriptor_and_thread() {
    Job::of(3).run_on_each(|| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        // Two descriptors are the launcher's.
        let before = (descriptors().len() - 2, threads());
        let world = init().unwrap();
        swap_with_all(&world, 100_000);
        world.close().unwrap();
        until(|| (descriptors().len(), threads()) == before);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:estafet"));
    });
}
