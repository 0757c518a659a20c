//! Memory that the ranks of one host share for collectives and windows.
//!
//! It lies in sealed memfds, which have no names, so nothing is left behind. A peer opens one through `/proc`, maps it,
//! and keeps no descriptor.
//!
//! | Module | Its job |
//! |---|---|
//! | `segment` | Making, finding and mapping such memory |
//! | `arena` | The blocks that one rank lends to its communicators |
//! | `sync` | A spin lock, and a word by which a sleeping rank asks to be woken |

mod arena;
mod segment;
mod sync;

pub use arena::{Arena, BLOCK_CONTROL_LEN, BLOCK_DATA_LEN, Block};
pub use segment::{Locator, Mapping, Segment};
pub use sync::{Sleepers, SpinLock};
