//! The C API: `libestafet.so`, on which the components for Open MPI are built. `cargo xtask install` generates
//! `estafet.h` from it.
//!
//! # Safety
//! Null pointers, and numbers out of range, are refused. For the rest, every function relies on its caller for these rules:
//! a pointer leads to what its type says, a string ends in NUL, a buffer is left alone until its operation has
//! ended, and an endpoint is not used once it is being closed. A panic aborts; it never unwinds into C.
#![expect(unsafe_code, non_camel_case_types)]

mod collectives;
mod contexts;
mod counters;
mod endpoint;
mod epochs;
mod error;
mod explain;
mod host;
mod launcher;
mod layout;
mod messages;
mod params;
mod reduction;
mod team;
mod types;
mod waiting;
mod window;
