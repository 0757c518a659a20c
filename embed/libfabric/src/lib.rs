//! Estafet as a libfabric provider: reliable datagram endpoints, with tagged and untagged messages.
//!
//! | Module | Its job |
//! |---|---|
//! | `calls` | libfabric's tables of functions. They only translate, and hold all that touches the caller's memory. |
//! | `endpoint`, `sending`, `receiving`, `operation` | One engine, and what becomes of its requests |
//! | `vector`, `queue`, `counter` | Addresses and completions |
//! | `dialect` | What the hosts' tags mean, for reports |
//! | `driver` | Polling, and sleeping on, the endpoints of a queue or a counter |
//!
//! Every object may be used from any thread, at next to no cost to a program that has one.

mod calls;
mod counter;
mod dialect;
mod driver;
mod endpoint;
mod operation;
mod queue;
mod receiving;
mod sending;
mod vector;

/// One of libfabric's error numbers, which include the system's.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Code(i32);

impl Code {
    const AGAIN: Self = Self(libc::EAGAIN);
    const BUSY: Self = Self(libc::EBUSY);
    const INVALID: Self = Self(libc::EINVAL);
    const UNSUPPORTED: Self = Self(libc::ENOSYS);
    const BAD_FLAGS: Self = Self(estafet_sys::fabric::FI_EBADFLAGS as _);
    const BAD_STATE: Self = Self(estafet_sys::fabric::FI_EOPBADSTATE as _);

    fn unless(self, holds: bool) -> Result<()> {
        if holds { Ok(()) } else { Err(self) }
    }
}

impl From<estafet::Error> for Code {
    /// Hosts show only the number, so the words are printed.
    #[cold]
    fn from(error: estafet::Error) -> Self {
        estafet::engine::notice("error", &error);
        match error {
            estafet::Error::System(cause) => Self(cause.raw_os_error().unwrap_or(libc::EIO)),
            _ => Self::INVALID,
        }
    }
}

impl From<std::io::Error> for Code {
    fn from(cause: std::io::Error) -> Self {
        estafet::Error::System(cause).into()
    }
}

type Result<T> = std::result::Result<T, Code>;
