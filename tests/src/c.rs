//! Building C programs against the installed library, and against libfabric.

use std::path::{Path, PathBuf};

use crate::{finish, prefix, program, root};

/// They are errors.
pub const WARNINGS: [&str; 3] = ["-Wall", "-Wextra", "-Werror"];

/// What pkg-config says of Estafet.
pub fn pkg_config(what: &str) -> Vec<String> {
    let mut command = program("pkg-config");
    command.args([what, "estafet"]).env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"));
    finish(&mut command).ok().stdout.split_whitespace().map(String::from).collect()
}

/// Compiles `source`, whose path starts at the workspace.
pub fn compile(source: &str, into: &Path, flags: &[&str]) -> PathBuf {
    let mut compiler = program("cc");
    compiler.args(WARNINGS).args(["-O1", "-g", "-pthread"]).args(flags).args(pkg_config("--cflags"));
    compiler.arg(root().join(source)).arg("-Wl,--as-needed").args(pkg_config("--libs"));
    finish(compiler.arg(format!("-Wl,-rpath,{}/lib", prefix().display())).arg("-o").arg(into)).ok();
    into.into()
}

/// Compiles `tests/c/provider.c`, and returns its cases too.
pub fn provider_client(directory: &Path) -> (PathBuf, impl Iterator<Item = &'static str> + Clone) {
    let cases = "refusals messages acknowledgements buffers_for_many peeks racing_claims sleeping many_sleepers addresses leftovers";
    (compile("tests/c/provider.c", &directory.join("client"), &["-Wl,--no-as-needed", "-lfabric"]), cases.split(' '))
}
