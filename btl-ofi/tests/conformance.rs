//! The conformance suite on libfabric's own providers for TCP, over loopback.

use estafet_btl::Address;
use estafet_btl::conformance::Pair;
use estafet_btl_ofi::{OfiBtl, params};
use estafet_mca::{Assignment, Level, Settings, Sources};

fn open(provider: &str) -> std::io::Result<(OfiBtl, Address)> {
    let values = [("btl_ofi_provider_include", provider), ("btl_ofi_domain_include", "lo"), ("btl_ofi_timeout", "3s")];
    let assignments = values.map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "test")).into();
    let specs = [params::ALL, estafet_rcache::params::ALL].concat();
    let settings = Settings::load(&specs, &Sources { assignments, ..Default::default() }).unwrap();
    let mut address = Address::local(provider).unwrap();
    Ok((OfiBtl::open(&settings, &mut address)?, address))
}

mod tcp {
    use super::*;

    estafet_btl::conformance_suite!(Pair::new(open("tcp").unwrap(), open("tcp").unwrap()));
}

#[test]
fn a_provider_that_is_missing_is_named_with_those_that_are_there() {
    let error = open("efa").err().unwrap().to_string();
    assert!(error.contains("btl_ofi_provider_include") && error.contains("tcp;ofi_rxm on lo"), "{error}");
}
