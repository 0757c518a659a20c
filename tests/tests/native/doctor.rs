//! `estafet doctor`, and the explanation of paths.

use estafet::init;
use estafet_tests::{Ended, Job, Sandbox, TWO_HOSTS, around, conda, estafet, estafet_in, finish, on_hosts};

use crate::{barrier, say};

#[track_caller]
fn assert_finds(ended: &Ended, parts: &[&str]) {
    let words = Vec::from_iter(ended.stdout.split_whitespace()).join(" ");
    assert!(parts.iter().all(|part| words.contains(part)), "expected {parts:?} in:\n{}", ended.stdout);
}

#[test]
fn a_healthy_host_passes_and_its_mpis_are_listed() {
    let path = format!("{}:/usr/bin:/bin", conda("mpich/bin").display());
    let ended = finish(&mut on_hosts(TWO_HOSTS, estafet().arg("doctor").env("PATH", path))).quiet();
    let checks = ["RDMA devices", "memlock", "userfaultfd", "descriptors", "CMA", "ok interfaces", "e0 10.0.0.1/24"];
    assert_finds(&ended, &checks);
    assert_finds(
        &ended,
        &["ok MPI MPICH has run a job", "ok MPI Open MPI 4.1", "is built on ch4:ucx", "by sm", "by tcp"],
    );
}

#[test]
fn under_a_launcher_each_pair_of_hosts_is_measured_and_a_slow_one_stands_out() {
    let setup = "host a b c; wire a b e0 10.0.0.x/24; wire a c e1 10.0.1.x/24; wire b c e2 10.0.2.x/24
                 on b tc qdisc add dev e2 root tbf rate 200mbit burst 64k latency 1s";
    let mut job = estafet();
    job.args(["run", "-n", "6", "sh", "-c", "exec sh \"$0\" on $(echo aabbcc | cut -c $((ESTAFET_RANK + 1))) \"$@\""]);
    job.arg(estafet_tests::root().join("tests/hosts.sh")).arg(estafet().get_program()).arg("doctor");
    let ended = finish(&mut on_hosts(setup, &job)).quiet();
    assert_finds(
        &ended,
        &[
            "ok memlock on every host",
            "a (rank 0) and c (rank 4): tcp, ",
            "warning pair b (rank 2) and c (rank 4): tcp",
        ],
    );
    assert_eq!((ended.stdout.matches(" pair  ").count(), ended.stdout.matches("memlock").count()), (3, 1));
}

#[test]
fn each_finding_has_its_remedy() {
    let sandbox = Sandbox::create();
    std::fs::remove_dir_all(sandbox.path().join("lib")).unwrap();
    let mut doctor = estafet_in(sandbox.path());
    doctor.args(
        "doctor --mca btl_sm_single_copy_mechanism none --mca btl_tcp_if_include nosuch0 --mca blt sm".split(' '),
    );
    let ended = finish(&mut on_hosts(TWO_HOSTS, &around(&["prlimit", "--nofile=500"], &doctor))).failed(&[]);
    assert_finds(
        &ended,
        &[
            "the nearest is btl Remedy: correct",
            "a rank may have 500",
            "Remedy: raise `ulimit -Hn`",
            "leave none of the interfaces that are up",
            "holds no plug-in for Open MPI 4.1",
            "&& cargo xtask install --prefix",
            "Remedy: unset btl_sm_single_copy_mechanism",
            "ok transfer two ranks have swapped short and long messages by sm",
            "ERROR transfer by tcp",
        ],
    );
    let findings = ended.stdout.lines().filter(|line| line.starts_with("warning") || line.starts_with("ERROR"));
    assert_eq!(findings.count(), ended.stdout.matches("Remedy: ").count());
}

#[test]
fn in_strict_mode_a_warning_fails_the_check() {
    let doctor = |options: &str| {
        let mut command = estafet();
        command
            .env("PATH", "/nowhere")
            .args("doctor --json --mca btl self,sm".split(' '))
            .args(options.split_whitespace());
        let ended = finish(&mut command);
        (ended.status, serde_json::from_str::<serde_json::Value>(&ended.stdout).unwrap())
    };
    let (status, report) = doctor("");
    let mpi = report["findings"].as_array().unwrap().iter().find(|it| it["check"] == "MPI").unwrap();
    assert!(status == 0 && report["passed"] == true && mpi["verdict"] == "warning" && mpi["remedy"].is_string());
    let (status, report) = doctor("--strict");
    assert!(status == 1 && report["passed"] == false);
}

/// Field case 46.
#[test]
fn without_an_rdma_device_a_job_is_quiet_unless_it_requires_verbs_or_asks_why() {
    let body = || match init() {
        Ok(world) => barrier(&world),
        Err(error) => say(error),
    };
    let job = Job::of(3).on_hosts(TWO_HOSTS, "aab");
    job.clone().run(body).quiet();
    job.clone().mca("btl", "self,verbs").run(body).saying(&["btl asks for verbs, and this host has no RDMA device"]);
    let said = job.clone().mca("btl_base_verbose", "1").run(body).ok().saying(&[
        "on a) by sm (with",
        "on b) by tcp (at 10.0.0.2); not ofi: this host has no EFA",
        "not verbs: this host has no RDMA device; not sm: it is in another network namespace",
    ]);
    assert_eq!(said.stderr.lines().count(), 6, "{}", said.stderr);
    let hide = ["sh", "-c", "[ $ESTAFET_RANK = 1 ] && export ESTAFET_MCA_btl=^sm; exec \"$@\"", "sh"];
    let reasons = ["not sm: that rank lacks it", "not sm: the `btl` parameter leaves it out"];
    job.mca("btl_base_verbose", "1").around_rank(&hide).run(body).ok().saying(&reasons);
}

/// Field case 45.
#[test]
fn a_typo_and_a_retired_name_warn_once_a_job_and_a_bad_value_fails() {
    let body = || drop(init().unwrap());
    let job = Job::of(3).mca("btl_sm_egaer_limit", "8k").mca("btl_vader_single_copy_mechanism", "none");
    let said = job.mca("btl_openib_if_include", "mlx5_0").run(body).ok().stderr;
    for name in ["btl_sm_eager_limit", "btl_sm_single_copy_mechanism", "btl_verbs_if_include"] {
        assert_eq!(said.matches(&format!("is ignored; the nearest is {name}\n")).count(), 1, "{said}");
    }
    Job::of(3).mca("btl_sm_eager_limit", "lots").run(body).failed(&["btl_sm_eager_limit cannot be \"lots\""]);
    let listing = finish(estafet().args(["info", "sm_eager"]).env("ESTAFET_MCA_btl_sm_eager_limit", "8k")).quiet();
    assert!(listing.stdout.starts_with("btl_sm_eager_limit = 8k  (set by ESTAFET_MCA_btl_sm_eager_limit)"));
}
