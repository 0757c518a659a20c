//! The parameters of verbs. Those that Open MPI's `openib` has end in the same words.

use std::time::Duration;

use estafet_mca::{Param, Spec};

use crate::address::MOST_PORTS;

pub(crate) static IF_INCLUDE: Param<Vec<String>> = Param::names(
    "btl_verbs_if_include",
    "The only adapters or ports to use, such as `mlx5_0` or `mlx5_0:1`. Of those that are active, a rank takes \
     the fastest, and then the nearest.",
);

pub(crate) static IF_EXCLUDE: Param<Vec<String>> =
    Param::names("btl_verbs_if_exclude", "Adapters or ports not to use.");

pub(crate) static CPC: Param<&str> = Param::choice(
    "btl_verbs_cpc_include",
    &["udcm", "rdmacm"],
    "How queue pairs are connected: by datagrams, which needs no IP on the fabric, or by librdmacm, which asks \
     the fabric for each way. All ranks need the same.",
);

pub(crate) static GID_INDEX: Param<Option<usize>> = Param::number_or_auto(
    "btl_verbs_gid_index",
    0..=255,
    "The entry of the port's GID table to use. With `auto`, the pairs that two ranks have are tried, best first.",
);

pub(crate) static PKEY: Param<usize> = Param::number(
    "btl_verbs_pkey",
    "0",
    0..=0xffff,
    "The partition key. With 0 it is the first with full membership in the port's table. With rdmacm it is the IP interface's.",
);

pub(crate) static SERVICE_LEVEL: Param<Option<usize>> = Param::number_or_auto(
    "btl_verbs_ib_service_level",
    0..=15,
    "The service level. With `auto` it is 0, or what rdmacm finds.",
);

pub(crate) static TRAFFIC_CLASS: Param<Option<usize>> = Param::number_or_auto(
    "btl_verbs_traffic_class",
    0..=255,
    "The traffic class: on RoCE v2, the DSCP times four. With `auto` it is what rdmacm finds, or else 106 \
     on RoCE v2, and 0 elsewhere.",
);

pub(crate) static MTU: Param<&str> = Param::choice(
    "btl_verbs_mtu",
    &["4096", "2048", "1024", "512", "256"],
    "The largest MTU to use. Either end's port may lower it. With rdmacm it is the path's.",
);

pub(crate) static TIMEOUT: Param<usize> = Param::number(
    "btl_verbs_ib_timeout",
    "18",
    1..=31,
    "The adapter sends again after 4.096 us times two to this power. 18 is about a second.",
);

pub(crate) static RETRY_COUNT: Param<usize> = Param::number(
    "btl_verbs_ib_retry_count",
    "6",
    0..=7,
    "How often it sends again before the peer is lost. 7 counts as 6, since Soft-RoCE would never give up.",
);

pub(crate) static MIN_RNR_TIMER: Param<usize> = Param::number(
    "btl_verbs_ib_min_rnr_timer",
    "12",
    0..=31,
    "The code for how long senders pause when this rank has no receive buffer. 12 is 0.64 ms. They never give up.",
);

pub(crate) static HEARTBEAT: Param<Duration> = Param::duration(
    "btl_verbs_heartbeat",
    "5s",
    "How often a quiet link is probed, so that a dead peer is noticed. Its adapter answers for a rank that is stopped.",
);

pub(crate) static CONNECT_TIMEOUT: Param<Duration> = Param::duration(
    "btl_verbs_connect_timeout",
    "30s",
    "How long a connection request may stay unanswered before the next transport is tried.",
);

pub(crate) static EAGER_LIMIT: Param<usize> = Param::number(
    "btl_verbs_eager_limit",
    "12k",
    1 << 10..=1 << 20,
    "The longest message that is sent through verbs before it has been matched. Each buffer holds this much.",
);

pub(crate) static SRQ_SIZE: Param<usize> = Param::number(
    "btl_verbs_srq_size",
    "512",
    4..=1 << 16,
    "The receive buffers, which all peers share. They and the send buffers are halved until they take a quarter of \
     what may be pinned.",
);

