//! `tests/c/verbs_shim.c`, which makes Soft-RoCE behave like other adapters, and a second device.

use std::ffi::{CStr, c_char, c_long};
use std::process::Command;
use std::sync::LazyLock;

use estafet_tests::c::WARNINGS;
use estafet_tests::{Job, around, finish, program, root};

use crate::{SANDBOX, is_rank, shell};

static PRELOAD: LazyLock<String> = LazyLock::new(|| {
    let library = SANDBOX.path().join("verbs_shim.so");
    let mut compiler = program("cc");
    compiler.args(WARNINGS).args(["-shared", "-fPIC"]).arg(root().join("tests/c/verbs_shim.c"));
    finish(compiler.args(["-Wl,--no-as-needed", "-libverbs", "-o"]).arg(&library)).ok();
    format!("LD_PRELOAD={}", library.display())
});

/// The words that start a program on such `adapters` as `rxe0=mlx5,rxe1=irdma`.
pub fn words(adapters: &str) -> [String; 3] {
    ["env".into(), if is_rank() { String::new() } else { PRELOAD.clone() }, format!("VERBS_SHIM={adapters}")]
}

pub fn command_on(adapters: &str, command: &Command) -> Command {
    around(&words(adapters).each_ref().map(String::as_str), command)
}

pub fn job_on(adapters: &str, ranks: usize) -> Job<'static> {
    crate::job(ranks).around_rank(&words(adapters).each_ref().map(String::as_str))
}

/// In a process that has the shim: one of its counts.
#[expect(unsafe_code)]
pub fn count(name: &CStr) -> usize {
    // SAFETY: that is the function's type in the shim, and it only reads the name.
    unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, c"verbs_shim_count".as_ptr());
        assert!(!function.is_null());
        std::mem::transmute::<*mut _, extern "C" fn(*const c_char) -> c_long>(function)(name.as_ptr()) as usize
    }
}

/// The device `rxe1`, until this is dropped.
pub struct Second;

impl Second {
    pub fn new() -> Option<Self> {
        Self::with("198.51.100.1/24")
    }

    /// Its GID table has these addresses after its link-local one.
    pub fn with(addresses: &str) -> Option<Self> {
        (!is_rank()).then(|| {
            shell(&format!(
                "ip link add dummy1 up mtu 4200 type dummy; rdma link add rxe1 type rxe netdev dummy1
                 for address in {addresses}; do ip address add $address dev dummy1; done
                 chmod 666 /dev/infiniband/*"
            ));
            Self
        })
    }
}

impl Drop for Second {
    fn drop(&mut self) {
        shell("ip link delete dummy1");
    }
}
