//! Opening and closing, and peers.

use std::ffi::{c_char, c_void};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use estafet_bootstrap::{Event, Events};
use estafet_engine::{Heading, Membership, Tag, TagDecoder, load_settings, open_mpi};
use estafet_mca::{Level, Sources};

use crate::error::{bad_argument, code, estafet_code, non_null, text};
use crate::host::HostProgress;
use crate::launcher::{Callbacks, estafet_launcher};
use crate::params::estafet_setting;
use crate::types::Callback;

/// For the `version` of `estafet_options`.
pub const ESTAFET_API_VERSION: u32 = 1;

/// One rank's end of all its links.
pub struct estafet_endpoint {
    membership: Membership<Callback>,
    pub(crate) host: HostProgress,
    /// Those of a host that stands in for the launcher.
    events: Option<Arc<Events>>,
    /// Relaxed: it only serves to refuse calls that come out of turn.
    has_joined: AtomicBool,
}

impl Deref for estafet_endpoint {
    type Target = Membership<Callback>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.membership
    }
}

/// How to open an endpoint. All but the version may be zero.
#[repr(C)]
pub struct estafet_options {
    /// `ESTAFET_API_VERSION`.
    pub version: u32,
    /// Without one, the launcher is found in the environment.
    pub launcher: *const estafet_launcher,
    pub settings: *const estafet_setting,
    pub setting_count: usize,
    /// Where Estafet's `etc` is, unless `ESTAFET_PREFIX` says so.
    pub prefix: *const c_char,
    /// Environment variables whose names are this and a parameter's count as the command line. With
    /// "OMPI_MCA_pml_estafet_", Open MPI's own variables are followed too, or reported if they have no meaning here.
    pub variable_prefix: *const c_char,
    /// Drives the host while Estafet waits, at least every 10 ms. It returns true while it has work that should
    /// keep Estafet from sleeping.
    pub host_progress: Option<unsafe extern "C" fn(user_data: *mut c_void) -> bool>,
    pub user_data: *mut c_void,
    /// What `estafet stuck` calls the messages with tag -1, -2 and so on, such as "MPI_Barrier". Any may be null.
    pub tag_names: *const *const c_char,
    pub tag_name_count: usize,
}

/// Negative tags are a library's own.
fn tag_decoder(tag_names: Vec<Option<String>>) -> TagDecoder {
    Box::new(move |pattern| {
        let (Tag(tag), ignored) = pattern.tag();
        let name = || tag_names.get(!tag as usize).cloned().flatten().unwrap_or(format!("the library's tag {tag}"));
        let communicator = pattern.context().0.into();
        Heading {
            communicator,
            tag: (ignored == 0).then_some(tag),
            purpose: (tag < 0).then(name),
            ..Heading::default()
        }
    })
}

unsafe fn open(options: &estafet_options) -> Result<estafet_endpoint, estafet_code> {
    let mut sources = Sources::from_environment();
    let events = Arc::<Events>::default();
    let mut tag_names = Vec::new();
    // SAFETY: the options' strings end in NUL, and their arrays have the stated lengths.
    let launcher = unsafe {
        sources.prefix = sources.prefix.or(text(options.prefix).map(Into::into));
        match text(options.variable_prefix).as_deref() {
            Some(open_mpi::OUR_PREFIX) => open_mpi::add_environment(&mut sources),
            Some(start) => sources.add_variables(start, Level::CommandLine),
            None => {}
        }
        for index in 0..options.setting_count {
            non_null(options.settings.as_ref(), "options.settings")?;
            sources.assignments.push((*options.settings.add(index)).assignment()?);
        }
        for index in 0..options.tag_name_count {
            non_null(options.tag_names.as_ref(), "options.tag_names")?;
            tag_names.push(text(*options.tag_names.add(index)));
        }
        options.launcher.as_ref().map(|host| Callbacks::new(host, Arc::clone(&events))).transpose()?
    };
    Ok(estafet_endpoint {
        events: launcher.is_some().then_some(events),
        membership: Membership::open(
            &load_settings(&sources)?,
            launcher.map(|it| Box::new(it) as _),
            tag_decoder(tag_names),
            &[],
        )?,
        // SAFETY: `host_progress` may be called with `user_data` until the endpoint is closed.
        host: unsafe { HostProgress::new(options.host_progress, options.user_data) },
        has_joined: AtomicBool::new(false),
    })
}

