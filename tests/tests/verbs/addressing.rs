//! Finding a GID that works (field case 24), on a second device that the test makes.

use estafet::{PeerErrorKind, init, init_with};
use estafet_tests::Job;
use estafet_tests::ranks::{assert_lost, own_rank, swap_with_all};

use crate::shim::Second;
use crate::{IMPATIENT, WAYS_TO_CONNECT, job, shell};

#[test]
fn a_forced_gid_that_cannot_work_gives_the_choices_of_both_ends() {
    job(2)
        .run(|| {
            let world = init_with(&[("btl_verbs_gid_index", ["0", "1"][own_rank()])]).unwrap();
            let text = assert_lost(world.send(1 - world.rank(), 1, &[1]), 1 - world.rank(), PeerErrorKind::Unreachable);
            let parts = ["(GID 0 = fe80::", "(GID 1 = 192.0.2.1, RoCE v2, as forced)", "btl_verbs_gid_index"];
            assert!(parts.iter().all(|part| text.contains(part)), "{text}");
        })
        .quiet();
}

#[test]
fn the_fabrics_parameters_are_accepted_by_the_device_and_a_foreign_partition_is_refused() {
    let settings =
        [("mtu", "512"), ("ib_service_level", "3"), ("traffic_class", "106"), ("pkey", "0xffff"), ("gid_index", "0")];
    let job = settings.iter().fold(job(2), |job, (name, value)| job.mca(&format!("btl_verbs_{name}"), value));
    let run = |job: Job| job.run(|| swap_with_all(&init().unwrap(), 100_000));
    // Eight times as many packets as with the port's own MTU.
    crate::carrying(8 * 200_000, || run(job.clone())).quiet();
    run(job.mca("btl_verbs_pkey", "0x8123")).failed(&["rxe0:1 cannot be used: it is not in the partition 0x123"]);
}

/// As root, the ranks can take their own port down.
fn as_root_on_the_second(ranks: usize) -> Job<'static> {
    let job = IMPATIENT.iter().fold(Job::of(ranks), |job, (name, value)| job.mca(name, value));
    job.mca("btl", "self,verbs").mca("btl_verbs_if_include", "rxe1")
}

/// A probe that fails in that very moment can beat the port's event. So every error must name the port, and one its state.
#[test]
fn a_port_that_goes_down_is_named_in_the_error() {
    let body = || {
        let world = init().unwrap();
        swap_with_all(&world, 8);
        if world.rank() == 0 {
            shell("sleep 1; ip link set dummy1 down; ip address flush dev dummy1");
        }
        let other = 1 - world.rank();
        let text = assert_lost(world.recv::<u8>(other, 1, &mut []), other, PeerErrorKind::Died);
        assert!(text.contains("rxe1:1 reports"), "{text}");
        println!("{text}");
    };
    assert!((0..5).any(|_| {
        let _device = Second::new();
        as_root_on_the_second(2).run(body).quiet().stdout.contains("after \"port error\"")
    }));
}

mod long {
    use super::*;

    #[test]
    fn a_working_gid_is_found_whatever_the_order_of_the_table() {
        for addresses in
            ["fe80::5/64 198.51.100.1/24", "198.51.100.1/24 fe80::5/64 2001:db8::1/64", "fe80::5/64 2001:db8::1/64"]
        {
            let _device = Second::with(addresses);
            for way in WAYS_TO_CONNECT {
                let job = job(2).mca("btl_verbs_if_include", "rxe1:1").mca("btl_verbs_cpc_include", way);
                job.run(|| swap_with_all(&init().unwrap(), 100_000)).quiet();
            }
        }
    }
}
