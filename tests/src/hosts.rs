//! Hosts made of network namespaces. `tests/hosts.sh` has the functions that set them up.

use std::process::Command;

use crate::process::INTERFACES;
use crate::{around, finish, needs, program, root};

/// Hosts `a` and `b`, joined by `e0`.
pub const TWO_HOSTS: &str = "host a b; wire a b e0 10.0.0.x/24";

pub(crate) fn script() -> String {
    root().join("tests/hosts.sh").display().to_string()
}

/// Has `command` run on host `a` of those that `setup` makes.
pub fn on_hosts(setup: &str, command: &Command) -> Command {
    needs("Namespaces");
    if setup.contains("slow_wire") {
        needs("Tun");
    }
    let mut inside = around(&["sh", &script(), "run", setup, "sh", &script(), "on", "a"], command);
    inside.env_remove(INTERFACES);
    inside
}

/// In a rank on such a host: runs one of the script's functions, and returns what it prints.
pub fn hosts_command(words: &[&str]) -> String {
    finish(program("sh").arg(script()).args(words)).ok().stdout
}
