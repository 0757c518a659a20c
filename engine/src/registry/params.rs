//! The parameters that choose among the transports.

use estafet_mca::{Param, Selection, Spec};

/// Each with its other names.
pub const BUILT_IN: &[&[&str]] = &[&["self"], &["sm", "vader"], &["tcp"], &["verbs", "openib"], &["ofi"]];

/// Which transports to use.
pub static BTL: Param<Selection> = Param::components(
    "btl",
    BUILT_IN,
    "The transports to use, such as `self,sm`, or to leave out, such as `^sm`. A rank can always \
     reach itself. Unless it is named here, ofi is used only with EFA, Slingshot or Omni-Path.",
);

pub static FALLBACK: Param<&str> = Param::choice(
    "btl_verbs_fallback",
    &["warn", "quiet", "error"],
    "What happens when two ranks would use TCP although one of them has an active RDMA port.",
);

pub static VERBOSE: Param<usize> = Param::number(
    "btl_base_verbose",
    "0",
    0..=100,
    "Above 0, a rank prints a line to stderr for each link that comes up: its transport, and why each better one \
     was passed over.",
);

/// These, and those of every built-in transport.
pub fn transport_params() -> Vec<&'static Spec> {
    let own = [&BTL.spec, &FALLBACK.spec, &VERBOSE.spec];
    let transports = [
        estafet_btl::SELF_PARAMS,
        estafet_btl_ofi::params::ALL,
        estafet_btl_sm::params::ALL,
        estafet_btl_tcp::params::ALL,
        estafet_btl_verbs::params::ALL,
        estafet_rcache::params::ALL,
    ];
    [&own[..], &transports.concat()].concat()
}
