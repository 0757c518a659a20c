//! The limits and quirks of real adapters, which the shim imposes.

use estafet::init;
use estafet_btl::{Address, Failure, Flow, Frame, Identity, Limits, Payload, PeerId, RegionMut, Sink, Transport};
use estafet_btl_verbs::VerbsBtl;
use estafet_progress::ServiceThread;
use estafet_tests::finish;
use estafet_tests::ranks::{swap_with_all, until};
use rustix::event::{PollFd, PollFlags, poll};

use crate::SANDBOX;
use crate::diagnosis::doctor_without_mpis;
use crate::shim::{Second, command_on, count, job_on};

#[test]
fn broadcom_gets_queue_pairs_and_a_limited_partition_is_passed_over() {
    for adapter in ["rxe0=bnxt_re", "rxe0=partitioned"] {
        let body = || {
            let world = init().unwrap();
            for len in [8, 90, 170, 100_000] {
                swap_with_all(&world, len);
            }
            assert_eq!(count(c"traffic_class"), 106);
            assert!(count(c"relaxed_registrations") > 2);
        };
        job_on(adapter, 2).run(body).quiet();
    }
}

/// Counts what it is told.
#[derive(Default)]
struct Tally {
    links: usize,
    frames: usize,
}

impl Sink for Tally {
    fn connected(&mut self, _: Identity, _: &str, _: Limits) -> Option<PeerId> {
        self.links += 1;
        Some(PeerId(0))
    }

    fn frame(&mut self, _: PeerId, _: Frame<'_>) -> Flow {
        self.frames += 1;
        Flow::Continue
    }

    fn more(&mut self, _: PeerId, _: &[u8]) -> Flow {
        unreachable!("frames come whole")
    }

    fn landing(&mut self, _: PeerId) -> Option<RegionMut> {
        None
    }

    fn landed(&mut self, _: PeerId, _: usize) {}

    fn rdma_done(&mut self, _: usize, _: bool) {}

    fn lost(&mut self, _: PeerId, failure: Failure) {
        panic!("{failure}");
    }
}

#[test]
fn an_event_from_after_a_sleep_is_read_before_the_next_arming() {
    let body = || {
        let settings =
            crate::transport::settings(&[("btl_verbs_heartbeat", "1h"), ("btl_verbs_connect_timeout", "30s")]);
        let [(mut sender, _, _first), (mut receiver, address, _second)] = [(); 2].map(|()| {
            let mut address = Address::local("an end").unwrap();
            let (transport, wireup) = VerbsBtl::open(&settings, &mut address, (None, None)).unwrap();
            (transport, address, ServiceThread::spawn(vec![wireup]).unwrap())
        });
        let mut tally = Tally::default();
        sender.connect(PeerId(0), &address).unwrap();
        until(|| !(sender.poll(&mut tally) | receiver.poll(&mut tally)) && tally.links == 2);
        receiver.arm();
        receiver.disarm();
        sender.send(PeerId(0), 0, &[], Payload::NONE).unwrap();
        poll(&mut [PollFd::from_borrowed_fd(receiver.descriptors().next().unwrap(), PollFlags::IN)], None).unwrap();
        until(|| !receiver.poll(&mut tally) && tally.frames == 1);
        let before = count(c"ignored_armings");
        receiver.arm();
        assert_eq!(count(c"ignored_armings"), before);
    };
    job_on("rxe0=mlx5", 1).run(body).quiet();
}

mod long {
    use estafet_tests::{program, start};

    use super::*;
    use crate::carrying;
    use crate::openmpi::{JOBS, run};

    #[test]
    fn the_conformance_suite_and_an_mpi_job_pass_on_each() {
        let _device = Second::new();
        for adapters in ["rxe0=mlx5,rxe1=bnxt_re", "rxe0=bnxt_re,rxe1=irdma", "rxe0=irdma,rxe1=mlx5"] {
            let mut suite = program(std::env::current_exe().unwrap());
            suite.args(["transport::udcm::", "transport::rdmacm", "--test-threads=1"]);
            let suite = start(&mut command_on(adapters, &suite)).within(std::time::Duration::from_secs(900));
            assert!(suite.finish().ok().stdout.contains("20 passed"));
            let [_, preload, choice] = crate::shim::words(adapters);
            let words = format!("--mca pml_estafet_btl_verbs_fallback error -x {preload} -x {choice}");
            carrying(usize::from(!adapters.starts_with("rxe0=irdma")), || run(4, &words, &JOBS, "cold_gather"));
        }
    }

    #[test]
    fn a_port_without_a_shared_receive_queue_is_passed_over_and_the_doctor_says_why() {
        const WHY: &str = "rxe0:1 has no shared receive queue";
        let body = || swap_with_all(&init().unwrap(), 8);
        job_on("rxe0=irdma", 2).mca("btl", "^sm").run(body).ok().saying(&["falling back from verbs to TCP", WHY]);
        let _device = Second::new();
        let adapters = "rxe0=irdma,rxe1=bnxt_re";
        job_on(adapters, 2).mca("btl_base_verbose", "1").run(body).ok().saying(&["by verbs (from rxe1:1)"]);
        let doctor = command_on(adapters, &doctor_without_mpis(&["--json", "--mca", "btl", "self"]));
        let said = finish(&mut SANDBOX.unprivileged(&doctor)).quiet().stdout;
        let taken = ["verbs works from rxe1:1 (25 Gb/s RoCE", "94 bytes inline), and a job takes it"];
        assert!(said.contains(WHY) && taken.iter().all(|part| said.contains(part)), "{said}");
    }
}
