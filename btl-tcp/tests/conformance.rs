//! The conformance suite over loopback, with a service thread for each end.

use estafet_btl::Address;
use estafet_btl::conformance::Pair;
use estafet_btl_tcp::{TcpBtl, params};
use estafet_mca::{Assignment, Level, Settings, Sources};
use estafet_progress::ServiceThread;

fn pair(values: &[(&str, &str)]) -> Pair<TcpBtl> {
    let assignments =
        values.iter().map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "test")).collect();
    let settings = Settings::load(params::ALL, &Sources { assignments, ..Default::default() }).unwrap();
    let [(sender, first), (receiver, second)] = ["sender", "receiver"].map(|name| {
        let mut address = Address::local(name).unwrap();
        let (transport, task) = TcpBtl::open(&settings, &mut address, 2).unwrap();
        ((transport, address), ServiceThread::spawn(vec![task]).unwrap())
    });
    Pair::new(sender, receiver).with_services([first, second]).without_get()
}

mod ipv4 {
    estafet_btl::conformance_suite!(super::pair(&[("btl_tcp_if_include", "127.0.0.1")]));
}

mod ipv6_with_small_buffers_and_three_rails {
    const PARAMS: &[(&str, &str)] =
        &[("btl_tcp_if_include", "::1"), ("btl_tcp_sndbuf", "16k"), ("btl_tcp_rcvbuf", "96k"), ("btl_tcp_links", "3")];

    estafet_btl::conformance_suite!(super::pair(PARAMS));
}
