//! The conformance suite over real shared memory, with a service thread for each end.

use estafet_btl::Address;
use estafet_btl::conformance::Pair;
use estafet_btl_sm::{Location, SmBtl, params};
use estafet_mca::{Assignment, Level, Settings, Sources};
use estafet_progress::ServiceThread;

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    Usual,
    Oversubscribed,
    /// The addresses lead nowhere in `/proc`.
    Containers,
}

fn pair(setup: Setup, values: &[(&str, &str)]) -> Pair<SmBtl> {
    let assignments =
        values.iter().map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "test")).collect();
    let settings = Settings::load(params::ALL, &Sources { assignments, ..Default::default() }).unwrap();
    let [(sender, first), (receiver, second)] = ["sender", "receiver"].map(|name| {
        let mut address = Address::local(name).unwrap();
        let (mut transport, task) = SmBtl::open(&settings, &mut address).unwrap();
        transport.set_oversubscribed(setup == Setup::Oversubscribed);
        if setup == Setup::Containers {
            address = Address::new(address.token, name);
            Location::default().add_to(&mut address);
        }
        ((transport, address), ServiceThread::spawn(vec![task]).unwrap())
    });
    Pair::new(sender, receiver).with_services([first, second])
}

mod by_default {
    estafet_btl::conformance_suite!(super::pair(super::Setup::Usual, &[]));
}

mod through_the_handshake {
    estafet_btl::conformance_suite!(super::pair(super::Setup::Containers, &[]));
}

mod oversubscribed_with_tiny_rings {
    const TINY: &[(&str, &str)] =
        &[("btl_sm_ring_size", "1k"), ("btl_sm_eager_limit", "256"), ("btl_sm_max_send_size", "64")];

    estafet_btl::conformance_suite!(super::pair(super::Setup::Oversubscribed, TINY));
}
