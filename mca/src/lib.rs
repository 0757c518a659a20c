//! Typed parameters in the style of Open MPI's Modular Component Architecture.
//!
//! A layer declares each of its parameters once, as a [`Param`]. A front end describes where
//! values may come from with [`Sources`], and [`Settings`] holds what won and where it came from.
//! Parsing, range checks, `estafet info` and the reference page all derive from the declaration.

mod assignment;
mod error;
mod file;
mod param;
mod settings;
mod sources;
mod value;

pub use assignment::{Assignment, Level};
pub use error::Error;
pub use param::{Param, Spec};
pub use settings::{Setting, Settings};
pub use sources::{ENV_PREFIX, PARAM_FILES, PREFIX_VARIABLE, Sources};
pub use value::{Interface, Kind, Selection, Value};
