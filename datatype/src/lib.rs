//! A user's buffers: contiguous ones, and those whose bytes are spread over memory by a [`Layout`].
//!
//! Packing and unpacking are plain functions of a byte offset. They start at any byte, and run on any thread.
//!
//! | Module | Its job |
//! |---|---|
//! | `region` | Contiguous buffers |
//! | `layout` | The description of where a datatype's bytes lie |
//! | `strided` | Buffers with such a layout |
//! | `buffer` | Either of the two |
//! | `pack`, `reduce` | The copy loops, and those that combine numbers |

mod buffer;
mod layout;
mod pack;
mod reduce;
mod region;
mod strided;
#[cfg(test)]
mod tests;

pub use buffer::{Buffer, BufferMut};
pub use layout::{Layout, LayoutBuilder, LayoutError};
pub use reduce::{Element, Op};
pub use region::{Region, RegionMut, Scratch, copy};
pub use strided::{Strided, StridedMut};
