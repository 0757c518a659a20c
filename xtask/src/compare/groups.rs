//! The tables, and the cases of each.

use clap::ValueEnum;

/// One table.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Group {
    Sm,
    Halos,
    Collectives,
    Windows,
    Overlap,
    Threads,
    Tcp,
    Bounds,
    Provider,
    ProviderTcp,
    OpenMpi5,
    Crowd8,
    Crowd64,
    Start2,
    Start16,
    Start128,
}

impl Group {
    pub fn ranks(self) -> usize {
        match self {
            Self::Crowd8 => 8,
            Self::Crowd64 => 64,
            Self::Start16 => 16,
            Self::Start128 => 128,
            _ => 2,
        }
    }

    pub fn is_tcp(self) -> bool {
        matches!(self, Self::Tcp | Self::ProviderTcp)
    }

    /// If ranks or threads do, each peer has its option for yielding turned on.
    pub fn shares_cores(self) -> bool {
        self.ranks() > 2 || self == Self::Threads
    }

    /// The cases of each job. Memory is measured in a job of its own.
    pub fn jobs(self) -> &'static [&'static str] {
        match self {
            Self::Sm => &[
                "latency:8 latency:256 latency:4096 latency:65536 latency:1048576 latency:16777216 touched:8 \
                 touched:256 touched:4096 touched:16384 touched:65536 touched:262144 touched:1048576 touched:4194304 \
                 rate:8 bandwidth:4096 bandwidth:65536 bandwidth:1048576 posted:10000 unexpected:10000 turns:100 \
                 turns:2000 idle:500",
                "flood:500000",
            ],
            Self::Halos => &["halo:8 halo:1024 halo:16384 halo:262144 halo:4194304 both-ways:65536 both-ways:1048576 \
                              strided:65536 strided:1048576 strided-doubles:65536"],
            Self::Collectives => &["barrier bcast:8 bcast:262144 pair-allreduce:8 pair-allreduce:4096 \
                                    pair-allreduce:262144 allgather:8 pair-alltoall:8 pair-alltoall:262144"],
            Self::Windows => &["put:8 get:8 get:262144 fetch-and-op:8 accumulate:262144 fence:8"],
            Self::Overlap => &["busy-sender:4194304 busy-receiver:65536 busy-receiver:4194304 both-asleep:4194304"],
            Self::Threads => &["threads:1 threads:2 threads:4 threads:8 threads-sharing:4 threads-sharing:8"],
            Self::Tcp => &["latency:8 latency:4096 latency:65536 latency:1048576 rate:8 bandwidth:4096 \
                            bandwidth:65536 bandwidth:1048576 idle:500 bare-tcp-latency:8 bare-tcp-latency:4096 \
                            bare-tcp-latency:65536 bare-tcp-latency:1048576 bare-tcp-bandwidth:65536 \
                            bare-tcp-bandwidth:1048576"],
            Self::Bounds => {
                &["latency:8 bare-latency rate:8 bare-rate:64 latency:256 bare-plain:256 bare-streamed:256 \
                               latency:4096 bare-plain:4096 bare-streamed:4096 latency:65536 bare-plain:65536 \
                               bare-streamed:65536 bare-cma:65536 latency:1048576 bare-plain:1048576 \
                               bare-streamed:1048576 bare-cma:1048576 touched:65536 bare-plain-touched:65536 \
                               bare-streamed-touched:65536 touched:1048576 bare-plain-touched:1048576 \
                               bare-streamed-touched:1048576"]
            }
            Self::Provider | Self::ProviderTcp => &["latency:8 latency:4096 latency:65536 latency:1048576 rate:8 \
                                                     bandwidth:4096 bandwidth:65536 bandwidth:1048576"],
            Self::OpenMpi5 => &["latency:8 touched:1048576 rate:8 bandwidth:65536"],
            Self::Crowd8 | Self::Crowd64 => &["token:8 allreduce:8 alltoall:1024 turn"],
            Self::Start2 | Self::Start16 | Self::Start128 => &["start-up start-up-memory"],
        }
    }
}
