//! The parameters of TCP.

use std::time::Duration;

use estafet_mca::{Interface, Param, Spec};

use crate::wire::LONGEST_PAYLOAD;

pub(crate) static IF_INCLUDE: Param<Vec<Interface>> = Param::interfaces(
    "btl_tcp_if_include",
    "The only interfaces that TCP may use. Long messages are striped over all of them that reach the peer.",
);

pub(crate) static IF_EXCLUDE: Param<Vec<Interface>> = Param::interfaces(
    "btl_tcp_if_exclude",
    "Interfaces that TCP may not use. A name also stands for those that continue it: `docker` for docker0.",
);

pub(crate) static DISABLE_FAMILY: Param<&str> =
    Param::choice("btl_tcp_disable_family", &["0", "4", "6"], "The version of IP not to use, if any.");

/// The first port and the number of ports, for IPv4 and for IPv6.
pub(crate) static PORTS: [[Param<usize>; 2]; 2] = [
    [
        Param::number("btl_tcp_port_min_v4", "1024", 1..=65535, "The first port at which a rank may listen on IPv4."),
        Param::number(
            "btl_tcp_port_range_v4",
            "64511",
            1..=65535,
            "How many ports, from that one on. Each rank on a host needs one, or two under MPICH and Intel MPI. \
             With both defaults the kernel chooses.",
        ),
    ],
    [
        Param::number("btl_tcp_port_min_v6", "1024", 1..=65535, "As btl_tcp_port_min_v4, for IPv6."),
        Param::number("btl_tcp_port_range_v6", "64511", 1..=65535, "As btl_tcp_port_range_v4, for IPv6."),
    ],
];

pub(crate) static SNDBUF: Param<usize> = Param::number(
    "btl_tcp_sndbuf",
    "0",
    0..=1 << 30,
    "The size of each socket's send buffer. With 0 the kernel tunes it, which is usually faster.",
);

pub(crate) static RCVBUF: Param<usize> =
    Param::number("btl_tcp_rcvbuf", "0", 0..=1 << 30, "As btl_tcp_sndbuf, for the receive buffer.");

pub(crate) static LINKS: Param<usize> = Param::number(
    "btl_tcp_links",
    "1",
    1..=16,
    "The sockets to a peer for each interface in use. All but the first open with the first long message.",
);

pub(crate) static EAGER_LIMIT: Param<usize> = Param::number(
    "btl_tcp_eager_limit",
    "96k",
    0..=LONGEST_PAYLOAD,
    "The longest message that is sent through TCP before it has been matched.",
);

pub(crate) static MAX_SEND_SIZE: Param<usize> = Param::number(
    "btl_tcp_max_send_size",
    "128k",
    64..=LONGEST_PAYLOAD,
    "The size of the fragments in which a longer message travels through TCP if it is not contiguous.",
);

pub(crate) static TIMEOUT: Param<Duration> = Param::duration(
    "btl_tcp_timeout",
    "60s",
    "How long a peer's host may fail to answer, while connecting or on a link, before the peer is lost. At least 2s. \
     The host's kernel answers for a rank that is busy or stopped.",
);

/// Every parameter of this transport.
pub static ALL: &[&Spec] = &[
    &IF_INCLUDE.spec,
    &IF_EXCLUDE.spec,
    &DISABLE_FAMILY.spec,
    &PORTS[0][0].spec,
    &PORTS[0][1].spec,
    &PORTS[1][0].spec,
    &PORTS[1][1].spec,
    &SNDBUF.spec,
    &RCVBUF.spec,
    &LINKS.spec,
    &EAGER_LIMIT.spec,
    &MAX_SEND_SIZE.spec,
    &TIMEOUT.spec,
];
