//! libfabric's error numbers, which include the system's.

use estafet_engine::api::Error;
use estafet_sys::fabric::{FI_EBADFLAGS, FI_EOPBADSTATE};

pub type Result<T> = std::result::Result<T, Code>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Code(pub i32);

impl Code {
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const BUSY: Self = Self(libc::EBUSY);
    pub const INVALID: Self = Self(libc::EINVAL);
    pub const UNSUPPORTED: Self = Self(libc::ENOSYS);
    pub const BAD_FLAGS: Self = Self(FI_EBADFLAGS as _);
    pub const BAD_STATE: Self = Self(FI_EOPBADSTATE as _);

    pub fn unless(self, holds: bool) -> Result<()> {
        if holds { Ok(()) } else { Err(self) }
    }
}

impl From<Error> for Code {
    /// Hosts show only the number, so the message is printed.
    #[cold]
    fn from(error: Error) -> Self {
        estafet_engine::notice("error", &error);
        match error {
            Error::System(cause) => Self(cause.raw_os_error().unwrap_or(libc::EIO)),
            _ => Self::INVALID,
        }
    }
}

impl From<std::io::Error> for Code {
    fn from(cause: std::io::Error) -> Self {
        Error::System(cause).into()
    }
}
