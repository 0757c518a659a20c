//! The text of a failed operation's status, and notices.

use std::ffi::c_char;

use estafet_engine::api::Error;
use estafet_engine::{Outcome, PeerId, Status, notice};

use crate::endpoint::estafet_endpoint;
use crate::error::estafet_code::{self, *};
use crate::error::{bad_argument, code, estafet_last_error, fail, non_null, text};
use crate::types::estafet_status;

/// Describes a status, with the peer, the cause and the remedy. That text becomes the last error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_explain(
    endpoint: Option<&estafet_endpoint>,
    status: *const estafet_status,
) -> *const c_char {
    // SAFETY: `status` is null or valid. Its code is read as a number until it is known to be a valid one.
    code(|| unsafe {
        if *non_null(status.cast::<u32>().as_ref(), "status")? > ESTAFET_NO_MEMORY as u32 {
            return Err(bad_argument("`status.code` is no code"));
        }
        Err(non_null(endpoint, "endpoint")?.explain(&*status))
    });
    estafet_last_error()
}

impl estafet_endpoint {
    #[cold]
    pub(crate) fn explain(&self, &estafet_status { code, peer, source, tag, len }: &estafet_status) -> estafet_code {
        let of_peer = |outcome: fn(PeerId) -> Outcome| self.engine.error(&Status::empty(outcome(PeerId(peer))), 0);
        let error = match code {
            ESTAFET_OK => return fail(code, "it has succeeded"),
            ESTAFET_TRUNCATED => {
                let message = format_args!("a message of {len} bytes from rank {source} with tag {tag}");
                return fail(code, format_args!("{message} does not fit; use a larger buffer, or probe first"));
            }
            ESTAFET_CANCELLED => Some(Error::Cancelled),
            ESTAFET_DECLINED => of_peer(Outcome::Declined),
            ESTAFET_PEER_LOST => of_peer(Outcome::Failed),
            ESTAFET_TOO_DEEP => Some(self.engine.too_deep().into()),
            _ => None,
        };
        error.map_or_else(|| bad_argument("this endpoint has given no such status"), |error| fail(code, error))
    }
}

/// Prints one line to stderr as Estafet does, in the name of `endpoint` unless that is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_notice(endpoint: Option<&estafet_endpoint>, line: *const c_char) {
    // SAFETY: `line` is null or ends in NUL.
    let line = unsafe { text(line) }.unwrap_or_default();
    notice(endpoint.map_or("error", |endpoint| &endpoint.engine.address().name), line);
}
