//! What an endpoint has done.

use std::fmt;

macro_rules! counters {
    ($(#[doc = $doc:literal] $name:ident,)*) => {
        /// Totals since the endpoint opened, and three present sizes. It prints as `name=value` pairs.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $(#[doc = $doc] pub $name: u64,)*
        }

        #[doc(hidden)]
        impl Counters {
            /// The name of each, and what it counts.
            pub const ALL: &[(&str, &str)] = &[$((stringify!($name), $doc.trim_ascii())),*];
            /// So many, at the start of that list, only ever grow.
            pub const TOTALS: usize = Self::ALL.len() - 3;

            /// In that order.
            pub fn values(&self) -> [u64; Self::ALL.len()] {
                [$(self.$name),*]
            }
        }
    };
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = Self::ALL.iter().zip(self.values()).map(|((name, _), value)| format!("{name}={value}"));
        f.write_str(&pairs.collect::<Vec<_>>().join(" "))
    }
}

counters! {
    /// Messages sent with their payload, ahead of any match.
    eager_sends,
    /// Messages sent as an envelope, with the payload to follow the match.
    rendezvous_sends,
    /// Rendezvous sends that would have been eager if there had been credit.
    starved_sends,
    /// Messages that arrived before their receive.
    unexpected_messages,
    /// Rendezvous bytes that this rank copied into frames.
    copy_bytes,
    /// Rendezvous bytes that this rank wrote into a peer's buffer.
    put_bytes,
    /// Rendezvous bytes that this rank read from a peer's buffer.
    get_bytes,
    /// Collectives that Estafet's own algorithms have run.
    collectives,
    /// Puts, gets and accumulates that this rank has started.
    one_sided_calls,
    /// Links that have come up.
    links,
    /// Buffers that were registered with the adapter already.
    rcache_hits,
    /// Buffers that were not registered with the adapter yet.
    rcache_misses,
    /// Registrations that were ended to make room.
    rcache_evictions,
    /// Buffers that could not be registered, so that their bytes moved in smaller pieces or by copy.
    rcache_fallbacks,
    /// The memory that is pinned now, the adapter's queues included.
    pinned_bytes,
    /// The receives that wait for a message now.
    posted_length,
    /// The messages that wait for a receive now.
    unexpected_length,
}
