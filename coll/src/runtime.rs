//! What collectives need from the layers below, and how they fail.

use std::sync::Arc;

use estafet_datatype::{Region, RegionMut};
use estafet_shm::Arena;

use crate::steps::StepWait;

macro_rules! kinds {
    ($($kind:ident $name:literal,)*) => {
        /// Which collective. It is the tag of that collective's messages.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(missing_docs, reason = "they are MPI's words")]
        pub enum Kind { $($kind,)* }

        impl Kind {
            /// The one that `as` turns into `number`.
            pub fn from_number(number: u64) -> Option<Self> {
                [$(Self::$kind),*].into_iter().find(|&kind| kind as u64 == number)
            }

            /// What reports and errors call it.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

kinds! {
    Setup "the first collective",
    Barrier "MPI_Barrier",
    Bcast "MPI_Bcast",
    Reduce "MPI_Reduce",
    Allreduce "MPI_Allreduce",
    Gather "MPI_Gather",
    Gatherv "MPI_Gatherv",
    Scatter "MPI_Scatter",
    Scatterv "MPI_Scatterv",
    Allgather "MPI_Allgather",
    Allgatherv "MPI_Allgatherv",
    Alltoall "MPI_Alltoall",
    Alltoallv "MPI_Alltoallv",
    ReduceScatterBlock "MPI_Reduce_scatter_block",
}

/// Why a collective has failed, and the rank that it is about. Every later one of that team fails with it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It has died or closed, or is out of reach.
    Lost(u32),
    /// It has called this collective, with this root, and another rank has not.
    Mismatch(u32, Kind, u32),
    /// Its data has another length than another rank has expected.
    Length(u32),
}

/// Ranks and roots are cut to this many bits where they are only reported or compared.
pub(crate) const RANK_BITS: u32 = 24;

impl Fault {
    /// A word that is not zero, for other ranks.
    pub(crate) fn to_bits(self) -> u64 {
        let (tag, rank, kind, root) = match self {
            Self::Lost(rank) => (1, rank, Kind::Setup, 0),
            Self::Mismatch(rank, kind, root) => (2, rank, kind, root),
            Self::Length(rank) => (3, rank, Kind::Setup, 0),
        };
        u64::from(rank) << 32 | u64::from(root) << 8 | (kind as u64) << 2 | tag
    }

    /// The reverse, for any bits that `sender` has sent to a team of that `size`.
    pub(crate) fn from_bits(bits: u64, sender: u32, size: usize) -> Self {
        let rank = Some((bits >> 32) as u32).filter(|&rank| (rank as usize) < size).unwrap_or(sender);
        match (bits & 3, Kind::from_number(bits >> 2 & 63)) {
            (2, Some(kind)) => Self::Mismatch(rank, kind, bits as u32 >> 8),
            (3, _) => Self::Length(rank),
            _ => Self::Lost(rank),
        }
    }
}

/// This rank's part in its host's shared memory.
pub struct Host {
    /// The same in the ranks that may be able to share memory with it.
    pub id: u64,
    /// Its blocks.
    pub arena: Arc<Arena>,
}

/// Messages among the ranks of one team, and the means to wait. Messages of one kind between two ranks keep their order.
pub trait Runtime {
    /// A send or a receive that has been started.
    type Request;

    /// Starts a send. `note` travels beside the data.
    fn send(&self, to: u32, kind: Kind, data: Region, note: Option<u64>) -> Self::Request;
    /// Starts a receive.
    fn receive(&self, from: u32, kind: Kind, into: RegionMut) -> Self::Request;
    /// Waits for a request, as part of a collective of that `kind`. For a receive it gives the sender's note.
    fn finish(&self, request: Self::Request, kind: Kind) -> impl Future<Output = Result<Option<u64>, Fault>>;

    /// `None` if this rank may not use shared memory.
    fn host(&self) -> Option<Host>;
    /// The number by which that rank's arena is known, unless the rank cannot be found.
    fn owner_of(&self, rank: u32) -> Option<u64>;
    /// Gives `rank` a moment, if that is worth it, to make `is_over` true in shared memory.
    fn spin(&self, rank: u32, is_over: impl FnMut() -> bool);
    /// Waits until `wait` is over, or its rank is lost.
    fn wait(&self, wait: StepWait, kind: Kind) -> impl Future<Output = ()>;
    /// Wakes a rank of this host that has [asked for that](StepWait::ask_for_wakeup).
    fn wake(&self, rank: u32);
}
