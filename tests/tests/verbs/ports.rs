//! Hosts with two ports.

use estafet::init;
use estafet_tests::noise;
use estafet_tests::ranks::{await_signal, barrier, signal};

use crate::shim::{Second, count, job_on};

/// Rank 0 is the initiator, and its first port is `rxe0`.
#[test]
fn long_messages_are_striped_over_equal_ports_and_copied_where_the_second_fails() {
    const LEN: usize = 1 << 20;
    let _device = Second::new();
    for adapters in ["", "rxe1=unreadable"] {
        let body = || {
            let world = init().unwrap();
            let mut bytes = vec![0; LEN];
            for round in 0..8 {
                if world.rank() == 0 {
                    world.send(1, 0, &noise(round, LEN)).unwrap();
                } else {
                    world.recv(0, 0, &mut bytes).unwrap();
                    assert!(bytes == noise(round, LEN));
                }
            }
            barrier(&world);
            let read = [c"bytes_read_by_rxe0", c"bytes_read_by_rxe1"].map(count);
            match (world.rank(), estafet_tests::case().is_empty()) {
                (0, is_whole) => assert_eq!(world.counters().copy_bytes == 0, is_whole),
                (_, true) => {
                    assert!(read[0] + read[1] == 8 * LEN && read.iter().all(|&bytes| bytes >= LEN), "{read:?}")
                }
                (_, false) => assert!(read[1] > 0, "{read:?}"),
            }
        };
        job_on(adapters, 2).case(adapters).run(body).quiet();
    }
}

mod long {
    use super::*;

    #[test]
    fn the_fastest_port_that_works_is_taken_and_ranks_spread_over_equal_ones() {
        let _device = Second::new();
        let body = || {
            let world = init().unwrap();
            if world.rank() < 2 { signal(&world, world.rank() + 2) } else { await_signal(&world, world.rank() - 2) }
        };
        let ports_taken = |adapters| {
            let said = job_on(adapters, 4).mca("btl_base_verbose", "1").run(body).ok().stderr;
            ["rxe0", "rxe1"].map(|name| said.matches(&format!("by verbs (from {name}:1)")).count())
        };
        assert_eq!(ports_taken("rxe0=bnxt_re,rxe1=mlx5"), [0, 4]);
        assert_eq!(ports_taken("rxe0=broken,rxe1=bnxt_re"), [0, 4]);
        assert_eq!(ports_taken(""), [2, 2]);
    }

    #[test]
    fn a_peer_that_one_port_does_not_reach_is_tried_on_the_next() {
        let _device = Second::new();
        let job = job_on("rxe0=uncabled", 2).mca("btl_base_verbose", "1").mca("btl_verbs_connect_timeout", "16s");
        let body = || {
            let world = init().unwrap();
            if world.rank() == 0 { world.send(1, 0, &[1u8]) } else { world.recv(0, 0, &mut [0u8]).map(drop) }.unwrap();
        };
        assert_eq!(job.run(body).ok().stderr.matches("by verbs (from rxe1:1)").count(), 2);
    }
}
