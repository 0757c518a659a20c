//! A job of two ranks under an MPI's own launcher. Each rank is this program, which loads that MPI's library.
#![expect(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::process::ExitCode;
use std::ptr::null_mut;

use anyhow::{Result, anyhow, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::trial::finish;
use crate::mpi::{Host, Kind};
use crate::setup::Setup;

/// Handles in the ABI of MPICH and Intel MPI.
const MPICH_COMM_WORLD: usize = 0x4400_0000;
const MPICH_BYTE: usize = 0x4c00_010d;
/// Long enough for a rendezvous.
const LEN: usize = 1 << 20;

/// A handle is a pointer or an `int`, and either is passed in one register.
type Handle = usize;

/// Fails unless the job has run, and Estafet has carried its messages.
pub fn run(setup: &Setup, host: &Host, launcher: &Path) -> Result<()> {
    let program = std::env::current_exe()?;
    let mut command = setup.command(&[program.clone().into()]);
    command.args(["exec", "--mca", "btl", "self,sm", "--mca", "pml_show_counters", "1"]).arg(launcher);
    command.args(match host.kind {
        Kind::OpenMpi(_) => &["--allow-run-as-root", "--bind-to", "none", "--host", "localhost:2"][..],
        Kind::Mpich => &["-launcher", "fork", "-hosts", "localhost"],
        Kind::Intel => &["-bootstrap", "fork", "-hosts", "localhost"],
    });
    command.args(["-n", "2"]).arg(program).args(["doctor", "--as-rank-of"]).arg(host.library()?);
    let remedy = "check that it runs a job without Estafet";
    let said = finish(&mut command)?.map_err(|why| anyhow!("a job under {host} has failed: {why}; {remedy}"))?;
    ensure!(said.contains("eager_sends="), "{host} has run a job without loading Estafet; check its own settings");
    Ok(())
}

/// One of those ranks.
pub fn rank(library: &Path) -> Result<ExitCode> {
    type Broadcast = unsafe extern "C" fn(*mut u8, c_int, Handle, c_int, Handle) -> c_int;
    let expected = Vec::from_iter((0..LEN).map(|at| (at % 251) as u8));
    let mut bytes = vec![0; LEN];
    let mut rank = 0;
    // SAFETY: these are MPI's functions with the arguments that the standard gives them, and `bytes` has `LEN` bytes.
    unsafe {
        // It stays loaded, since its threads may outlive `MPI_Finalize`.
        let mpi = Box::leak(Box::new(Library::open(Some(library), RTLD_NOW | RTLD_GLOBAL)?));
        let handle = |name: &[u8], mpich| mpi.get::<*mut c_void>(name).map_or(mpich, |it| it.into_raw() as Handle);
        let world = handle(b"ompi_mpi_comm_world", MPICH_COMM_WORLD);
        mpi.get::<unsafe extern "C" fn(*mut c_int, *mut c_void) -> c_int>(b"MPI_Init")?(null_mut(), null_mut());
        mpi.get::<unsafe extern "C" fn(Handle, *mut c_int) -> c_int>(b"MPI_Comm_rank")?(world, &mut rank);
        if rank == 0 {
            bytes.copy_from_slice(&expected);
        }
        let byte = handle(b"ompi_mpi_byte", MPICH_BYTE);
        mpi.get::<Broadcast>(b"MPI_Bcast")?(bytes.as_mut_ptr(), LEN as c_int, byte, 0, world);
        mpi.get::<unsafe extern "C" fn() -> c_int>(b"MPI_Finalize")?();
    }
    ensure!(bytes == expected, "a broadcast has arrived damaged");
    Ok(ExitCode::SUCCESS)
}
