//! Finding a way between hosts.
#![expect(clippy::redundant_closure, reason = "a job finds its test by the name of its closure")]

use std::time::Duration;

use estafet::{PeerErrorKind, World, init, init_with, wait_all};
use estafet_engine::{
    Completion, Context, Engine, Envelope, Mode, NoHost, Outcome, Pack, Pattern, Rank, ReceiveBuffer, Runnable,
    SendBuffer, Status, Tag, Unpack, load_settings,
};
use estafet_tests::{Job, TWO_HOSTS, case, hosts_command, noise};

use crate::{SIZES, assert_lost, await_signal, barrier, own_rank, say, signal, swap_with_all, tcp_sockets, until};

const DROP_SYNS: &str = "'tcp flags == syn drop'";

/// All sizes go both ways, and every socket has its peer in the subnet that the case names, if it names one.
fn exchange() {
    let world = init().unwrap();
    for &len in SIZES[..13].iter() {
        swap_with_all(&world, len);
    }
    let sockets = tcp_sockets("established");
    assert_eq!(sockets.is_empty(), case().is_empty());
    assert!(sockets.iter().all(|(_, peer)| peer.starts_with(&case())), "{sockets:?}");
    barrier(&world);
}

/// Field case 8. The link that drops everything is the one that looks best.
#[test]
fn twin_bridges_and_a_dead_link_are_passed_over() {
    let dead = "wire a b dead 10.9.0.x/24; filter a 'iifname dead drop'; filter b 'iifname dead drop'";
    let bridges = "for h in a b; do on $h ip link add docker0 type veth peer name v; plug $h v; plug $h docker0 172.17.0.1/16; done";
    let setup = format!("host a b; {bridges}; {dead}; wire a b e0 10.0.0.x/24");
    Job::of(2).on_hosts(&setup, "ab").case("10.0.0.").run(|| exchange()).quiet();
}

/// Field case 9.
#[test]
fn one_host_needs_neither_a_vpn_that_works_nor_any_network() {
    let vpn = "on a ip tuntap add tun0 mode tun; plug a tun0 10.8.0.1/24";
    let with_carrier = "host b; wire a b vpn 10.8.0.x/24; filter a 'ip daddr 10.8.0.0/24 drop'";
    for setup in [vpn, with_carrier, "true"] {
        let job = Job::of(2).on_hosts(&format!("host a; {setup}"), "a");
        job.clone().mca("btl", "tcp").case("127.0.0.1:").run(|| exchange()).quiet();
        job.run(|| exchange()).quiet();
    }
}

/// Field case 10. Every veth has link-local addresses besides.
#[test]
fn either_version_of_ip_will_do() {
    for (setup, subnet) in [
        ("10.0.0.x/24; on a sysctl -q net.ipv6.conf.all.disable_ipv6=1", "10."),
        ("10.0.0.x/24", "10."),
        ("fd00::x/64", "[fd00:"),
        ("10.0.0.x/24 fd00::x/64; for h in a b; do filter $h 'meta nfproto ipv6 drop'; done", "10."),
        ("10.0.0.x/24 fd00::x/64; for h in a b; do filter $h 'meta nfproto ipv4 drop'; done", "[fd00:"),
    ] {
        Job::of(2).on_hosts(&format!("host a b; wire a b e0 {setup}"), "ab").case(subnet).run(|| exchange()).quiet();
    }
}

/// Field case 11. Host b has no route back to a.
#[test]
fn a_member_behind_a_masquerading_router_is_let_in() {
    let setup = "host a r b; wire a r inner 192.168.0.x/24; wire r b outer 10.0.0.x/24; \
        on a ip route add default via 192.168.0.2; on r sysctl -q net.ipv4.ip_forward=1; \
        on r nft 'add table ip t; add chain ip t c { type nat hook postrouting priority 0; }; add rule ip t c masquerade'";
    Job::of(2).on_hosts(setup, "ab").case("10.0.0.").run(|| exchange()).quiet();
}

#[test]
fn interfaces_are_chosen_and_refused_by_name_or_subnet() {
    let setup = "host a b; wire a b eth1 10.1.0.x/24; wire a b eth10 10.2.0.x/24 fd00::x/64";
    for (name, value, subnet) in [
        ("btl_tcp_if_include", "ETH1", "10.1."),
        ("btl_tcp_if_include", "lo, 10.2.0.0/16", "10.2."),
        ("btl_tcp_if_exclude", "eth1", "10.2."),
        ("btl_tcp_if_exclude", "10.0.0.0/8", "[fd00:"),
        ("btl_tcp_disable_family", "4", "[fd00:"),
    ] {
        Job::of(2).on_hosts(setup, "ab").mca(name, value).case(subnet).run(|| exchange()).quiet();
    }
    for (name, value, why) in [
        ("btl_tcp_if_include", "eth0", "leave none of the interfaces that are up (lo 127.0.0.1/8, eth1 10.1.0."),
        ("btl_tcp_if_exclude", "eth", "none of its addresses (127.0.0.1/8, ::1/128) can be reached from here"),
        ("btl", "^tcp", "it is in another network namespace, its transports are self,sm"),
    ] {
        let job = Job::of(2).on_hosts(setup, "ab").mca(name, value).run(|| exchange());
        job.failed(&["cannot be reached", why]);
    }
}

