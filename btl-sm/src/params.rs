//! The parameters of shared memory. Each rank's values govern what it sends, so ranks may differ.

use estafet_mca::{Param, Spec};

pub(crate) static EAGER_LIMIT: Param<usize> = Param::number(
    "btl_sm_eager_limit",
    "16k",
    0..=4 << 20,
    "The longest message that is sent through shared memory before it has been matched.",
);

pub(crate) static MAX_SEND_SIZE: Param<usize> = Param::number(
    "btl_sm_max_send_size",
    "32k",
    64..=4 << 20,
    "The size of the fragments in which a longer message is copied through shared memory.",
);

pub(crate) static RING_SIZE: Param<usize> = Param::number(
    "btl_sm_ring_size",
    "256k",
    1 << 10..=64 << 20,
    "The payload that can be under way to one peer. It is raised to a power of two that holds four \
     eager messages or fragments. A ring takes a quarter more than this, once it has been gone through.",
);

pub(crate) static SINGLE_COPY: Param<&str> = Param::choice(
    "btl_sm_single_copy_mechanism",
    &["cma", "none"],
    "How long messages go straight from one process to another. Where the kernel refuses CMA, they \
     are copied through shared memory, as with `none`.",
);

/// Every parameter of this transport.
pub static ALL: &[&Spec] = &[&EAGER_LIMIT.spec, &MAX_SEND_SIZE.spec, &RING_SIZE.spec, &SINGLE_COPY.spec];
