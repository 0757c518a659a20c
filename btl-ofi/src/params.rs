//! The parameters of the libfabric transport.

use std::time::Duration;

use estafet_mca::{Param, Spec};

pub(crate) static PROVIDERS: Param<Vec<String>> = Param::names(
    "btl_ofi_provider_include",
    "The only providers of libfabric to use, such as `efa` or `verbs`. With none, libfabric's own order decides.",
);

pub(crate) static DOMAINS: Param<Vec<String>> = Param::names(
    "btl_ofi_domain_include",
    "The only domains to use, as `fi_info` names them. They are devices or interfaces.",
);

pub(crate) static EAGER_LIMIT: Param<usize> = Param::number(
    "btl_ofi_eager_limit",
    "8k",
    1 << 10..=64 << 10,
    "The longest message that is sent through libfabric before it has been matched. It is the same on every rank.",
);

pub(crate) static TIMEOUT: Param<Duration> = Param::duration(
    "btl_ofi_timeout",
    "1min",
    "How long a provider may refuse a message for a peer before that peer counts as lost.",
);

/// Every parameter of this transport.
pub static ALL: &[&Spec] = &[&PROVIDERS.spec, &DOMAINS.spec, &EAGER_LIMIT.spec, &TIMEOUT.spec];
