//! TCP, on loopback and between hosts.

use estafet_tests::{TWO_HOSTS, compile, finish, mpirun, mpirun_across, root};

#[test]
fn two_hosts_mix_shared_memory_and_tcp_with_no_flags() {
    let scratch = tempfile::tempdir().unwrap();
    let run = |ranks_each, program, case| {
        let mut command = mpirun_across(TWO_HOSTS, ranks_each);
        finish(command.args(["--mca", "osc", "pt2pt"]).arg(compile(program, scratch.path())).arg(case))
    };
    run(2, "jobs", "cold_alltoall").quiet().carried_by_estafet(4);
    run(1, "jobs", "early_finalize").carried_by_estafet(2);
    run(1, "waits", "one_sided").quiet().carried_by_estafet(2);
}

/// Half of all packets between the hosts are held up, by a random time. Set `COLD_STARTS` for more than one.
#[test]
fn sixty_four_ranks_on_two_hosts_make_a_cold_start_through_random_delays() {
    let scratch = tempfile::tempdir().unwrap();
    let jobs = compile("jobs", scratch.path());
    let starts = std::env::var("COLD_STARTS").map_or(1, |starts| starts.parse::<usize>().unwrap().div_ceil(4));
    for case in ["cold_gather", "cold_alltoall"].repeat(starts) {
        let mut command = mpirun_across("host a b; slow_wire 0+1 a b e0 10.0.0.x/24", 32);
        command.args(["--mca", "pml_estafet_btl", "self,tcp"]);
        command.args(["--mca", "coll_tuned_use_dynamic_rules", "1", "--mca", "coll_tuned_gather_algorithm", "3"]);
        let job = finish(command.arg(&jobs).arg(case)).quiet_but_for_delays().carried_by_estafet(64);
        assert!(job.counters("links").iter().all(|&links| links >= 63));
    }
}

#[test]
fn a_cut_link_reaches_the_error_handler() {
    let scratch = tempfile::tempdir().unwrap();
    // The launcher's own traffic goes on.
    let cut = format!(
        "sh {} filter a 'tcp sport 5000 drop; add rule inet rig in tcp dport 5000 drop'",
        root().join("tests/hosts.sh").display()
    );
    let mut command = mpirun_across(TWO_HOSTS, 1);
    command.env("TEST_CUT", cut).args([
        "--mca",
        "pml_estafet_btl_tcp_timeout",
        "2s",
        "--mca",
        "pml_estafet_btl_tcp_port_min_v4",
        "5000",
    ]);
    let job = finish(command.arg(compile("jobs", scratch.path())).arg("cut"));
    assert!(job.status == 42 && job.stdout.contains(" on b) is cut off: TCP to 10.0.0.2:"), "{job:?}");
}

#[test]
fn the_hosts_network_settings_hold_even_where_its_own_tcp_is_off() {
    let scratch = tempfile::tempdir().unwrap();
    let jobs = compile("jobs", scratch.path());
    let setup = format!("{TWO_HOSTS}; wire a b e1 10.0.1.x/24; filter a 'iifname e1 drop'");
    for btl in ["self,tcp", "self"] {
        let mut command = mpirun_across(&setup, 1);
        command.args([
            "--mca",
            "btl",
            btl,
            "--mca",
            "oob_tcp_if_include",
            "e0",
            "--mca",
            "pml_estafet_btl_tcp_timeout",
            "2s",
        ]);
        command.args([
            "--mca",
            "btl_tcp_if_include",
            "e1",
            "--mca",
            "btl_tcp_port_min_v4",
            "7000",
            "--mca",
            "btl_tcp_port_range_v4",
            "9",
        ]);
        finish(command.arg(&jobs).arg("ring")).failed(&["cannot be reached: by TCP, 10.0.1.", ":700", ": no answer; "]);
    }
}

#[test]
fn either_spelling_of_preconnection_makes_every_link() {
    let scratch = tempfile::tempdir().unwrap();
    let jobs = compile("jobs", scratch.path());
    for (name, links) in [("mpi_preconnect_all", 5), ("pml_estafet_mpi_preconnect_all", 5), ("mpi_param_check", 0)] {
        let job =
            finish(mpirun(5).args(["--mca", "pml_estafet_btl", "tcp", "--mca", name, "1"]).arg(&jobs).arg("nothing"));
        assert_eq!(job.ok().counters("links"), [links; 5]);
    }
}

#[test]
fn a_burst_arrives_while_its_sender_computes_on_the_same_core() {
    let scratch = tempfile::tempdir().unwrap();
    let mut command = mpirun(2);
    command.current_dir(scratch.path()).args(["--mca", "pml_estafet_btl", "tcp", "taskset", "-c", "0"]);
    finish(command.arg(compile("jobs", scratch.path())).arg("burst")).quiet().carried_by_estafet(2);
}
