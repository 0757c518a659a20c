//! The C library, its header and its file for pkg-config.

use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow};

use super::{SYSTEM_LIBRARIES, archive, c_compiler, place, scratch};
use crate::shell::{root, run};

/// It finds the other files from its own place, so the installation can be moved.
const PKG_CONFIG: &str = concat!(
    "prefix=${pcfiledir}/../..\nlibdir=${prefix}/lib\nincludedir=${prefix}/include\n\n",
    "Name: Estafet\nDescription: The layer under MPI that moves messages\nVersion: ",
    env!("CARGO_PKG_VERSION"),
    "\nCflags: -I${includedir}\nLibs: -L${libdir} -lestafet\n"
);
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
    let mut link = c_compiler();
    link.current_dir(&scratch).args(["-shared", "-o", "libestafet.so", "-Wl,--whole-archive"]).arg(archive());
    link.arg("-Wl,--no-whole-archive,--version-script=exports,--gc-sections,-z,defs").args(SYSTEM_LIBRARIES);
    // Threads that have been inside it may run its destructors when they end, so it is never unloaded.
    run(link.arg("-Wl,-soname,libestafet.so,-z,nodelete"))?;

    let files = [("estafet.h", "include"), ("libestafet.so", "lib"), ("estafet.pc", "lib/pkgconfig")];
    files.into_iter().try_for_each(|(name, folder)| place(&scratch.join(name), &prefix.join(folder).join(name)))
}
