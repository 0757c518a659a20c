//! TCP on loopback: how many sockets there are, who gets in, and what system calls are made.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use estafet::{PeerErrorKind, init, wait_all};
use estafet_engine::{Address, Completion, Engine, NoHost, Runnable, Status, load_settings};
use estafet_mca::{Assignment, Level, Sources};
use estafet_tests::{Job, case, noise};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{SIZES, assert_lost, await_signal, barrier, descriptors, say, signal, swap_with_all, tcp_sockets, until};

fn over_tcp<'a>(ranks: usize) -> Job<'a> {
    Job::of(ranks).mca("btl", "self,tcp").mca("btl_tcp_if_include", "127.0.0.1")
}

#[test]
fn a_rank_that_talks_to_three_peers_holds_three_sockets_unless_it_preconnects() {
    for (preconnect, sockets) in [("0", 3), ("1", 7)] {
        let job = over_tcp(8).mca("mpi_preconnect_all", preconnect).case(sockets).run(|| {
            let world = init().unwrap();
            let sockets = case().parse().unwrap();
            let neighbours = [1, 2, 4].map(|bit| world.rank() ^ bit);
            assert!(sockets == 3 || world.counters().links == 8);
            // After three rounds, every rank has heard from every other by some way.
            for round in 0..4 {
                for &to in neighbours.iter() {
                    signal(&world, to);
                }
                for &from in neighbours.iter() {
                    await_signal(&world, from);
                }
                if round == 0 {
                    until(|| tcp_sockets("established").len() <= sockets);
                    assert_eq!(tcp_sockets("established").len(), sockets);
                }
            }
        });
        job.quiet();
    }
}

struct Never;

impl Completion for Never {}

impl Runnable for Never {
    fn run(self, _: Status) {}
}

/// An endpoint that belongs to no job. It listens at `port`, if that is given.
fn lone_endpoint(port: Option<&str>) -> Engine<Never> {
    let mut params = vec![("btl", "tcp"), ("btl_tcp_if_include", "127.0.0.1"), ("btl_tcp_timeout", "2s")];
    params.extend(port.into_iter().flat_map(|port| [("btl_tcp_port_min_v4", port), ("btl_tcp_port_range_v4", "1")]));
    let assignments =
        params.iter().map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "test")).collect();
    let settings = load_settings(&Sources { assignments, ..Default::default() }).unwrap();
    Engine::open(&settings, crate::engine_options("an endpoint of no job")).unwrap()
}

/// The error of a connection to `address`.
fn connect_error(address: &Address) -> String {
    let caller = lone_endpoint(None);
    let peer = caller.add_peer(&caller.read_address("it", &address.to_bytes()).unwrap(), None);
    caller.connect_all(&NoHost, &[peer]).unwrap_err().to_string()
}

/// Field case 14. The other job's rank had this very port before.
#[test]
fn strangers_are_dropped_and_leave_nothing() {
    over_tcp(2)
        .on_hosts("host a b; wire a b e0 10.0.0.x/24", "a")
        .mca("btl_tcp_port_min_v4", "5000")
        .run(|| {
            let other_jobs = (crate::own_rank() == 0).then(|| lone_endpoint(Some("4999")).address().clone());
            let port = if other_jobs.is_some() { "4999" } else { "5000" };
            let world = estafet::init_with(&[("btl_tcp_port_min_v4", port)]).unwrap();
            swap_with_all(&world, 8);
            barrier(&world);
            let listener = tcp_sockets("listening").remove(0).0;
            let baseline = descriptors().len();
            let call = || TcpStream::connect(&listener).unwrap();
            let is_dropped = |mut stranger: TcpStream| !matches!(stranger.read(&mut [0; 100]), Ok(1..));
            let silent = call();
            let mut halting = call();
            halting.write_all(b"ESTF\x02\x00\x40\x00half").unwrap();
            drop(call());
            for handshake in [
                &b"GET / HTTP/1.0\r\n\r\n"[..],
                b"?",
                &[0xff; 5000],
                b"ESTF\x02\x00\xff\xff",
                b"ESTF\x02\x00\x02\x00\x00\x00",
            ] {
                let mut stranger = call();
                stranger.write_all(handshake).unwrap();
                assert!(is_dropped(stranger));
                swap_with_all(&world, 100_000);
            }
            let crowd: Vec<_> = (0..400).map(|_| call()).collect();
            assert!(other_jobs.is_none_or(|address| connect_error(&address).contains("127.0.0.1:4999: hung up")));
            swap_with_all(&world, 100_000);
            assert!(descriptors().len() <= baseline + 402 + 256);
            assert!(crowd.into_iter().chain([silent, halting]).all(is_dropped));
            until(|| descriptors().len() <= baseline);
            assert_eq!(world.counters().links, 2);
            barrier(&world);
        })
        .quiet();
}

