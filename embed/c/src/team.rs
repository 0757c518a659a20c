//! The ranks of a communicator, on which collectives run and windows are made.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use estafet_engine::api::Error;
use estafet_engine::{Blocking, Collective, Context, Group, Nonblocking, OwnedCollective, PeerId, Ranks};

use crate::endpoint::estafet_endpoint;
use crate::error::{bad_argument, code, estafet_code, non_null};
use crate::host::{HostProgress, UserData};
use crate::types::{Callback, estafet_callback};

/// The series of collectives that a team has. Each window has one more.
const BLOCKING: u64 = 0;
const NONBLOCKING: u64 = 1;

/// One rank's end of a communicator. Every rank calls its blocking collectives and makes its windows in the same order,
/// and starts its non-blocking ones in the same order. Only one thread at a time does the former.
///
/// Once a collective has failed on a rank, all later ones of that kind fail there too.
pub struct estafet_team {
    pub(crate) group: Arc<Group<Callback>>,
    pub(crate) host: HostProgress,
    blocking: UnsafeCell<Blocking<Callback>>,
    /// Relaxed: it only serves to refuse calls that come out of turn, and costs no fence.
    is_busy: AtomicBool,
    nonblocking: OnceLock<Arc<Nonblocking<Callback>>>,
    last_series: AtomicU64,
}

/// The ranks of a team.
#[repr(C)]
pub struct estafet_team_options {
    /// No two teams that share a rank have the same at the same time. The caller's own messages may use it too.
    pub context: u32,
    pub rank: u32,
    pub size: u32,
    /// Gives what `estafet_find_peer` does for a rank, and says whether it could. It is called when that rank is first
    /// needed, on any thread that uses the endpoint, until the team and its windows have been freed and its collectives
    /// have ended. With null, the ranks are those of the job.
    pub find_peer: Option<unsafe extern "C" fn(user_data: *mut c_void, rank: u32, peer: *mut u32) -> bool>,
    pub user_data: *mut c_void,
}

/// The endpoint, for as long as its teams are in use.
#[derive(Clone, Copy)]
struct EndpointRef(NonNull<estafet_endpoint>);

// SAFETY: any thread may use an endpoint.
unsafe impl Send for EndpointRef {}
// SAFETY: any thread may use an endpoint.
unsafe impl Sync for EndpointRef {}

impl EndpointRef {
    fn find(self, find_peer: Option<FindPeer>, user_data: UserData, rank: u32) -> Result<PeerId, Error> {
        // SAFETY: once its endpoint has been closed, a team is only freed.
        let endpoint = unsafe { self.0.as_ref() };
        let Some(find_peer) = find_peer else {
            return endpoint.find(&endpoint.job().place().job, rank as usize);
        };
        let mut peer = 0;
        // SAFETY: the caller gave this function for this argument.
        let is_found = unsafe { find_peer(user_data.get(), rank, &raw mut peer) };
        let unknown =
            || Error::Startup(format!("rank {rank} of a communicator cannot be found; check that it runs Estafet"));
        Some(PeerId(peer)).filter(|&peer| is_found && endpoint.engine.has_peer(peer)).ok_or_else(unknown)
    }
}

type FindPeer = unsafe extern "C" fn(*mut c_void, u32, *mut u32) -> bool;

/// Makes a team. It does not communicate, and takes no shared memory before its first collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_create_team(
    endpoint: Option<&estafet_endpoint>,
    options: Option<&estafet_team_options>,
    team: *mut *mut estafet_team,
) -> estafet_code {
    code(|| {
        let endpoint = non_null(endpoint, "endpoint")?;
        let &estafet_team_options { context, rank, size, find_peer, user_data } = non_null(options, "options")?;
        let into = non_null(NonNull::new(team), "team")?;
        let place = endpoint.job().place();
        if rank >= size || (find_peer.is_none() && (rank as usize, size as usize) != (place.rank, place.size)) {
            return Err(bad_argument("`options.rank` is not below `options.size`, or they are not those of the job"));
        }
        let reference = EndpointRef(endpoint.into());
        let user_data = UserData::new(user_data);
        let find = Box::new(move |rank| reference.find(find_peer, user_data, rank));
        let group = endpoint.engine.group(Ranks::new(Context(context), rank, size, find));
        let made = estafet_team {
            blocking: UnsafeCell::new(Blocking::new(Arc::clone(&group), BLOCKING)),
            group,
            host: endpoint.host,
            is_busy: AtomicBool::new(false),
            nonblocking: OnceLock::new(),
            last_series: AtomicU64::new(NONBLOCKING),
        };
        // SAFETY: it is not null, so it is writable.
        unsafe { into.write(Box::into_raw(Box::new(made))) };
        Ok(())
    })
}

/// Frees a team, without waiting for other ranks. Its windows and non-blocking collectives go on. It is the only call
/// that a team allows after `estafet_close`. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_free_team(team: *mut estafet_team) {
    if !team.is_null() {
        // SAFETY: `estafet_create_team` has boxed it, and the caller frees it once.
        drop(unsafe { Box::from_raw(team) });
    }
}

impl estafet_team {
    #[inline(always)]
    pub(crate) fn run(&self, collective: Collective<'_>) -> Result<(), estafet_code> {
        if self.is_busy.load(Relaxed) {
            return Err(Error::nested_collective().into());
        }
        self.is_busy.store(true, Relaxed);
        // SAFETY: one thread at a time is here, and the flag has kept its callbacks out.
        let outcome = unsafe { &mut *self.blocking.get() }.run(&self.host, collective);
        self.is_busy.store(false, Relaxed);
        Ok(outcome?)
    }

    /// # Safety
    /// `callback` is null, or valid until it has run.
    pub(crate) unsafe fn start(
        &self,
        collective: OwnedCollective,
        callback: Option<NonNull<estafet_callback>>,
    ) -> Result<(), estafet_code> {
        // SAFETY: that is this function's condition.
        let callback = unsafe { Callback::checked(callback) }?;
        // The callback may free this team.
        let series =
            Arc::clone(self.nonblocking.get_or_init(|| Nonblocking::new(Arc::clone(&self.group), NONBLOCKING)));
        Ok(series.start(collective, Box::new(move |outcome| callback.run_with(outcome)))?)
    }

    /// For a new window.
    pub(crate) fn next_series(&self) -> u64 {
        // Relaxed: one thread at a time makes windows.
        self.last_series.fetch_add(1, Relaxed) + 1
    }
}