pub(crate) static SEND_BUFFERS: Param<usize> =
    Param::number("btl_verbs_send_buffers", "128", 4..=1 << 16, "The buffers for sends that are not inline.");

pub(crate) static SEND_QUEUE_SIZE: Param<usize> = Param::number(
    "btl_verbs_send_queue_size",
    "127",
    4..=8191,
    "The work requests that can be under way to one peer: at most a 64th of the completion queue.",
);

pub(crate) static CQ_SIZE: Param<usize> = Param::number(
    "btl_verbs_cq_size",
    "16k",
    64..=1 << 22,
    "The entries of the completion queue. It takes at most a 64th of what may be pinned.",
);

pub(crate) static MAX_INLINE: Param<usize> = Param::number(
    "btl_verbs_max_inline_data",
    "188",
    0..=4096,
    "The longest frame that is copied into its work request, if the adapter can. A short message has a header of 14 bytes.",
);

pub(crate) static RDMA_PIECE: Param<usize> = Param::number(
    "btl_verbs_rdma_pipeline_frag_size",
    "1m",
    4 << 10..=1 << 30,
    "The pieces in which a long message is registered and moved. They are at most a sixteenth of what may be pinned.",
);

pub(crate) static MIN_RDMA_SIZE: Param<Option<usize>> = Param::number_or_auto(
    "btl_verbs_min_rdma_size",
    0..=1 << 40,
    "Shorter messages are copied through the buffers, and not registered. With `auto` it is 32 KiB where \
     registrations are cached, and 256 KiB elsewhere.",
);

pub(crate) static MAX_PORTS: Param<usize> = Param::number(
    "btl_verbs_max_btls",
    "2",
    1..=MOST_PORTS,
    "The ports that a rank opens. The second serves peers that the first does not reach, and shares long messages if \
     it is as fast and as near.",
);

pub(crate) static MAX_QUEUE_PAIRS: Param<Option<usize>> = Param::number_or_auto(
    "btl_verbs_max_queue_pairs",
    2..=1 << 24,
    "The reliable queue pairs that a rank has at a time. Beyond that it closes the least recently used, and connects \
     again on demand. With `auto` the ranks on a host share seven eighths of the adapter's `max_qp`.",
);

pub(crate) static BURST_GAP: Param<Duration> = Param::duration(
    "btl_verbs_burst_gap",
    "20us",
    "Sends to one peer that follow each other, and are waited for, within this time share a doorbell. With 0 none do.",
);

pub(crate) static RELAXED_ORDERING: Param<bool> = Param::flag(
    "btl_verbs_relaxed_ordering",
    "true",
    "Whether the adapter may reorder its writes on the PCIe bus, which some processors need for full bandwidth.",
);

/// Every parameter of this transport.
pub static ALL: &[&Spec] = &[
    &IF_INCLUDE.spec,
    &IF_EXCLUDE.spec,
    &CPC.spec,
    &GID_INDEX.spec,
    &PKEY.spec,
    &SERVICE_LEVEL.spec,
    &TRAFFIC_CLASS.spec,
    &MTU.spec,
    &TIMEOUT.spec,
    &RETRY_COUNT.spec,
    &MIN_RNR_TIMER.spec,
    &HEARTBEAT.spec,
    &CONNECT_TIMEOUT.spec,
    &EAGER_LIMIT.spec,
    &SRQ_SIZE.spec,
    &SEND_BUFFERS.spec,
    &SEND_QUEUE_SIZE.spec,
    &CQ_SIZE.spec,
    &MAX_INLINE.spec,
    &RDMA_PIECE.spec,
    &MIN_RDMA_SIZE.spec,
    &MAX_PORTS.spec,
    &MAX_QUEUE_PAIRS.spec,
    &BURST_GAP.spec,
    &RELAXED_ORDERING.spec,
];
