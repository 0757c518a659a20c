//! The parameters of waiting.

use std::time::Duration;

use estafet_mca::{Param, Spec};

pub(crate) static SPIN_TIME: Param<Duration> = Param::duration(
    "progress_spin_time",
    "5ms",
    "How long a rank with a CPU to itself polls in vain before it sleeps. The default is about a \
     hundred times the cost of a wake-up.",
);

pub(crate) static NESTED_WAITS: Param<usize> = Param::number(
    "progress_nested_waits",
    "32",
    0..=256,
    "How deep waits may nest when completion callbacks wait in their turn. With 0, a wait inside \
     a wait is an immediate error.",
);

pub(crate) static YIELD_WHEN_IDLE: Param<Option<bool>> = Param::switch(
    "mpi_yield_when_idle",
    "Whether a waiting rank gives up its CPU at once. With `auto` it does when the local ranks \
     outnumber their CPUs. With `false` it never yields or sleeps.",
);

pub(crate) static BACKGROUND: Param<bool> = Param::flag(
    "progress_background",
    "false",
    "Whether Estafet's thread takes over pending transfers as soon as the program computes, and not only after a few \
     milliseconds. It uses the rank's own CPUs.",
);

/// Every parameter of this layer.
pub static ALL: &[&Spec] = &[&BACKGROUND.spec, &SPIN_TIME.spec, &NESTED_WAITS.spec, &YIELD_WHEN_IDLE.spec];
