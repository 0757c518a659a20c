//! Holding ranks for a debugger.

use std::time::Duration;

use estafet::init;
use estafet_tests::{Job, case, finish, start, under_gdb};
use rustix::process::Signal;

use crate::swap_with_all;

#[test]
fn held_ranks_are_listed_and_go_on_when_they_are_released() {
    let job = Job::of(3).option("--hold").around_job(&["sh", "-c", "exec \"$@\" 2>&1", "sh"]);
    let mut command = job.command(|| {
        println!("before");
        std::thread::sleep(Duration::from_millis(if case() == "late" { 500 } else { 0 }));
        let world = init().unwrap();
        println!("after rank {} (pid {})", world.rank(), std::process::id());
        swap_with_all(&world, 8);
    });
    let mut held = start(&mut command);
    held.await_output("release them with `kill -USR1 ", 1);
    std::thread::sleep(Duration::from_millis(500));
    assert!(!held.output_so_far().contains("after"));
    held.signal(Signal::USR1);
    let output = held.finish().ok().stdout;
    let ranks: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("after ")).collect();
    assert!(ranks.len() == 3 && ranks.iter().all(|rank| output.contains(&format!("{rank}: held"))), "{output}");

    // The release may come before any rank is there to hear it.
    let mut early = start(&mut Job::of(2).option("--hold").case("late").command(|| {}));
    early.await_output("before", 1);
    early.signal(Signal::USR1);
    early.finish().ok();
}

#[test]
fn gdb_stops_at_the_mpir_breakpoint_with_a_true_table_and_the_job_then_finishes() {
    let job = Job::of(3).command(|| {
        let world = init().unwrap();
        swap_with_all(&world, 8);
        let host = rustix::system::uname();
        let program = std::env::current_exe().unwrap();
        let place = format!("{} {} {}", host.nodename().to_string_lossy(), program.display(), std::process::id());
        println!("\nrank {} is {place}", world.rank());
    });
    let output = finish(&mut under_gdb(&job)).ok().stdout;
    let (stopped, continued) = output.split_once("continuing").unwrap();
    let table: Vec<_> = stopped.lines().filter_map(|line| line.strip_prefix("table: ")).collect();
    assert!(table.len() == 3 && stopped.contains("state 1") && !stopped.contains("\nrank "), "{output}");
    assert!(table.iter().all(|entry| continued.contains(entry)) && continued.contains("exited normally"), "{output}");
}
