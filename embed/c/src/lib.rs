//! The C interface that the plug-ins link statically. `cargo xtask` generates `estafet.h` from it.
//! It is not installed, and may change.
//!
//! # Safety
//! For every function: pointers are valid and not null unless it says so, strings end in NUL, peers
//! come from `estafet_add_peer`, and a buffer is left alone until its operation has ended. Any
//! thread may call any function but `estafet_close`. A panic aborts; it never unwinds into C.
#![expect(unsafe_code, non_camel_case_types)]

mod endpoint;
mod messages;
mod types;
