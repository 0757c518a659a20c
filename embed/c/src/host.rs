//! The progress function of the host that embeds Estafet.

use std::ffi::c_void;

use estafet_engine::Host;

/// A function of the caller's, and its argument.
#[derive(Clone, Copy)]
pub struct Closure(pub unsafe extern "C" fn(*mut c_void) -> bool, pub *mut c_void);

// SAFETY: the caller is told that it runs on any waiting thread.
unsafe impl Send for Closure {}

impl Closure {
    #[inline(always)]
    pub fn call(self) -> bool {
        // SAFETY: the caller gave this function for this argument, and keeps both valid while it waits.
        unsafe { self.0(self.1) }
    }
}

/// An argument for a function of the caller's.
#[derive(Clone, Copy)]
pub struct UserData(*mut c_void);

// SAFETY: wherever one is taken, the caller is told that its function runs on any thread.
unsafe impl Send for UserData {}
// SAFETY: wherever one is taken, the caller is told that its function runs on any thread.
unsafe impl Sync for UserData {}

impl UserData {
    pub fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub fn get(self) -> *mut c_void {
        self.0
    }
}

#[derive(Clone, Copy)]
pub struct HostProgress {
    progress: Option<Closure>,
    awaited: bool,
}

impl HostProgress {
    pub unsafe fn new(progress: Option<unsafe extern "C" fn(*mut c_void) -> bool>, user_data: *mut c_void) -> Self {
        Self { progress: progress.map(|progress| Closure(progress, user_data)), awaited: false }
    }

    /// The same, for a wait whose condition depends on the host if `awaited`.
    pub fn with_awaited(self, awaited: bool) -> Self {
        Self { awaited, ..self }
    }
}

impl Host for HostProgress {
    fn is_present(&self) -> bool {
        self.progress.is_some()
    }

    fn is_awaited(&self) -> bool {
        self.awaited
    }

    fn progress(&self) -> bool {
        self.progress.is_some_and(Closure::call)
    }
}
