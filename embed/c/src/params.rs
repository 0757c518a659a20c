//! Parameters, as a host lists and sets them.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use estafet_engine::all_params;
use estafet_mca::{Assignment, Level};

use crate::error::{bad_argument, estafet_code, non_null, text};

/// A setting's level: as if on the command line.
pub const ESTAFET_LEVEL_COMMAND_LINE: u32 = 0;
/// One of the host's own parameters, which has the same meaning. Any of Estafet's overrides it.
pub const ESTAFET_LEVEL_INHERITED: u32 = 1;
/// From the host's parameter files, which override Estafet's but not the environment.
pub const ESTAFET_LEVEL_HOST_FILE: u32 = 2;
/// From the host's administrator, whom nothing overrides.
pub const ESTAFET_LEVEL_OVERRIDE: u32 = 3;

/// A parameter's value.
#[repr(C)]
pub struct estafet_setting {
    pub name: *const c_char,
    pub value: *const c_char,
    /// Where a user would look for it, or null.
    pub origin: *const c_char,
    pub level: u32,
}

impl estafet_setting {
    pub unsafe fn assignment(&self) -> Result<Assignment, estafet_code> {
        let level = match self.level {
            ESTAFET_LEVEL_COMMAND_LINE => Level::CommandLine,
            ESTAFET_LEVEL_INHERITED => Level::Inherited,
            ESTAFET_LEVEL_HOST_FILE => Level::HostFile,
            ESTAFET_LEVEL_OVERRIDE => Level::Override,
            other => return Err(bad_argument(format_args!("a setting has the level {other}, and there is none such"))),
        };
        // SAFETY: a setting's strings are null or end in NUL.
        let [name, value, origin] = [self.name, self.value, self.origin].map(|string| unsafe { text(string) });
        let origin = origin.unwrap_or("the program".into());
        Ok(Assignment::new(&non_null(name, "setting.name")?, &non_null(value, "setting.value")?, level, origin))
    }
}

/// A parameter's declaration.
#[repr(C)]
pub struct estafet_param {
    pub name: *const c_char,
    pub default_value: *const c_char,
    pub help: *const c_char,
}

// SAFETY: its strings never change, and are never freed.
unsafe impl Send for estafet_param {}
// SAFETY: its strings never change, and are never freed.
unsafe impl Sync for estafet_param {}

/// A declaration's text for C, for ever.
pub fn leak_c_string(text: &str) -> *const c_char {
    CString::new(text).expect("declarations hold no NUL").into_raw()
}

/// The parameter at `index`, or null past the last. It lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_describe_param(index: usize) -> Option<&'static estafet_param> {
    static PARAMS: LazyLock<Vec<estafet_param>> = LazyLock::new(|| {
        let texts = all_params().into_iter().map(|spec| [spec.name, spec.default, spec.help].map(leak_c_string));
        texts.map(|[name, default_value, help]| estafet_param { name, default_value, help }).collect()
    });
    PARAMS.get(index)
}
