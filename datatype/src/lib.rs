//! A user's buffers: contiguous ones, and those whose bytes are spread over memory by a [`Layout`].
//!
//! Packing and unpacking are plain functions of a byte offset. They start at any byte, and run on any thread.
//!
//! | Module | Its job |
//! |---|---|
//! | `region` | Contiguous buffers |
//! | `layout` | The description of where a datatype's bytes lie |
//! | `strided` | Buffers with such a layout |
//! | `pack` | The copy loops |

mod layout;
mod pack;
mod region;
mod strided;
#[cfg(test)]
mod tests;

pub use layout::{Layout, LayoutBuilder, LayoutError};
pub use region::{Region, RegionMut, copy};
pub use strided::{Strided, StridedMut};
