//! The members of a host's communicators.

use std::ffi::{CStr, c_char, c_void};

use estafet_engine::{Context, JobId, Member, Members, Peer, PeerId, Scope};

use crate::endpoint::estafet_endpoint;
use crate::error::{array, bad_argument, code, estafet_code, non_null, text};

/// The ranks `first`, `first + 1` and so on of one job.
#[repr(C)]
pub struct estafet_ranks {
    /// Null for this endpoint's own job.
    pub job: *const c_char,
    pub first: u32,
    pub count: u32,
}

/// Says which ranks can send in `context`. A death fails the receives from `ESTAFET_ANY_SOURCE` there only if it is of
/// one of these. Without this call, every death does.
///
/// `watched` lists peers among them that cannot finish while this rank waits, and whose deaths the launcher might not
/// report. When such a receive has waited for a second, links are made to those, and one that cannot be made fails it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_declare_context(
    endpoint: Option<&estafet_endpoint>,
    context: u32,
    members: *const estafet_ranks,
    member_count: usize,
    watched: *const u32,
    watched_count: usize,
) -> estafet_code {
    code(|| {
        let endpoint = non_null(endpoint, "endpoint")?;
        // SAFETY: the caller passes each array with its length.
        let (members, watched) =
            unsafe { (array(members, member_count, "members")?, array(watched, watched_count, "watched")?) };
        let watched = Vec::from_iter(watched.iter().copied().map(PeerId));
        if !watched.iter().all(|&peer| endpoint.engine.has_peer(peer)) {
            return Err(bad_argument("`watched` has a number that estafet_find_peer has not given"));
        }
        let range = |ranks: &estafet_ranks| {
            // SAFETY: a job's name is null, or ends in NUL.
            let job = unsafe { text(ranks.job) }.unwrap_or_else(|| endpoint.job().place().job.clone());
            let job = JobId::of(&job);
            Member { job, rank: ranks.first }..Member { job, rank: ranks.first.saturating_add(ranks.count) }
        };
        let ranges = Vec::from_iter(members.iter().map(range));
        let is_member =
            move |peer: &Peer| peer.member().is_some_and(|it| ranges.iter().any(|range| range.contains(&it)));
        endpoint
            .engine
            .declare_group(Scope::Context(Context(context)), Members { is_member: Box::new(is_member), watched });
        Ok(())
    })
}

/// Drops the messages of a context that nobody has received, and its declaration, so that its number can be used again.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_discard_context(endpoint: Option<&estafet_endpoint>, context: u32) -> estafet_code {
    code(|| non_null(endpoint, "endpoint").map(|it| it.engine.end_scope(Scope::Context(Context(context)))))
}

/// Has `estafet stuck` call contexts by the names that the program has given them. `name_of` writes the name of
/// `context`, with its NUL, into the `room` bytes at `name`, or leaves those alone. It runs on a thread of Estafet's at
/// any time until the endpoint is closed, and must not call Estafet. Only the first such call counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_name_contexts(
    endpoint: Option<&estafet_endpoint>,
    name_of: Option<unsafe extern "C" fn(user_data: *mut c_void, context: u32, name: *mut c_char, room: usize)>,
    user_data: *mut c_void,
) -> estafet_code {
    code(|| {
        let (name_of, user_data) = (non_null(name_of, "name_of")?, user_data.expose_provenance());
        non_null(endpoint, "endpoint")?.engine.name_contexts(move |Context(context)| {
            let mut name = [0u8; 128];
            // SAFETY: the caller lets it be called with `user_data` from any thread, and `name` has that much room.
            unsafe {
                name_of(std::ptr::with_exposed_provenance_mut(user_data), context, name.as_mut_ptr().cast(), name.len())
            };
            CStr::from_bytes_until_nul(&name)
                .ok()
                .filter(|name| !name.is_empty())
                .map(|name| name.to_string_lossy().into())
        });
        Ok(())
    })
}
