//! The parameters of shared memory. Each rank's values govern what it sends, so ranks may differ.

use estafet_mca::{Param, Spec};

pub(crate) static EAGER_LIMIT: Param<usize> = Param::number(
    "btl_sm_eager_limit",
    "64k",
    0..=4 << 20,
    "The longest message that is sent through shared memory before it has been matched.",
);

pub(crate) static MAX_SEND_SIZE: Param<usize> = Param::number(
    "btl_sm_max_send_size",
    "64k",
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

pub(crate) static WIDE_RING_SIZE: Param<usize> = Param::number(
    "btl_sm_wide_ring_size",
    "2m",
    1 << 10..=64 << 20,
    "What a ring that has carried 4 MiB of long messages may grow to. One-way copies are fastest when it is \
     twice a core's own cache.",
);

pub(crate) static WIDE_RINGS: Param<usize> = Param::number(
    "btl_sm_wide_rings",
    "8",
    0..=4096,
    "How many of a rank's rings may grow. None does while the local ranks outnumber their CPUs.",
);

pub(crate) static STREAMING: Param<Option<bool>> = Param::switch(
    "btl_sm_streaming",
    "Whether payloads of 1 KiB or more are written past the caches, which can pay between cores that share none. \
     With `auto` they are in one-way traffic, where timings show that it does.",
);

pub(crate) static SINGLE_COPY: Param<&str> = Param::choice(
    "btl_sm_single_copy_mechanism",
    &["cma", "none"],
    "How long messages go straight from one process to another. Where the kernel refuses CMA, they \
     are copied through shared memory, as with `none`.",
);

/// Every parameter of this transport.
pub static ALL: &[&Spec] = &[
    &EAGER_LIMIT.spec,
    &MAX_SEND_SIZE.spec,
    &RING_SIZE.spec,
    &WIDE_RING_SIZE.spec,
    &WIDE_RINGS.spec,
    &STREAMING.spec,
    &SINGLE_COPY.spec,
];
