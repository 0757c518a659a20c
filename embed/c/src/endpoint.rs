//! Parameters, opening and closing, peers, and waiting.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::PathBuf;
use std::sync::LazyLock;

use estafet::engine::{Engine, Host, Outcome, PeerId, Status, all_params, load_settings, notice};
use estafet::{Error, Result};
use estafet_mca::{Assignment, Level, Sources};

use crate::types::{Callback, estafet_outcome, estafet_status};

/// The room that `error` and `text` arguments must have.
pub const ESTAFET_TEXT_SIZE: usize = 4096;

/// One endpoint.
pub struct estafet_endpoint {
    pub(crate) engine: Engine<Callback>,
    pub(crate) host: Runtime,
    address: Vec<u8>,
    surveys: bool,
}

pub(crate) struct Runtime {
    progress: extern "C" fn() -> bool,
    awaited: bool,
}

impl Host for Runtime {
    fn is_present(&self) -> bool {
        true
    }

    fn is_awaited(&self) -> bool {
        self.awaited
    }

    fn progress(&self) -> bool {
        (self.progress)()
    }
}

/// A parameter's declaration.
#[repr(C)]
pub struct estafet_param {
    pub name: *const c_char,
    pub default_value: *const c_char,
    pub help: *const c_char,
}

/// Where the host got a value from.
#[repr(C)]
#[derive(Clone, Copy)]
#[expect(dead_code, reason = "C makes them")]
pub enum estafet_level {
    /// One of its own parameters, which any of ours overrides.
    ESTAFET_INHERITED,
    /// Its parameter files.
    ESTAFET_HOST_FILE,
    /// Its command line or environment.
    ESTAFET_COMMAND_LINE,
    /// Its administrator's overrides.
    ESTAFET_OVERRIDE,
}

/// A value from the host.
#[repr(C)]
pub struct estafet_setting {
    pub name: *const c_char,
    pub value: *const c_char,
    pub origin: *const c_char,
    pub level: estafet_level,
}

/// How to open an endpoint.
#[repr(C)]
pub struct estafet_options {
    /// What messages call it, such as "rank 3".
    pub role: *const c_char,
    /// How many its job has.
    pub ranks: usize,
    /// Where Estafet is installed.
    pub prefix: *const c_char,
    /// Environment variables that start with this count as the command line.
    pub variable_prefix: *const c_char,
    pub settings: *const estafet_setting,
    pub setting_count: usize,
    /// Whether this endpoint prints what is said once per job.
    pub speaks_for_job: bool,
    /// Drives the host during our waits. Returns true while it has work that cannot wake us.
    pub host_progress: extern "C" fn() -> bool,
}

unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller passes a string.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

unsafe fn write_text(text: impl ToString, into: *mut c_char) {
    let text = text.to_string();
    let len = text.floor_char_boundary(ESTAFET_TEXT_SIZE - 1);
    // SAFETY: the caller gives `ESTAFET_TEXT_SIZE` bytes.
    unsafe {
        into.copy_from_nonoverlapping(text.as_ptr().cast(), len);
        into.add(len).write(0);
    }
}

/// Describes the parameter at `index`, or returns false past the last.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_describe_param(index: usize, param: &mut estafet_param) -> bool {
    static TEXTS: LazyLock<Vec<[CString; 3]>> = LazyLock::new(|| {
        let texts = all_params().into_iter().map(|spec| [spec.name, spec.default, spec.help]);
        texts.map(|texts| texts.map(|text| CString::new(text).expect("declarations hold no NUL"))).collect()
    });
    let Some([name, default, help]) = TEXTS.get(index) else { return false };
    *param = estafet_param { name: name.as_ptr(), default_value: default.as_ptr(), help: help.as_ptr() };
    true
}

unsafe fn open(options: &estafet_options) -> Result<estafet_endpoint> {
    let mut sources = Sources::from_environment();
    // SAFETY: the options hold strings, and that many settings.
    let role = unsafe {
        sources.prefix.get_or_insert(PathBuf::from(text(options.prefix)));
        sources.add_variables(&text(options.variable_prefix), Level::CommandLine);
        for setting in std::slice::from_raw_parts(options.settings, options.setting_count) {
            let level =
                [Level::Inherited, Level::HostFile, Level::CommandLine, Level::Override][setting.level as usize];
            sources.assignments.push(Assignment::new(
                &text(setting.name),
                &text(setting.value),
                level,
                text(setting.origin),
            ));
        }
        text(options.role)
    };
    let settings = load_settings(&sources)?;
    let engine = Engine::open(&settings, &role, options.ranks)?;
    Ok(estafet_endpoint {
        surveys: options.speaks_for_job && engine.report(&settings),
        address: engine.address().to_bytes(),
        engine,
        host: Runtime { progress: options.host_progress, awaited: false },
    })
}

