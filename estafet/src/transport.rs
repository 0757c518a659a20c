//! All that it takes to write a transport in a crate of your own.
//!
//! Implement [`Transport`] and [`Component`], and add it with [`Builder::transport`](crate::Builder::transport).
//! [`Connections`] is the handshake that keeps strangers out. With the feature `conformance`,
//! `conformance_suite!` declares the tests that every transport must pass. `examples/btl-unix` has it all.
//!
//! Enums that are not marked `non_exhaustive` are the contract, and will not gain variants. Traits may gain methods that
//! have defaults.

pub use estafet_btl::connection::{Action, Call, Connections, LONGEST_MESSAGE};
pub use estafet_btl::{
    Address, Armed, Exposed, Failure, FailureKind, Flow, Frame, Full, Identity, KINDS, Limits, MAX_HEADER, Pack,
    Payload, PeerId, Rdma, Region, RegionMut, RemoteKey, Sink, Split, Started, Token, Transport,
};
#[cfg(feature = "conformance")]
pub use estafet_btl::{conformance::Pair, conformance_suite};
pub use estafet_mca::{Param, Settings, Spec};

pub use estafet_engine::Component;

/// Opens `T` by itself, with these parameters, as one end of a `Pair`.
///
/// # Panics
/// If it cannot be opened.
#[cfg(feature = "conformance")]
pub fn open_alone<T: Component>(params: &[(&str, &str)]) -> (T, Address) {
    use estafet_mca::{Assignment, Level, Sources};
    let assignments = params.iter().map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "the test"));
    let sources = Sources { assignments: assignments.collect(), ..Sources::default() };
    let settings = Settings::load(T::PARAMS, &sources).expect("the parameters are good");
    let mut address = Address::local(T::NAME).expect("the kernel gives random bytes");
    (T::open(&settings, &mut address).expect("the transport opens"), address)
}