/// Opens an endpoint, and publishes its address. After a failure, `*endpoint` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_open(
    options: *const estafet_options,
    endpoint: *mut *mut estafet_endpoint,
) -> estafet_code {
    // SAFETY: both pointers are null or valid. Every version's options start with the version.
    code(|| unsafe {
        non_null(std::ptr::NonNull::new(endpoint), "endpoint")?.write(std::ptr::null_mut());
        match *non_null(options.cast::<u32>().as_ref(), "options")? {
            ESTAFET_API_VERSION => endpoint.write(Box::into_raw(Box::new(open(&*options)?))),
            0 => return Err(bad_argument("`options.version` is 0, and must be ESTAFET_API_VERSION")),
            later => {
                let both = format_args!("version {later} of the API, and this library has {ESTAFET_API_VERSION}");
                return Err(bad_argument(format_args!("the program needs {both}: load a later Estafet")));
            }
        }
        Ok(())
    })
}

/// Returns when every rank has opened its endpoint. Call it once, before any message.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_join(endpoint: Option<&estafet_endpoint>) -> estafet_code {
    code(|| {
        let endpoint = non_null(endpoint, "endpoint")?;
        if endpoint.has_joined.swap(true, Ordering::Relaxed) {
            return Err(bad_argument("this endpoint has joined already"));
        }
        Ok(endpoint.join(&endpoint.host)?)
    })
}

/// Delivers what is owed, ends all other operations and runs their callbacks, and frees the endpoint. It does not
/// wait for other ranks to close. It is the last call, from one thread, and not from a callback. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_close(endpoint: *mut estafet_endpoint) -> estafet_code {
    code(|| {
        // SAFETY: `estafet_open` has boxed it, and this is the last call. Callbacks may use it until `leave` returns.
        unsafe {
            let Some(open) = endpoint.as_ref() else { return Ok(()) };
            open.leave()?;
            drop(Box::from_raw(endpoint));
        }
        Ok(())
    })
}

/// This process's number in its job, or 0 for null.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_rank(endpoint: Option<&estafet_endpoint>) -> u32 {
    endpoint.map_or(0, |endpoint| endpoint.job().place().rank as u32)
}

/// The number of ranks in that job, or 0 for null.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_size(endpoint: Option<&estafet_endpoint>) -> u32 {
    endpoint.map_or(0, |endpoint| endpoint.job().place().size as u32)
}

impl estafet_endpoint {
    unsafe fn member(&self, job: *const c_char, rank: u32) -> Result<(String, usize), estafet_code> {
        let place = self.job().place();
        let rank = rank as usize;
        // SAFETY: `job` is null or ends in NUL.
        let job = unsafe { text(job) }.unwrap_or_else(|| place.job.clone());
        if job == place.job && rank >= place.size {
            return Err(bad_argument(format_args!("there is no rank {rank} in this job of {}", place.size)));
        }
        Ok((job, rank))
    }
}

/// Gives the number by which operations name `rank` of `job`, or with a null `job` of this one. It asks the
/// launcher each time, so keep the number. No link is made until it is used.
///
/// With a null `peer` it only takes note of that rank. A host with a launcher of its own does that for each rank on
/// this machine, since their number decides whether waits may spin.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_find_peer(
    endpoint: Option<&estafet_endpoint>,
    job: *const c_char,
    rank: u32,
    peer: *mut u32,
) -> estafet_code {
    // SAFETY: `job` is null or ends in NUL, and `peer` is null or writable.
    code(|| unsafe {
        let endpoint = non_null(endpoint, "endpoint")?;
        let (job, rank) = endpoint.member(job, rank)?;
        if endpoint.events.is_none() && !endpoint.has_joined.load(Ordering::Relaxed) {
            return Err(bad_argument("no peer can be found before estafet_join"));
        }
        if peer.is_null() {
            return Ok(endpoint.note(&job, rank).map(drop)?);
        }
        peer.write(endpoint.find(&job, rank)?.0);
        Ok(())
    })
}

/// For a host with a launcher of its own: says that `rank` of `job` has died. What depends on it then fails, even
/// if there was no link to it. The launcher's `get` is called for it on a thread of Estafet's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_report_death(
    endpoint: Option<&estafet_endpoint>,
    job: *const c_char,
    rank: u32,
) -> estafet_code {
    code(|| {
        let endpoint = non_null(endpoint, "endpoint")?;
        // SAFETY: `job` is null or ends in NUL.
        let (job, rank) = unsafe { endpoint.member(job, rank) }?;
        non_null(endpoint.events.as_ref(), "options.launcher")?.post(Event::Died(job, rank));
        Ok(())
    })
}
