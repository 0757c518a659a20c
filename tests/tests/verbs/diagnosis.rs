//! `estafet doctor` and `estafet stuck`, where there is a device, and more than one user.

use estafet::init;
use estafet_tests::ranks::{await_signal, barrier};
use estafet_tests::{around, estafet_in, finish, program, start};

use crate::{SANDBOX, STOCK_LIMIT, job};

/// Prints all that comes from the abstract socket of that name.
const CALL: &str =
    r"socket(S, AF_UNIX, SOCK_STREAM, 0); connect(S, pack_sockaddr_un(qq(\0$ARGV[0]))) or die; print <S>";

/// An MPI's job would take most of its time here.
pub fn doctor_without_mpis(arguments: &[&str]) -> std::process::Command {
    around(&["env", "PATH=/none"], estafet_in(SANDBOX.path()).arg("doctor").args(arguments))
}

#[test]
fn the_doctor_finds_the_device_and_the_stock_limit() {
    let doctor = around(&STOCK_LIMIT, &doctor_without_mpis(&["--mca", "btl", "verbs"]));
    let said = finish(&mut SANDBOX.unprivileged(&doctor)).quiet().stdout;
    let parts =
        ["verbs works from rxe0", "may pin 8192 KiB, so", "`ulimit -l`", "registrations are cached", "by verbs"];
    assert!(parts.iter().all(|part| said.contains(part)), "{said}");
}

#[test]
fn a_rank_tells_its_own_user_what_it_pins_and_another_user_nothing() {
    let mut job = start(&mut job(2).command(|| {
        let world = init().unwrap();
        barrier(&world);
        println!("ready");
        await_signal(&world, 1 - world.rank());
    }));
    job.await_output("ready", 2);
    let mut stuck = estafet_in(SANDBOX.path());
    let mut caller = program("perl");
    let said = finish(&mut SANDBOX.unprivileged(stuck.arg("stuck"))).quiet().stdout;
    assert!(said.contains("links: verbs to") && said.contains(" pinned"), "{said}");
    finish(&mut stuck).failed(&["found no rank"]);

    let table = std::fs::read_to_string("/proc/net/unix").unwrap();
    let name = table.split_whitespace().find(|word| word.starts_with("@estafet-report-")).unwrap();
    caller.args(["-MSocket", "-e", CALL, &name[1..]]);
    assert!(finish(&mut SANDBOX.unprivileged(&caller)).ok().stdout.contains("\"operations\""));
    assert_eq!(finish(&mut caller).ok().stdout, "");
}
