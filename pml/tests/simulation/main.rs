//! The real PML over the simulated transport.

mod cluster;
mod programs;
mod scenarios;
mod strangers;