#[test]
fn another_wire_version_is_named_by_both_ends() {
    Job::of(1)
        .on_hosts("host a", "a")
        .run(|| {
            let endpoint = lone_endpoint(Some("5000"));
            let mut answer = Vec::new();
            let mut newer = TcpStream::connect("127.0.0.1:5000").unwrap();
            newer.write_all(b"ESTF\x09\x00\x00\x00").and_then(|()| newer.read_to_end(&mut answer)).unwrap();
            assert!(answer.starts_with(b"ESTF\x02\x00"));

            let address = endpoint.address().clone();
            drop(endpoint);
            let newer = TcpListener::bind("127.0.0.1:5000").unwrap();
            let greet = |mut call: TcpStream| call.write_all(b"ESTF\x09\x00\x00\x00").map(|()| call);
            std::thread::spawn(move || newer.incoming().flatten().map(greet).collect::<Vec<_>>());
            let error = connect_error(&address);
            assert!(
                error.contains("it speaks wire version 9 and this rank speaks 2; load the same Estafet"),
                "{error}"
            );
        })
        .quiet();
}

/// Field case 15.
#[test]
fn a_soft_limit_on_descriptors_is_raised_and_a_hard_one_is_an_error_with_the_number_needed() {
    let body = || {
        let limit = case().parse().ok();
        setrlimit(Resource::Nofile, Rlimit { current: Some(32), maximum: limit }).unwrap();
        swap_with_all(&init().unwrap(), 100);
    };
    over_tcp(40).case(1024).run(body).quiet();
    Job::of(40).case(1024).run(body).quiet();
    let job = over_tcp(40)
        .case(32)
        .run(body)
        .failed(&["is out of descriptors (it may have 32 and needs up to ", "ulimit -Hn"]);
    let needs =
        job.stderr.split("needs up to ").skip(1).map(|text| text.split(')').next().unwrap().parse::<u32>().unwrap());
    over_tcp(40).case(needs.min().unwrap()).run(body).quiet();
}

/// Field case 15.
#[test]
fn a_listener_without_descriptors_tells_its_caller_and_does_not_spin() {
    let job = over_tcp(3).run(|| {
        let world = init().unwrap();
        match world.rank() {
            0 => {
                await_signal(&world, 1);
                let mut hoard = Vec::new();
                setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
                hoard.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
                let cpu_time = || rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).tv_sec;
                signal(&world, 1);
                await_signal(&world, 1);
                assert_eq!(cpu_time(), 0);
            }
            1 => {
                signal(&world, 0);
                await_signal(&world, 0);
                signal(&world, 2);
                await_signal(&world, 2);
                signal(&world, 0);
            }
            _ => {
                await_signal(&world, 1);
                say(assert_lost(world.send(0, 1, b"x"), 0, PeerErrorKind::Unreachable));
                signal(&world, 1);
            }
        }
    });
    job.ok().saying(&["that rank is out of descriptors (it may have 64 and needs up to 67)"]);
}

/// Field case 16. The buffers force short writes.
#[test]
fn interrupted_and_short_calls_lose_nothing() {
    let interrupt = "inject=sendto,sendmsg,recvfrom,readv,epoll_pwait,accept4:error=EINTR:when=2+3";
    for method in ["put", "copy"] {
        let job = over_tcp(2)
            .around_rank(&["strace", "-f", "-o", "/dev/null", "-e", interrupt])
            .mca("btl_tcp_sndbuf", "9000");
        let job = job.mca("pml_rendezvous", method).mca("btl_tcp_links", "2").run(|| {
            let world = init().unwrap();
            for &len in SIZES[..13].iter() {
                swap_with_all(&world, len);
            }
        });
        job.quiet();
    }
}

/// How many segments with data this rank's one socket has sent.
fn segments_sent() -> usize {
    let ss = estafet_tests::finish(estafet_tests::program("ss").args(["-HOtnpi", "state", "established"])).ok().stdout;
    let row = ss.lines().find(|row| row.contains(&format!("pid={},", std::process::id()))).unwrap();
    row.split_whitespace().find_map(|word| word.strip_prefix("data_segs_out:")).unwrap().parse().unwrap()
}

#[test]
fn a_burst_shares_its_writes_and_arrives_while_its_sender_computes() {
    let scratch = tempfile::tempdir().unwrap();
    over_tcp(2)
        .case(scratch.path().display())
        .run(|| {
            let world = init().unwrap();
            let mut bytes = vec![0; 50_000];
            barrier(&world);
            for (count, len) in [(10_000, 8), (64, 8), (3, 50_000), (70, 50_000)] {
                let flag = std::path::Path::new(&case()).join(format!("{count}"));
                let message = noise(count, len);
                if world.rank() == 0 {
                    let sends = Vec::from_iter((0..count).map(|_| world.isend(1, 1, message.clone()).unwrap()));
                    until(|| flag.exists());
                    wait_all(&sends, None).unwrap();
                    assert!(count < 10_000 || segments_sent() < count / 4);
                } else {
                    for _ in 0..count {
                        assert!(world.recv(0, 1, &mut bytes).is_ok() && bytes[..len] == message);
                    }
                    std::fs::write(flag, "").unwrap();
                }
                barrier(&world);
            }
        })
        .quiet();
}
