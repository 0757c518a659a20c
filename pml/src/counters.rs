//! What an endpoint has done.

use std::fmt;

macro_rules! counters {
    ($(#[doc = $doc:literal] $name:ident,)*) => {
        /// Totals since the endpoint opened. It prints as `name=value` pairs.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $(#[doc = $doc] pub $name: u64,)*
        }

        impl fmt::Display for Counters {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&[$(format!("{}={}", stringify!($name), self.$name)),*].join(" "))
            }
        }
    };
}

counters! {
    /// Messages sent with their payload, ahead of any match.
    eager_sends,
    /// Messages sent as an envelope, with the payload to follow the match.
    rendezvous_sends,
    /// Of those, the ones that would have been eager if there had been credit.
    starved_sends,
    /// Messages that arrived before their receive.
    unexpected_messages,
    /// Rendezvous bytes that this rank copied into frames.
    copy_bytes,
    /// Rendezvous bytes that this rank wrote into a peer's buffer.
    put_bytes,
    /// Rendezvous bytes that this rank read from a peer's buffer.
    get_bytes,
    /// Links that have come up.
    links,
    /// Buffers that were registered with the adapter already.
    rcache_hits,
    /// Buffers that were not.
    rcache_misses,
    /// Registrations that were ended to make room.
    rcache_evictions,
    /// Buffers that could not be registered, so that their bytes moved in smaller pieces or by copy.
    rcache_fallbacks,
    /// The memory that is pinned now, the adapter's queues included.
    pinned_bytes,
}
