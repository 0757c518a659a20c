//! The C library, its header and its file for pkg-config.

use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow};

use super::{c_compiler, link, place, scratch};
use crate::shell::{root, run, target};

/// It finds the other files from its own place, so the installation can be moved.
const PKG_CONFIG: &str = concat!(
    "prefix=${pcfiledir}/../..\nlibdir=${prefix}/lib\nincludedir=${prefix}/include\n\n",
    "Name: Estafet\nDescription: The layer under MPI that moves messages\nVersion: ",
    env!("CARGO_PKG_VERSION"),
    "\nCflags: -I${includedir}\nLibs: -L${libdir} -lestafet\n"
);
/// Its number changes only when a program that was linked before would break.
const SONAME: &str = "libestafet.so.1";
/// What the archive needs beside libc, which has held all but `-lm` only since glibc 2.34.
pub const SYSTEM_LIBRARIES: [&str; 5] = ["-lutil", "-lrt", "-pthread", "-lm", "-ldl"];
const EXPORTS: &str = "{ global: estafet_*; local: *; };";

pub fn install(prefix: &Path) -> Result<()> {
    let source = root().join("embed/c");
    let scratch = scratch()?;
    let config = cbindgen::Config::from_file(source.join("cbindgen.toml")).map_err(|why| anyhow!(why))?;
    let header = cbindgen::Builder::new().with_config(config).with_src(source.join("src/lib.rs"));
    header.generate()?.write_to_file(scratch.join("estafet.h"));
    fs::write(scratch.join("estafet.pc"), PKG_CONFIG)?;
    fs::write(scratch.join("exports"), EXPORTS)?;

    // Linking the archive spares a second optimisation of the whole.
    let mut linker = c_compiler();
    linker.current_dir(&scratch).args(["-shared", "-o", SONAME, "-Wl,--whole-archive"]);
    linker.arg(target().join("release/libestafet_c.a"));
    linker
        .arg("-Wl,--no-whole-archive,--version-script=exports,--gc-sections,-Bsymbolic,-z,defs")
        .args(SYSTEM_LIBRARIES);
    // Threads that have been inside it may run its destructors when they end, so it is never unloaded.
    run(linker.arg(format!("-Wl,-soname,{SONAME},-z,nodelete")))?;

    for (name, folder) in [("estafet.h", "include"), (SONAME, "lib"), ("estafet.pc", "lib/pkgconfig")] {
        place(&scratch.join(name), &prefix.join(folder).join(name))?;
    }
    link(SONAME, &prefix.join("lib/libestafet.so"))
}
