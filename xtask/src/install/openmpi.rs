//! The plug-ins for Open MPI. They are built from a table of layouts, and need none of its files.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::layouts::Table;
use super::library::SYSTEM_LIBRARIES;
use super::{c_compiler, link, place};
use crate::shell::{root, run};

/// They share one engine and much state, so all are in one library, under each one's name.
const FRAMEWORKS: [&str; 3] = ["pml", "coll", "osc"];
const FLAGS: &str = "-std=gnu11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -shared -fPIC -fno-plt -fno-strict-aliasing \
    -fvisibility=hidden -flto -flto-partition=one -include layout.h -Wl,-z,defs";

fn sources(directory: &str) -> Result<Vec<PathBuf>> {
    let files = fs::read_dir(root().join("embed/openmpi").join(directory))?.flatten().map(|entry| entry.path());
    Ok(files.filter(|path| path.extension().is_some_and(|it| it == "c") && !path.ends_with("probe.c")).collect())
}

pub fn install(prefix: &Path, table: &Table) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let into = prefix.join("lib").join(&table.name);
    let install = |name: &str| place(&scratch.path().join(name), &into.join(name));
    let compiler = |name: &str| {
        let mut command = c_compiler();
        command.current_dir(&scratch).args(FLAGS.split_whitespace()).args(["-o", name]);
        command
    };
    fs::write(scratch.path().join("layout.h"), &table.text)?;

    // A program may have loaded MPI with RTLD_LOCAL, so the plug-in has to name its library. An empty one lends the name.
    run(c_compiler()
        .current_dir(&scratch)
        .args("-shared -xc /dev/null -Wl,-soname,libmpi.so.40 -o mpi.so".split(' ')))?;
    let mut components = compiler("mca_pml_estafet.so");
    for directory in ["abi", "common"].iter().chain(&FRAMEWORKS) {
        components.args(sources(directory)?);
    }
    components.arg("-I").arg(prefix.join("include")).arg(prefix.join("lib/libestafet.so"));
    // It takes the engine beside it, whatever LD_LIBRARY_PATH says, and threads may run its destructors when they end.
    components.arg("-Wl,--disable-new-dtags,-rpath,$ORIGIN/..,-z,nodelete").args(SYSTEM_LIBRARIES);
    run(components.args(["-Wl,--no-as-needed", "mpi.so"]))?;
    install("mca_pml_estafet.so")?;
    for framework in &FRAMEWORKS[1..] {
        link("mca_pml_estafet.so", &into.join(format!("mca_{framework}_estafet.so")))?;
    }
    if table.text.contains("#define OMPI_MAJOR_VERSION 4\n") {
        let objects = root().join("embed/openmpi/abi/object.c");
        run(compiler("mca_schizo_estafet.so").args(sources("mpirun")?).arg(objects).args(SYSTEM_LIBRARIES))?;
        install("mca_schizo_estafet.so")?;
    }
    install("layout.h")
}
