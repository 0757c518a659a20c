//! The parameters of the protocols.

use estafet_mca::{Param, Spec};

pub(crate) static RENDEZVOUS: Param<&str> = Param::choice(
    "pml_rendezvous",
    &["auto", "copy", "put", "get"],
    "How messages above the eager limit move: copied through the transport, written \
     by the sender (RDMA PUT) or read by the receiver (RDMA GET). With `auto` the transport chooses. \
     Where RDMA cannot be used, the bytes are copied.",
);

pub(crate) static PEER_CREDIT: Param<usize> = Param::number(
    "pml_peer_credit",
    "4m",
    0..=1 << 40,
    "How many bytes of unexpected messages this rank holds for one peer. Beyond that, the peer's \
     sends wait for their receives, unless this rank is itself blocked.",
);

pub(crate) static TOTAL_CREDIT: Param<usize> = Param::number(
    "pml_total_credit",
    "256m",
    0..=1 << 46,
    "The same for all peers together. As it runs low, new peers get less than pml_peer_credit, but \
     never less than 128k.",
);

pub(crate) static UNEXPECTED_LIMIT: Param<usize> = Param::number(
    "pml_unexpected_limit",
    "1g",
    0..=1 << 46,
    "How many more bytes of unexpected messages this rank takes, from all peers together, while it is itself blocked. \
     It keeps programs that count on buffering from deadlock.",
);

/// Every parameter of this layer.
pub static ALL: &[&Spec] = &[&RENDEZVOUS.spec, &PEER_CREDIT.spec, &TOTAL_CREDIT.spec, &UNEXPECTED_LIMIT.spec];
