//! The parameters of pinning.

use estafet_mca::{Param, Spec};

pub(crate) static LEAVE_PINNED: Param<Option<bool>> = Param::switch(
    "mpi_leave_pinned",
    "Whether a buffer stays registered with the adapter after its transfer, for the next one. With `true` it \
     does, if userfaultfd can watch it. `auto` means `true` from Linux 5.19 on, and on an earlier kernel that \
     proves to have its fixes.",
);

pub(crate) static SIZE_LIMIT: Param<usize> = Param::number(
    "rcache_size_limit",
    "4g",
    0..=1 << 46,
    "The most memory that a rank pins, beside a send queue for each peer. `ulimit -l` lowers it.",
);

pub(crate) static REGION_LIMIT: Param<usize> = Param::number(
    "rcache_region_limit",
    "16k",
    1..=1 << 24,
    "The most buffers that a rank keeps registered. The adapter may lower it.",
);

/// Every parameter of this layer.
pub static ALL: &[&Spec] = &[&LEAVE_PINNED.spec, &SIZE_LIMIT.spec, &REGION_LIMIT.spec];
