//! Estafet as an ordinary user installs it, outside the checkout, from what `cargo xtask dist` has made.

use std::process::Command;
use std::time::Duration;

use estafet_tests::{Ended, Sandbox, around, compile, conda, estafet_in, finish, prefix, program, root, start};

const NAME: &str = concat!("estafet-", env!("CARGO_PKG_VERSION"));
const MPIRUN: &str = "mpirun.openmpi --oversubscribe --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo -n 2";
/// A C compiler that builds against the glibc in `~/old`. This host's other libraries need a later one.
const OLD_CC: &str = r#"#!/bin/sh
exec gcc --sysroot="$HOME/old" -B"$HOME/old/usr/lib64" -L"$HOME/old/usr/lib64" -Wl,--allow-shlib-undefined \
    -idirafter /usr/include -idirafter /usr/include/x86_64-linux-gnu "$@"
"#;

/// An empty home, with the archive whose name ends so and an MPI program.
fn home_with(ending: &str) -> Sandbox {
    let home = Sandbox::create();
    finish(program("find").arg(home.path()).args(["-mindepth", "1", "-delete"])).ok();
    home.add(&prefix().with_file_name("dist").join(format!("{NAME}-{ending}.tar.gz")));
    compile("jobs", home.path());
    home
}

/// Runs `script` there as that user, with a toolchain, an empty cache of crates, and no network.
fn as_user(home: &Sandbox, script: &str) -> Ended {
    let toolchain = finish(Command::new("rustc").args(["--print", "sysroot"]));
    let mount =
        format!("ip link set lo up; mkdir -p rust; mount --bind {} rust; exec \"$@\"", toolchain.ok().stdout.trim());
    let mut words = program("setpriv");
    words.args(["--reuid=65534", "--regid=65534", "--clear-groups", "env", "-i", "ESTAFET_MCA_btl_tcp_if_include=lo"]);
    let path = home.path().display();
    words.args([format!("HOME={path}"), format!("TMPDIR={path}"), format!("PATH={path}/rust/bin:/usr/bin:/bin")]);
    let mut command =
        around(&["unshare", "--net", "--mount", "sh", "-ec", &mount, "sh"], words.args(["sh", "-ec", script]));
    start(command.current_dir(home.path())).within(Duration::from_secs(1800)).finish()
}

fn use_installation(home: &Sandbox, prefix: &str) {
    assert!(as_user(home, &format!("{prefix}/bin/estafet bench PingPong")).quiet().stdout.contains("PingPong"));
    as_user(home, &format!("{prefix}/bin/estafet exec --mca pml_show_counters 1 {MPIRUN} ./jobs ring"))
        .carried_by_estafet(2);
}

#[test]
fn the_tarball_works_wherever_it_is_moved() {
    let home = home_with(&format!("{}-linux", std::env::consts::ARCH));
    as_user(&home, "tar xf *.tar.gz; mv estafet-*-linux 'moved here'; test -f 'moved here/share/man/man1/estafet.1'")
        .quiet();
    use_installation(&home, "'./moved here'");
}

#[test]
fn the_source_builds_offline_against_the_oldest_glibc_that_rust_supports() {
    let home = home_with("source");
    let glibc = conda("old-glibc/x86_64-conda-linux-gnu/sysroot");
    finish(program("cp").arg("-r").arg(glibc).arg(home.path().join("old"))).ok();
    std::fs::write(home.path().join("cc"), OLD_CC).unwrap();
    let build = "install -D cc bin/cc; PATH=~/bin:$PATH; tar xf *.tar.gz; \
        (cd estafet-*-source; cargo xtask install --prefix ~/built); rm -r estafet-*-source";
    as_user(&home, build).ok();
    let needs = as_user(&home, "objdump -p built/bin/* built/lib/*.so built/lib/*/*.so | grep -oP 'GLIBC_2.\\K\\d+'");
    let newest = needs.quiet().stdout.lines().map(|minor| minor.parse::<u32>().unwrap()).max().unwrap();
    assert!(newest <= 17, "it needs glibc 2.{newest}");
    use_installation(&home, "built");
}

#[test]
fn cargo_installs_the_command_from_git_and_it_says_how_to_get_the_plug_ins() {
    let (home, url) = (home_with("source"), format!("file://{}", root().display()));
    let mut install = Command::new(env!("CARGO"));
    install.args(["install", "--locked", "--git", &url, "estafet-cli", "--root"]).arg(home.path().join("cargo"));
    start(install.current_dir(home.path())).within(Duration::from_secs(1800)).finish().ok();
    assert!(as_user(&home, "cargo/bin/estafet bench PingPong").quiet().stdout.contains("PingPong"));
    let refusal = finish(estafet_in(&home.path().join("cargo")).arg("exec").args(MPIRUN.split(' ')).arg("true"));
    let refusal = refusal.failed(&["holds no plug-in"]).stderr;
    let mut command = Command::new("sh");
    command.args(["-c", refusal.split('`').nth(1).unwrap()]).env("CARGO_TARGET_DIR", home.path().join("target"));
    start(&mut command).within(Duration::from_secs(1800)).finish().ok();
    use_installation(&home, "cargo");
}
