//! The transport alone: the conformance suite, and what a key reaches.

use estafet_btl::Address;
use estafet_btl::conformance::Pair;
use estafet_btl_verbs::{VerbsBtl, params};
use estafet_mca::{Assignment, Level, Settings, Sources};
use estafet_progress::ServiceThread;

use crate::IMPATIENT;

pub fn settings(values: &[(&str, &str)]) -> Settings {
    let values = IMPATIENT.iter().chain(&[("btl_verbs_connect_timeout", "3s")]).chain(values);
    let assignments = values.map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "test")).collect();
    let specs = [params::ALL, estafet_btl_ofi::params::ALL, estafet_rcache::params::ALL].concat();
    Settings::load(&specs, &Sources { assignments, ..Default::default() }).unwrap()
}

fn pair(values: &[(&str, &str)]) -> Pair<VerbsBtl> {
    let settings = settings(values);
    let [(sender, first), (receiver, second)] = ["sender", "receiver"].map(|name| {
        let mut address = Address::local(name).unwrap();
        let (transport, wireup) = VerbsBtl::open(&settings, &mut address, (None, None)).unwrap();
        ((transport, address), ServiceThread::spawn(vec![wireup]).unwrap())
    });
    Pair::new(sender, receiver).with_services([first, second])
}

mod udcm {
    estafet_btl::conformance_suite!(super::pair(&[]));
}

mod rdmacm_with_tiny_queues_and_nothing_inline {
    const PARAMS: &[(&str, &str)] = &[
        ("btl_verbs_cpc_include", "rdmacm"),
        ("btl_verbs_srq_size", "4"),
        ("btl_verbs_send_buffers", "4"),
        ("btl_verbs_send_queue_size", "4"),
        ("btl_verbs_max_inline_data", "0"),
        ("mpi_leave_pinned", "0"),
    ];

    estafet_btl::conformance_suite!(super::pair(PARAMS));
}

mod long {
    mod ofi {
        use estafet_btl_ofi::OfiBtl;

        use super::super::*;

        fn open() -> (OfiBtl, Address) {
            let settings = settings(&[("btl_ofi_provider_include", "verbs;ofi_rxm"), ("btl_ofi_timeout", "10s")]);
            let mut address = Address::local("ofi").unwrap();
            (OfiBtl::open(&settings, &mut address).unwrap(), address)
        }

        estafet_btl::conformance_suite!(Pair::new(open(), open()));
    }
}

#[test]
fn a_key_reaches_only_its_own_bytes_in_its_own_direction() {
    for failure in estafet_btl::conformance::access_violations(|| pair(&[])) {
        assert!(failure.cause.contains("rxe0:1 reports \"remote access error"), "{failure}");
    }
}
