//! Estafet as a libfabric provider: reliable datagram endpoints, with tagged and untagged messages.
//!
//! | Module | Its job |
//! |---|---|
//! | `calls` | libfabric's tables of functions. They only translate. |
//! | `endpoint`, `sending`, `receiving`, `buffer` | One engine, and the requests that it is given |
//! | `operation`, `queue`, `counter` | What becomes of them |
//! | `driver` | Which engines a queue or a counter polls, and waits on |
//! | `address_vector`, `tags`, `code` | Addresses; what the hosts' tags mean, for reports; error numbers |
//!
//! Every object may be used from any thread, at next to no cost to a program that has one.

mod address_vector;
mod buffer;
mod calls;
mod code;
mod counter;
mod driver;
mod endpoint;
mod operation;
mod queue;
mod receiving;
mod sending;
mod tags;
