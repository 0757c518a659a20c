//! The real PML over the simulated transport.

mod cluster;
mod flow_control;
mod malformed;
#[path = "../common/node.rs"]
mod node;
mod programs;
mod scenarios;
