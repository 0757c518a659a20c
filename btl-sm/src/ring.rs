//! The ring that carries frames one way between two processes.
//!
//! It has *slots* of one cache line, and a *data area*. A slot is a control word and 60 bytes,
//! which hold a frame's header and, if it fits, the payload. The reader polls the next slot's
//! control word, so a small message is one line, published by one store. A control word is never
//! payload, and every lap rewrites it, so one bit tells new from old.
//!
//! A longer payload lies in the data area, after the last one or at the start. It is published in
//! pieces, a slot each, so that the two copies overlap.
//!
//! A long payload goes into an *exchange buffer* instead, if the writer owns one. A buffer changes owner with the
//! frame in it, and is never given back. So a reply is written to the very lines that have just been read, which
//! that core's cache holds. One-way traffic soon runs out of buffers, and uses the data area.
//!
//! At first the writer uses only the *narrow* start of the data area. Going through all of it
//! is faster between near cores: a line has then left the reader's own cache by the time
//! that the writer wants it again. Ranks that share CPUs keep their rings *compact* instead: they start
//! over early, since fresh pages and cold lines cost them more.
//!
//! The reader gives back room in batches, through a *progress* word that the writer reads only
//! when it has run out.

mod format;
mod memory;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use format::{BUFFER_LEN, Buffer, FRAMES_PER_RING, Memory, Slot};
pub(crate) use memory::{Announcement, EndState, Padded};
pub use memory::{RingMemory, RingSizes};
pub use reader::{Piece, Read, Reader};
pub use writer::{Placement, Writer};
