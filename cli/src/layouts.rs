//! Choosing the plug-in that fits an Open MPI.
//!
//! Each directory `PREFIX/lib/openmpi*` holds a plug-in and the table of layouts that it was built from. The library
//! exports the sizes of its classes, which are read from its file and compared with each table's.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use object::read::ReadCache;
use object::read::elf::ElfFile64;
use object::{NativeEndian, Object, ObjectSection, ObjectSymbol};

use crate::mpi::{Host, is_named};
use crate::switch::install_command;

type Library<'a> = ElfFile64<'a, NativeEndian, &'a ReadCache<File>>;

/// Open MPI has one of these, unless it was configured with `--disable-dlopen`.
const LOADERS: [&str; 2] = ["mca_dl_dlopen_component", "mca_dl_libltdl_component"];

/// The values in a `layout.h`, by name.
struct Table(BTreeMap<String, u64>);

impl Table {
    fn read(directory: &Path) -> Option<Self> {
        let text = fs::read_to_string(directory.join("layout.h")).ok()?;
        let entries = text.lines().filter_map(|line| line.strip_prefix("#define ")?.split_once(' '));
        Some(Self(entries.filter_map(|(name, value)| Some((name.into(), value.parse().ok()?))).collect()))
    }

    fn series(&self) -> Option<String> {
        Some(format!("{}.{}.", self.0.get("OMPI_MAJOR_VERSION")?, self.0.get("OMPI_MINOR_VERSION")?))
    }

    /// Whether each class that `libmpi` has is of this table's size. The plug-in checks those of the other libraries.
    fn fits(&self, libmpi: &Library<'_>) -> bool {
        let Some(&offset) = self.0.get("AT_opal_class_t_cls_sizeof") else { return false };
        let mut classes = self.0.iter().filter_map(|(name, size)| Some((name.strip_prefix("CLASS_")?, size)));
        classes.all(|(class, &size)| read_word(libmpi, &format!("{class}_class"), offset).is_none_or(|it| it == size))
    }
}

/// The word at `offset` in the initial value of an exported variable.
fn read_word(library: &Library<'_>, variable: &str, offset: u64) -> Option<u64> {
    let symbol = library.dynamic_symbols().find(|symbol| symbol.is_definition() && symbol.name() == Ok(variable))?;
    let section = library.section_by_index(symbol.section_index()?).ok()?;
    Some(u64::from_ne_bytes(section.data_range(symbol.address() + offset, 8).ok()??.try_into().ok()?))
}

fn with_library<T>(path: &Path, inspect: impl FnOnce(&Library<'_>) -> T) -> Result<T> {
    let read = || anyhow::Ok(inspect(&Library::parse(&ReadCache::new(File::open(path)?))?));
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The directory of the plug-in for `host`, which is Open MPI `version`.
pub fn choose(prefix: &Path, host: &Host, version: &str) -> Result<PathBuf> {
    ensure!(
        ["4.1.", "5.0."].iter().any(|series| version.starts_with(series)),
        "Estafet runs under Open MPI 4.1 and 5.0, and this is {version}; load one of those"
    );
    let libraries = host.open_mpi_libraries()?;
    let library = |name| {
        let found = libraries.iter().find(|path| is_named(path, name));
        found.with_context(|| format!("{host} has no shared {name}, so it can load no plug-in; use a build that has"))
    };
    let is_loader = |name: &str| LOADERS.contains(&name);
    ensure!(
        with_library(library("libopen-pal")?, |opal| opal.dynamic_symbols().any(|it| it.name().is_ok_and(is_loader)))?,
        "the {host} in {} was built with --disable-dlopen, as the one on PyPI is, so it can load no plug-in; use another \
         build, such as conda-forge's or your distribution's",
        host.bin.display()
    );

    let directories = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut tables = Vec::from_iter(directories.filter_map(|path| Some((Table::read(&path)?, path))));
    if tables.is_empty() {
        bail!("{} holds no plug-in for {host}; run {}", prefix.display(), install_command(prefix, None));
    }
    // One that was added for this very release comes first, and one for another release last.
    tables.sort_by_key(|(_, path)| (!is_named(path, &format!("openmpi-{version}-")), is_named(path, "openmpi-")));
    tables.retain(|(table, _)| table.series().is_some_and(|series| version.starts_with(&series)));
    let fitting = with_library(library("libmpi.so")?, |libmpi| tables.into_iter().find(|(it, _)| it.fits(libmpi)))?;
    fitting.map(|(_, directory)| directory).with_context(|| {
        format!(
            "the {host} in {} has a layout that no plug-in in {} fits, as a debug build has; add one: run {}",
            host.bin.display(),
            prefix.display(),
            install_command(prefix, Some(&host.bin))
        )
    })
}
