//! The conformance suite over real sockets and shared memory, with a service thread for each end.

use estafet_btl::Address;
use estafet_btl::conformance::Pair;
use estafet_btl_sm::{SmBtl, params};
use estafet_mca::{Assignment, Level, Settings, Sources};
use estafet_progress::Service;

fn pair(crowded: bool, values: &[(&str, &str)]) -> Pair<SmBtl> {
    let assignments =
        values.iter().map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "test")).collect();
    let settings = Settings::load(params::ALL, &Sources { assignments, ..Default::default() }).unwrap();
    let [(sender, first), (receiver, second)] = ["sender", "receiver"].map(|name| {
        let mut address = Address::local(name).unwrap();
        let (mut transport, switchboard) = SmBtl::open(&settings, &mut address).unwrap();
        transport.set_crowded(crowded);
        ((transport, address), Service::spawn(vec![Box::new(switchboard)], |_| {}).unwrap())
    });
    Pair::new(sender, receiver).with_services([first, second])
}

mod by_default {
    estafet_btl::conformance_suite!(super::pair(false, &[]));
}

mod crowded_with_tiny_rings {
    const TINY: &[(&str, &str)] =
        &[("btl_sm_ring_size", "1k"), ("btl_sm_eager_limit", "256"), ("btl_sm_max_send_size", "64")];

    estafet_btl::conformance_suite!(super::pair(true, TINY));
}
