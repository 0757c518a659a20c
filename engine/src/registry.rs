//! The transports, as one. Nothing else in the engine names a particular transport.
//!
//! | Module | Its job |
//! |---|---|
//! | `transports` | Passing each call to the transport that serves its peer |
//! | `opening`, `component`, `params` | Opening those that are built in, and those of other crates |
//! | `candidates` | Which can join two endpoints, best first |
//! | `lookup` | Fetching the rest of a compact address |
//! | `fallback`, `explainer` | Telling the user which has been chosen, and why |

mod candidates;
mod component;
mod explainer;
mod fallback;
mod lookup;
mod opening;
mod params;
mod transports;

pub use component::{Addition, Component};
pub use params::{BTL, BUILT_IN, transport_params};
pub use transports::{Transports, expand_entries, shrink_entries};