/// Opens an endpoint, or returns null and says why in `error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_open(options: &estafet_options, error: *mut c_char) -> Option<Box<estafet_endpoint>> {
    // SAFETY: by the crate's rules.
    unsafe { open(options).map_err(|why| write_text(why, error)).ok().map(Box::new) }
}

/// Delivers what is owed, and frees the endpoint. It does not drive the host, nor run inside a wait.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_close(endpoint: Box<estafet_endpoint>) {
    endpoint.engine.close().expect("an endpoint is not closed inside a wait");
}

/// The bytes that peers need. They hold a secret, and last as long as the endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_address(endpoint: &estafet_endpoint, len: &mut usize) -> *const c_void {
    *len = endpoint.address.len();
    endpoint.address.as_ptr().cast()
}

/// Gives the endpoint at `address` its number in `peer`, or returns false and says why in `error`.
/// With a null `peer` it only takes note of it, as it should of every local one before the first wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_add_peer(
    endpoint: &estafet_endpoint,
    role: *const c_char,
    address: *const c_void,
    len: usize,
    peer: Option<&mut u32>,
    error: *mut c_char,
) -> bool {
    // SAFETY: by the crate's rules.
    unsafe {
        let (role, address) = (text(role), std::slice::from_raw_parts(address.cast(), len));
        let added = match peer {
            Some(peer) => endpoint.engine.add_peer(&role, address).map(|id| *peer = id.0),
            None => endpoint.engine.survey(&role, address).map(drop),
        };
        added.map_err(|why| write_text(why, error)).is_ok()
    }
}

/// Whether this endpoint should add all of its job at start-up, to tell the user what it finds.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_surveys(endpoint: &estafet_endpoint) -> bool {
    endpoint.surveys
}

/// Whether the user wants `estafet_connect_all` at start-up.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_preconnects(endpoint: &estafet_endpoint) -> bool {
    endpoint.engine.preconnects()
}

/// Makes the links to `count` peers, or returns false and says why in `error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_connect_all(
    endpoint: &estafet_endpoint,
    peers: *const u32,
    count: usize,
    error: *mut c_char,
) -> bool {
    // SAFETY: by the crate's rules.
    unsafe {
        let peers: Vec<_> = std::slice::from_raw_parts(peers, count).iter().map(|&peer| PeerId(peer)).collect();
        endpoint.engine.connect_all(&endpoint.host, &peers).map_err(|why| write_text(why, error)).is_ok()
    }
}

/// Writes the peer, the cause and the remedy of a failure into `text`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_explain(endpoint: &estafet_endpoint, status: &estafet_status, text: *mut c_char) {
    let error = |outcome| endpoint.engine.error(&Status::empty(outcome), 0);
    let error = match status.outcome {
        estafet_outcome::ESTAFET_DECLINED => error(Outcome::Declined(PeerId(status.peer))),
        estafet_outcome::ESTAFET_FAILED => error(Outcome::Failed(PeerId(status.peer))),
        estafet_outcome::ESTAFET_TOO_DEEP => Some(Error::from(endpoint.engine.too_deep())),
        _ => None,
    };
    // SAFETY: by the crate's rules.
    unsafe { write_text(error.map(|error| error.to_string()).unwrap_or_default(), text) }
}

/// Prints one line to stderr, in the name of `endpoint` if that is not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_notice(endpoint: Option<&estafet_endpoint>, line: *const c_char) {
    // SAFETY: by the crate's rules.
    notice(endpoint.map_or("error", |endpoint| &endpoint.engine.address().name), unsafe { text(line) });
}

/// Moves messages and runs callbacks. Says whether there was anything to do.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_poll(endpoint: &estafet_endpoint) -> bool {
    endpoint.engine.poll()
}

/// Sends on what is staged. A host calls it where it tests or waits for a request that has ended already.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_flush(endpoint: &estafet_endpoint) {
    endpoint.engine.flush();
}

struct Condition(unsafe extern "C" fn(*mut c_void) -> bool, *mut c_void);

// SAFETY: the caller is told that it runs on any waiting thread.
unsafe impl Send for Condition {}

impl Condition {
    #[inline(always)]
    fn holds(&mut self) -> bool {
        // SAFETY: this is the call that the waiter asked for, and it is still waiting.
        unsafe { self.0(self.1) }
    }
}

/// Returns true once `done(state)` has, or false at once if this wait would be too deep. `done`
/// runs on any waiting thread, and must not call Estafet. `for_host` says that it depends on the host's progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_wait(
    endpoint: &estafet_endpoint,
    done: unsafe extern "C" fn(state: *mut c_void) -> bool,
    state: *mut c_void,
    for_host: bool,
) -> bool {
    let mut condition = Condition(done, state);
    endpoint
        .engine
        .wait(&Runtime { awaited: for_host, ..endpoint.host }, None, move |_| condition.holds().then_some(()))
        .is_ok()
}
