//! The calls into libpmix. They block, and any thread may make them.
#![expect(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::io::{self, ErrorKind};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use estafet_sys::pmix::*;

use crate::{Event, Events, LONGEST_VALUE, Members};

/// A handler is given no pointer of its own, and a process has one server.
pub static EVENTS: LazyLock<Events> = LazyLock::new(Events::default);

/// How far the server looks for a value.
#[derive(Clone, Copy)]
pub enum Lookup {
    AtServer,
    Anywhere,
}

/// PMIx, initialised.
#[derive(Clone, Copy)]
pub struct Client(&'static Pmix);

/// `bytes`, cut to leave a final NUL.
fn chars<const N: usize>(bytes: &[u8]) -> [c_char; N] {
    std::array::from_fn(|at| bytes.get(at).filter(|_| at + 1 < N).map_or(0, |&byte| byte as c_char))
}

fn name_of(process: &pmix_proc_t) -> (String, usize) {
    let job: Vec<_> = process.nspace.iter().map(|&char| char as u8).take_while(|&byte| byte != 0).collect();
    (String::from_utf8_lossy(&job).into(), process.rank as usize)
}

fn all_of(job: &str) -> pmix_proc_t {
    pmix_proc_t { nspace: chars(job.as_bytes()), rank: PMIX_RANK_WILDCARD }
}

fn flag(key: &[u8], flag: bool) -> pmix_info_t {
    let mut info = pmix_info_t { key: chars(key), ..Default::default() };
    info.value.type_ = PMIX_BOOL as _;
    info.value.data.flag = flag;
    info
}

/// A value that the library has allocated.
struct Value(*mut pmix_value_t);

impl Value {
    /// Its data, if it has the type `kind`.
    fn of(&self, kind: u32) -> io::Result<&pmix_value__bindgen_ty_1> {
        // SAFETY: it lives until it is dropped.
        let pmix_value_t { type_, data } = unsafe { &*self.0 };
        let wrong = || io::Error::new(ErrorKind::InvalidData, format!("it returned PMIx type {type_}, not {kind}"));
        (u32::from(*type_) == kind).then_some(data).ok_or_else(wrong)
    }
}

impl Drop for Value {
    // Only recent releases have a function for this. A value of a type that we never ask for leaks its parts.
    fn drop(&mut self) {
        // SAFETY: the type tells which field is in use, and PMIx allocates with `malloc`.
        unsafe {
            if let Ok(data) = self.of(PMIX_STRING) {
                libc::free(data.string.cast());
            }
            if let Ok(data) = self.of(PMIX_BYTE_OBJECT) {
                libc::free(data.bo.bytes.cast());
            }
            libc::free(self.0.cast());
        }
    }
}

impl Client {
    /// Returns this process's job and rank too.
    pub fn open(library: &'static Pmix) -> io::Result<(Self, String, usize)> {
        let client = Self(library);
        let mut own = pmix_proc_t::default();
        // SAFETY: it fills in `own`.
        client.check(unsafe { library.PMIx_Init(&raw mut own, null_mut(), 0) })?;
        let mut deaths = [PMIX_ERR_PROC_ABORTED, PMIX_ERR_PROC_ABORTED_BY_SIG, PMIX_ERR_PROC_TERM_WO_SYNC];
        let codes = deaths.as_mut_ptr();
        let count = deaths.len();
        // SAFETY: with no callback, it has copied the codes when it returns. A server without events may refuse.
        unsafe { library.PMIx_Register_event_handler(codes, count, null_mut(), 0, Some(on_death), None, null_mut()) };
        let (job, rank) = name_of(&own);
        Ok((client, job, rank))
    }

    pub fn close(self) -> io::Result<()> {
        // SAFETY: it takes no pointer. Later calls return an error.
        self.check(unsafe { self.0.PMIx_Finalize(null(), 0) })
    }

    pub fn put(self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let (key, mut value): (pmix_key_t, _) = (chars(key.as_bytes()), pmix_value_t::default());
        value.type_ = PMIX_BYTE_OBJECT as _;
        value.data.bo = pmix_byte_object_t { bytes: bytes.as_ptr().cast_mut().cast(), size: bytes.len() };
        // SAFETY: it copies the value.
        self.check(unsafe { self.0.PMIx_Put(PMIX_GLOBAL as _, key.as_ptr(), &raw mut value) })?;
        // SAFETY: it takes no pointer.
        self.check(unsafe { self.0.PMIx_Commit() })
    }

    pub fn fence(self, job: &str, collects: bool) -> io::Result<()> {
        // SAFETY: each array has one element.
        self.check(unsafe { self.0.PMIx_Fence(&all_of(job), 1, &flag(PMIX_COLLECT_DATA, collects), 1) })
    }

    pub fn connect(self, members: &Members) -> io::Result<()> {
        let jobs: Vec<_> = members.jobs().iter().map(|job| all_of(job)).collect();
        // SAFETY: the array has that many elements.
        self.check(unsafe { self.0.PMIx_Connect(jobs.as_ptr(), jobs.len(), null(), 0) })
    }

    pub fn disconnect(self, members: &Members) -> io::Result<()> {
        let jobs: Vec<_> = members.jobs().iter().map(|job| all_of(job)).collect();
        // SAFETY: the array has that many elements.
        self.check(unsafe { self.0.PMIx_Disconnect(jobs.as_ptr(), jobs.len(), null(), 0) })
    }

    /// What a rank has put.
    pub fn bytes(self, job: &str, rank: usize, key: &str, lookup: Lookup) -> io::Result<Vec<u8>> {
        let immediate = matches!(lookup, Lookup::AtServer).then(|| flag(PMIX_IMMEDIATE, true));
        let value = self.get(&pmix_proc_t { rank: rank as _, ..all_of(job) }, key.as_bytes(), immediate)?;
        // SAFETY: the type tells which field is in use, and it has that many bytes.
        unsafe {
            match value.of(PMIX_BYTE_OBJECT)?.bo {
                pmix_byte_object_t { size: 0, .. } => Ok(Vec::new()),
                pmix_byte_object_t { bytes, size: size @ ..=LONGEST_VALUE } => {
                    Ok(std::slice::from_raw_parts(bytes.cast(), size).to_vec())
                }
                _ => Err(io::Error::new(ErrorKind::InvalidData, format!("its answer is over {LONGEST_VALUE} bytes"))),
            }
        }
    }

    /// A fact about the job.
    pub fn number(self, job: &str, key: &[u8]) -> io::Result<usize> {
        // SAFETY: the type tells which field is in use.
        Ok(unsafe { self.get(&all_of(job), key, None)?.of(PMIX_UINT32)?.uint32 } as usize)
    }

    /// A fact about the job, or one of its ranks, that a server may leave out.
    pub fn text(self, job: &str, rank: Option<usize>, key: &[u8]) -> io::Result<String> {
        let of = pmix_proc_t { rank: rank.map_or(PMIX_RANK_WILDCARD, |rank| rank as _), ..all_of(job) };
        let value = self.get(&of, key, Some(flag(PMIX_OPTIONAL, true)))?;
        // SAFETY: the type tells which field is in use, and that is a string or null.
        let text = unsafe { value.of(PMIX_STRING)?.string.as_ref().map(|start| CStr::from_ptr(start)) };
        Ok(text.unwrap_or_default().to_string_lossy().into())
    }

    fn get(self, of: &pmix_proc_t, key: &[u8], option: Option<pmix_info_t>) -> io::Result<Value> {
        let (key, mut value): (pmix_key_t, _) = (chars(key), null_mut());
        let (options, count) = option.as_ref().map_or((null(), 0), |option| (std::ptr::from_ref(option), 1));
        // SAFETY: the array has that many elements.
        self.check(unsafe { self.0.PMIx_Get(of, key.as_ptr(), options, count, &raw mut value) })?;
        if value.is_null() { Err(ErrorKind::NotFound.into()) } else { Ok(Value(value)) }
    }

    fn check(self, status: pmix_status_t) -> io::Result<()> {
        let kind = match status {
            _ if status == PMIX_SUCCESS as _ => return Ok(()),
            PMIX_ERR_NOT_FOUND => ErrorKind::NotFound,
            PMIX_ERR_TIMEOUT => ErrorKind::TimedOut,
            _ => ErrorKind::Other,
        };
        // SAFETY: it returns a constant string for any code.
        let name = unsafe { CStr::from_ptr(self.0.PMIx_Error_string(status)) };
        Err(io::Error::new(kind, format!("PMIx says {}", name.to_string_lossy())))
    }
}

/// It runs on PMIx's only thread.
unsafe extern "C" fn on_death(
    _: usize,
    _: pmix_status_t,
    _: *const pmix_proc_t,
    details: *mut pmix_info_t,
    count: usize,
    _: *mut pmix_info_t,
    _: usize,
    done: pmix_event_notification_cbfunc_fn_t,
    context: *mut c_void,
) {
    // SAFETY: there are that many details, each type tells which field is in use, and `done` is to be called once.
    unsafe {
        for detail in (0..count).map(|index| &*details.add(index)) {
            if CStr::from_ptr(detail.key.as_ptr()).to_bytes_with_nul() == PMIX_EVENT_AFFECTED_PROC
                && u32::from(detail.value.type_) == PMIX_PROC
                && let Some((job, rank)) = detail.value.data.proc_.as_ref().map(name_of)
            {
                EVENTS.post(Event::Died(job, rank));
            }
        }
        // Other handlers in this process may want it too.
        if let Some(done) = done {
            done(PMIX_SUCCESS as _, null_mut(), 0, None, null_mut(), context);
        }
    }
}
