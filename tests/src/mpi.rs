//! Building and running MPI programs with Debian's Open MPI.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{estafet_in, finish, hosts, prefix, program, root};

/// A shell around each rank, which hides the exit status 77 from mpirun so that the other ranks go on.
pub const HIDE_EXIT: [&str; 4] = ["sh", "-c", "\"$@\"; s=$?; [ $s = 77 ] && exec sleep 600; exit $s", "sh"];

fn build(name: &str, into: &Path, flags: &[&str]) {
    let mut compiler = program("mpicc.openmpi");
    compiler
        .args(["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"])
        .arg(root().join(format!("tests/mpi/{name}.c")));
    finish(compiler.args(flags).arg("-o").arg(into)).ok();
}

/// Compiles `tests/mpi/NAME.c` into `directory`.
pub fn compile(name: &str, directory: &Path) -> PathBuf {
    compile_with(name, directory, &[])
}

/// The same with more flags.
pub fn compile_with(name: &str, directory: &Path, flags: &[&str]) -> PathBuf {
    build(name, &directory.join(name), flags);
    directory.join(name)
}

/// Compiles `tests/mpi/NAME.c` as a shared object in `directory`.
pub fn compile_component(name: &str, directory: &Path) -> PathBuf {
    let object = directory.join(format!("{name}.so"));
    build(name, &object, &["-shared", "-fPIC", "-Wno-unused-parameter", "-Wno-sign-compare"]);
    object
}

/// `estafet exec mpirun` from `prefix`, with counters shown.
fn launcher(prefix: &Path) -> Command {
    let mut command = estafet_in(prefix);
    command.args(
        "exec --mca pml_show_counters 1 mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none".split(' '),
    );
    command
}

/// That many ranks on each of the hosts `a` and `b` that `setup` makes, with no interface named.
pub fn mpirun_across(setup: &str, ranks_each: usize) -> Command {
    mpirun_on_two(setup, ranks_each, ranks_each)
}

fn mpirun_on_two(setup: &str, on_a: usize, on_b: usize) -> Command {
    let mut command = launcher(&prefix());
    command.args(["--mca", "plm_rsh_agent", &format!("sh {} shell", hosts::script())]);
    command.args(["--mca", "if_base_do_not_resolve", "1", "--leave-session-attached"]);
    command.args(["--host", &format!("a:{on_a},b:{on_b}"), "-n", &(on_a + on_b).to_string()]);
    hosts::on_hosts(setup, &command)
}

/// That many ranks here, from `prefix`. Estafet follows the host's setting that pins them to loopback.
pub fn mpirun_in(prefix: &Path, ranks: usize) -> Command {
    let mut command = launcher(prefix);
    command.args(["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"]);
    command.args(["-n", &ranks.to_string()]).env_remove(crate::process::INTERFACES);
    command
}

/// The same from the tests' installation.
pub fn mpirun(ranks: usize) -> Command {
    mpirun_in(&prefix(), ranks)
}

/// That many ranks over shared memory, over TCP, and on two hosts of which the second has a third of them.
pub fn mpirun_on_each_network(ranks: usize) -> [Command; 3] {
    let mut over_tcp = mpirun(ranks);
    over_tcp.args(["--mca", "pml_estafet_btl", "tcp"]);
    [mpirun(ranks), over_tcp, mpirun_on_two(hosts::TWO_HOSTS, ranks - ranks.div_ceil(3), ranks.div_ceil(3))]
}