#[test]
fn a_host_is_reached_through_shared_memory_and_only_the_others_by_tcp() {
    Job::of(4)
        .on_hosts(TWO_HOSTS, "aabb")
        .run(|| {
            let world = init().unwrap();
            for len in SIZES {
                swap_with_all(&world, len);
            }
            assert_eq!((tcp_sockets("established").len(), world.counters().links), (2, 4));
            barrier(&world);
        })
        .quiet();
}

/// Field case 13.
#[test]
fn a_one_way_firewall_is_passed_by_dialling_back() {
    for rule in [DROP_SYNS, "'tcp flags == syn reject with tcp reset'"] {
        let job = Job::of(2).on_hosts(&format!("{TWO_HOSTS}; filter b {rule}"), "ab");
        let body = || match (init().unwrap(), &case()[..]) {
            (world, _) if world.rank() == 0 => signal(&world, 1),
            (world, "named") => await_signal(&world, 0),
            (world, _) => drop(world.recv::<u8>(estafet::ANY_SOURCE, 99, &mut []).unwrap()),
        };
        job.clone().case("named").run(body).quiet();
        job.mca("mpi_preconnect_all", "1").run(body).quiet();
    }
}

/// Field case 13.
#[test]
fn a_firewall_in_both_directions_is_an_error_with_addresses_ports_and_remedy() {
    let setup = format!("host a b; wire a b e0 10.0.0.x/24 fd00::x/64; filter a {DROP_SYNS}; filter b {DROP_SYNS}");
    let job = Job::of(2).on_hosts(&setup, "ab").mca("btl_tcp_timeout", "2s");
    let job = job.mca("btl_tcp_port_min_v4", "5000").mca("btl_tcp_port_min_v6", "6000");
    let body = || match init() {
        Ok(world) if world.rank() == 0 => say(assert_lost(world.send(1, 1, b"x"), 1, PeerErrorKind::Unreachable)),
        Ok(world) => drop(assert_lost(world.recv(0, 1, &mut [0u8]), 0, PeerErrorKind::Unreachable)),
        Err(error) => say(format!("at start-up: {error}")),
    };
    let story = [
        " on b) cannot be reached: by TCP, 10.0.0.2:5000: no answer, [fd00::2]:6000: no answer",
        "btl_tcp_port_min_v4",
    ];
    job.clone().run(body).ok().saying(&story);
    // The one that gives up later may hear first that the other has ended.
    let words = ["at start-up: rank 0", "at start-up: rank 1", ") cannot be reached: by TCP, 10.0.0."];
    job.mca("mpi_preconnect_all", "1").run(body).ok().saying(&words);
}

/// Field case 13. The ranks that have a port are dialled by those that have none.
#[test]
fn two_ports_for_four_ranks_leave_one_pair_with_an_error() {
    let job = Job::of(4).on_hosts("host a", "a").mca("btl", "tcp").mca("btl_tcp_disable_family", "6");
    let job = job.mca("btl_tcp_port_min_v4", "5000").mca("btl_tcp_port_range_v4", "2").run(|| {
        let world = init().unwrap();
        let sends: Vec<_> = (0..4).map(|to| world.isend(to, 1, vec![0u8]).unwrap()).collect();
        for error in (0..4).filter_map(|from| world.recv(from, 1, &mut [0u8]).err()) {
            say(error);
        }
        wait_all(&sends, None).unwrap();
    });
    let job = job
        .ok()
        .saying(&["at that rank no port from 5000 to 5001 was free (btl_tcp_port_min_v4, btl_tcp_port_range_v4)"]);
    assert_eq!(job.stderr.lines().count(), 2);
}

fn bytes_sent(interface: &str) -> usize {
    std::fs::read_to_string(format!("/sys/class/net/{interface}/statistics/tx_bytes")).unwrap().trim().parse().unwrap()
}

/// Makes the link bulky, and waits for its rails.
fn widen(world: &World, sockets: usize) {
    swap_with_all(world, 1 << 20);
    until(|| tcp_sockets("established").len() >= sockets);
    barrier(world);
}

