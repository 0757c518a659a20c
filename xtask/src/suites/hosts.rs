//! Suites under the MPIs that Debian 12 lacks, and libfabric's own tests of the provider.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::launch::{Output, isolated};
use super::{mpich, python};
use crate::packages::{Conda, require};
use crate::shell::{output, prefix};

/// A launcher of `ranks` processes, on Estafet or as the MPI comes.
fn launcher(mpi: Conda, on_estafet: bool, ranks: usize) -> Result<Command> {
    let home = mpi.prefix()?;
    let mut command = isolated(900);
    command.env("PATH", format!("{}/bin:{}", home.display(), std::env::var("PATH")?));
    command.env("I_MPI_ROOT", &home).env("MPI4PY_LIBMPI", home.join("lib/libmpi.so"));
    if on_estafet {
        command.arg(prefix().join("bin/estafet")).args("exec --mca pml_show_counters 1 --mca btl self,sm".split(' '));
    }
    command.arg(home.join("bin/mpiexec")).args(["-n", &ranks.to_string()]);
    match mpi {
        Conda::OpenMpi => command.args(["--allow-run-as-root", "--oversubscribe"]),
        Conda::Mpich | Conda::Intel => command.args(["-iface", "lo"]),
    };
    Ok(command)
}

/// Intel's own benchmarks, as a test that all their calls end.
pub fn imb() -> Result<()> {
    for (ranks, options) in [(2, ""), (8, "-npmin 8"), (64, "Gather -npmin 64 -msglog 0:18")] {
        let mut job = launcher(Conda::Intel, true, ranks)?;
        let output = Output::of(job.args(["IMB-MPI1", "-iter", "10"]).args(options.split_whitespace()))?;
        let (reports, messages) = output.traffic();
        let has_ended = output.succeeded && output.stdout.contains("All processes entering MPI_Finalize");
        ensure!(has_ended && reports >= ranks, "IMB-MPI1 failed at {ranks} ranks:\n{}{}", output.stdout, output.stderr);
        let benchmarks = output.stdout.matches("# Benchmarking ").count();
        println!("IMB-MPI1 at {ranks} ranks: {benchmarks} benchmarks, with {messages} messages through Estafet");
    }
    Ok(())
}

/// The tests of mpi4py that fail.
fn failures(mpi: Conda, on_estafet: bool) -> Result<BTreeSet<String>> {
    let (python, source) = python::mpi4py_and_source()?;
    let mut job = launcher(mpi, on_estafet, 2)?;
    let logs = tempfile::tempdir()?;
    // Each rank gets a file, since a launcher may put one's words in the middle of another's line.
    job.args(["sh", "-c", r#"exec "$@" 2>"$0/$$""#]).arg(logs.path());
    job.arg(python).args(["test/main.py", "-e", "spawn"]).current_dir(source);
    // It meets a race in MPICH, on any provider.
    let mut output = Output::of(job.args(matches!(mpi, Conda::Mpich).then_some("-xtestDistgraphcomm")))?;
    for log in fs::read_dir(&logs)? {
        output.stderr += &String::from_utf8_lossy(&fs::read(log?.path())?);
    }
    let ran = output.numbers_after("Ran ");
    let (_, messages) = output.traffic();
    ensure!(ran.len() == 2 && (messages > 0) == on_estafet, "mpi4py did not end under {mpi:?}:\n{}", output.stderr);
    let names = output.stderr.lines().filter_map(|line| line.strip_prefix("FAIL: ").or(line.strip_prefix("ERROR: ")));
    let failed: BTreeSet<_> = names.map(String::from).collect();
    let skipped = output.numbers_after("skipped=");
    println!(
        "mpi4py under {mpi:?}: {ran:?} run, {skipped:?} skipped, {} fail; Estafet carried {messages}",
        failed.len()
    );
    Ok(failed)
}

/// What fails must fail without Estafet too.
pub fn mpi4py(mpi: Conda) -> Result<()> {
    let ours = failures(mpi, true)?;
    let stock = if ours.is_empty() { BTreeSet::new() } else { failures(mpi, false)? };
    ensure!(ours.is_subset(&stock), "these fail on Estafet alone: {:#?}", Vec::from_iter(ours.difference(&stock)));
    Ok(())
}

/// Those that need only what the provider advertises.
const FABTESTS: &[&str] = &[
    "functional/fi_rdm",
    "functional/fi_rdm_tagged_peek",
    "functional/fi_recv_cancel -e rdm",
    "functional/fi_unexpected_msg -e rdm",
    "functional/fi_multi_recv -e rdm",
    "functional/fi_cq_data -e rdm",
    "functional/fi_inj_complete -e rdm",
    "functional/fi_av_xfer -e rdm",
    "functional/fi_bw -e rdm -v",
    "benchmarks/fi_rdm_pingpong -I 20 -v",
    "benchmarks/fi_rdm_pingpong -I 20 -c sread",
    "benchmarks/fi_rdm_tagged_pingpong -I 20 -v",
    "benchmarks/fi_rdm_tagged_bw -I 20 -v",
    "benchmarks/fi_rdm_cntr_pingpong -I 20",
];

fn program(line: &str) -> &str {
    line.split(' ').next().unwrap_or(line)
}

/// MPICH's source has a copy of them.
fn built_fabtests() -> Result<PathBuf> {
    require(&["automake", "libtool"])?;
    let home = mpich::source()?.join("modules/libfabric/fabtests");
    if !home.join("Makefile").exists() {
        output(Command::new("sh").args(["-c", "sh autogen.sh && ./configure CFLAGS=-O0"]).current_dir(&home))?;
    }
    output(mpich::make(&home).args(FABTESTS.iter().copied().map(program)))?;
    Ok(home)
}

fn server_and_client(home: &Path, line: &str) -> Result<Output> {
    // The client does not wait for the server to listen.
    let script = "\"$@\" & until ss -Hltn | grep -q :47592; do kill -0 $! || exit; sleep 0.05; done; \
        \"$@\" 127.0.0.1 && wait $!";
    let mut job = isolated(30);
    job.args(["sh", "-c", script, "sh"]).args(line.split(' ')).args(["-p", "estafet", "-E=47592"]);
    Output::of(job.env("FI_PROVIDER_PATH", prefix().join("lib/libfabric")).current_dir(home))
}

pub fn fabtests() -> Result<()> {
    let home = built_fabtests()?;
    let mut failed = Vec::new();
    for line in FABTESTS {
        let output = server_and_client(&home, line)?;
        if !output.succeeded {
            eprintln!("{line}:\n{}{}", output.stdout, output.stderr);
            failed.push(line);
        }
    }
    println!("fabtests: {} of {} pass", FABTESTS.len() - failed.len(), FABTESTS.len());
    ensure!(failed.is_empty(), "these fail: {failed:?}");
    Ok(())
}
