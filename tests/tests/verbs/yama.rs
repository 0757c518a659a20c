//! CMA under Yama, which is here because only the guest's kernel can be given another scope.

use std::io::ErrorKind;

use estafet::init;
use estafet_tests::ranks::{barrier, swap_with_all, until};
use estafet_tests::{finish, program, start};

use crate::{SANDBOX, job, shell};

#[test]
fn ranks_behind_wrappers_copy_from_each_other_and_no_other_process_can() {
    let mut command = job(2).mca("btl", "self,sm").mca("pml_rendezvous", "get");
    command = command.around_rank(&["sh", "-c", "\"$@\"; exit", "sh"]);
    let mut command = command.command(|| {
        let world = init().unwrap();
        swap_with_all(&world, 1 << 20);
        assert_eq!(world.counters().copy_bytes, 0);
        println!("pid {}", std::process::id());
        until(|| std::fs::metadata("examined").map_err(|error| error.kind()).err() != Some(ErrorKind::NotFound));
        barrier(&world);
    });
    shell("echo 1 > /proc/sys/kernel/yama/ptrace_scope");
    let mut running = start(&mut command);
    running.await_output("pid ", 2);
    let pid = running.output_so_far().split("pid ").nth(1).unwrap().lines().next().unwrap().to_owned();
    let attach = finish(&mut SANDBOX.unprivileged(program("head").args(["-c0", &format!("/proc/{pid}/mem")])));
    std::fs::write(SANDBOX.path().join("examined"), "").unwrap();
    running.finish().quiet();
    shell("echo 0 > /proc/sys/kernel/yama/ptrace_scope");
    attach.failed(&["Permission denied"]);
}