#[test]
fn long_messages_are_striped_over_every_link() {
    Job::of(2)
        .on_hosts(&format!("{TWO_HOSTS}; wire a b e1 10.0.1.x/24"), "ab")
        .mca("btl_tcp_links", "2")
        .run(|| {
            let world = init().unwrap();
            swap_with_all(&world, 8);
            assert_eq!(tcp_sockets("established").len(), 1);
            barrier(&world);
            widen(&world, 4);
            for n in 0..4 {
                swap_with_all(&world, (16 << 20) + n);
            }
            assert_eq!(tcp_sockets("established").len(), 4);
            assert!(["e0", "e1"].map(bytes_sent).iter().all(|&bytes| bytes > 4 << 20));
            barrier(&world);
        })
        .quiet();
}

/// Field case 28. No number on a link could wrap: its frames take one socket.
#[test]
fn messages_keep_their_order_while_one_of_two_paths_is_slow() {
    Job::of(2)
        .on_hosts(&format!("{TWO_HOSTS}; slow_wire 10+5 a b e1 10.0.1.x/24"), "ab")
        .mca("btl_tcp_if_include", "e0,e1")
        .run(|| {
            let world = init().unwrap();
            let mut buffer = vec![0; 1 << 20];
            let len = |n: usize| if n % 5000 == 7 { 1 << 20 } else { [0, 8, 100, 3000][n % 4] };
            widen(&world, 2);
            if world.rank() == 0 {
                for window in (0..70_000).step_by(1000) {
                    let sends: Vec<_> =
                        (window..window + 1000).map(|n| world.isend(1, 1, noise(n, len(n))).unwrap()).collect();
                    wait_all(&sends, None).unwrap();
                }
                return assert!(bytes_sent("e1") > 1 << 20);
            }
            for n in 0..70_000 {
                let status = world.recv(0, 1, &mut buffer).unwrap();
                assert!(buffer[..status.len] == noise(n, len(n)), "message {n} is wrong");
            }
        })
        .quiet();
}

struct Nothing;

impl Completion for Nothing {}

impl Runnable for Nothing {
    fn run(self, _: Status) {}
}

/// A message of one byte.
struct Byte(u8);

impl Pack for Byte {
    fn pack(&mut self, into: &mut [u8]) {
        into[0] = self.0;
    }
}

impl Unpack for Byte {
    fn unpack(&mut self, from: &[u8]) {
        assert_eq!(from, [self.0]);
    }
}

/// Field case 12. Each start has two new endpoints, which meet over a wire with random delays.
#[test]
fn ranks_that_both_send_first_lose_nothing_in_a_thousand_starts() {
    Job::of(8)
        .on_hosts(&format!("{TWO_HOSTS}; slow_wire 1+1 a b e1 10.0.1.x/24"), "ab")
        .mca("btl_tcp_if_include", "10.0.1.0/24")
        .run(|| {
            let world = init_with(&[("btl_tcp_if_include", "e0")]).unwrap();
            let settings = load_settings(&estafet_mca::Sources::from_environment()).unwrap();
            let other = world.rank() ^ 1;
            let mut address = [0; 1000];
            let mut rng = fastrand::Rng::with_seed(own_rank() as u64);
            for _ in 0..250 {
                let engine = Engine::<Nothing>::open(&settings, crate::engine_options("one of two")).unwrap();
                world.send(other, 1, &engine.address().to_bytes()).unwrap();
                let len = world.recv(other, 1, &mut address).unwrap().len;
                let peer = engine.add_peer(&engine.read_address("the other", &address[..len]).unwrap(), None);
                std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
                let info = Envelope::new(Context(0), Rank(0), Tag(0)).into();
                for n in 0..3 {
                    let buffer = SendBuffer::Packed(1, Box::new(Byte(n)));
                    engine.start_send(peer, info, buffer, Mode::Standard, Some(Nothing), drop);
                }
                let receive = |n| {
                    let buffer = ReceiveBuffer::Packed(1, Box::new(Byte(n)));
                    engine.receive(&NoHost, Some(peer), Pattern::new(Context(0), None, None), buffer).unwrap().outcome
                };
                assert_eq!([0, 1, 2].map(receive), [Outcome::Done; 3]);
                assert_eq!(engine.counters().links, 1);
                engine.close().unwrap();
            }
            assert!(
                hosts_command(&["on", "a", "cat", "/sys/class/net/e1/statistics/tx_packets"])
                    .trim()
                    .parse::<u32>()
                    .unwrap()
                    > 1000
            );
        })
        .quiet();
}
