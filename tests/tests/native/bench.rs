//! `estafet bench`.

use std::fs;
use std::path::Path;

use estafet_tests::{Ended, TWO_HOSTS, estafet, finish, on_hosts, root};

fn bench(directory: &Path, words: &str) -> Ended {
    finish(estafet().current_dir(directory).arg("bench").args(words.split(' ')))
}

/// Each table's benchmark and number of ranks, and the words of its titles and rows.
fn tables(text: &str) -> Vec<(String, Vec<Vec<&str>>)> {
    let table = |text| {
        let words: Vec<_> = str::split_whitespace(text).collect();
        let rows = text.lines().skip(1).filter(|line| line.starts_with(' '));
        (format!("{} {}", words[0], words[4]), rows.map(|row| row.split_whitespace().collect()).collect())
    };
    text.split("# Benchmarking ").skip(1).map(table).collect()
}

#[test]
fn with_no_argument_every_benchmark_runs_with_imbs_columns() {
    let text = finish(estafet().arg("bench")).quiet().stdout;
    let tables = tables(&text);
    let rows = |name: &str| &tables.iter().find(|(title, _)| *title == format!("{name} 2")).expect(name).1;
    for (names, titles, count) in [
        ("PingPong PingPing", "#bytes #repetitions t[usec] Mbytes/sec", 24),
        ("Sendrecv Exchange", "#bytes #repetitions t_min[usec] t_max[usec] t_avg[usec] Mbytes/sec", 24),
        ("Uniband Biband", "#bytes #repetitions Mbytes/sec Msg/sec", 24),
        ("Bcast Gather Scatter Allgather Alltoall", "#bytes #repetitions t_min[usec] t_max[usec] t_avg[usec]", 24),
        ("Reduce Allreduce", "#bytes #repetitions t_min[usec] t_max[usec] t_avg[usec]", 22),
        ("Barrier", "#repetitions t_min[usec] t_max[usec] t_avg[usec]", 1),
        ("MessageRate", "#bytes #repetitions Mbytes/sec Msg/sec", 12),
        ("PostedDepth UnexpectedDepth", "#depth #repetitions t[usec]", 6),
        ("FirstMessage", "#bytes #repetitions t[usec]", 1),
    ] {
        for rows in names.split(' ').map(rows) {
            assert_eq!((&rows[0].join(" ")[..], rows.len() - 1), (titles, count));
            assert!(rows[1..].iter().flatten().all(|cell| cell.parse::<f64>().unwrap().is_finite()));
        }
    }
    assert_eq!(rows("PingPong")[24][0], "4194304");
}

#[test]
fn every_pattern_passes_the_check_on_any_number_of_ranks_with_imbs_flags() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("lengths"), "\u{feff}0\r\n\r\n 100 \r\n70k\r\n").unwrap();
    let text = bench(
        scratch.path(),
        "-n 5 -npmin 1 -msglen lengths -iter 6,2,1 -time 5 -off_cache 0.1,64 --check --percentiles",
    );
    let text = text.quiet().stdout;
    let tables = tables(&text);
    let titles: Vec<_> = tables.iter().map(|(title, _)| &title[..]).collect();
    assert_eq!(titles[..6], ["FirstMessage 5", "PingPong 2", "PingPing 2", "Sendrecv 2", "Sendrecv 4", "Sendrecv 5"]);
    assert_eq!(tables[1].1[1..].iter().map(|row| row[0]).collect::<Vec<_>>(), ["0", "100", "71680"]);
    for (_, rows) in &tables {
        assert!(rows[0].ends_with(&["p50[usec]", "p90[usec]", "p99[usec]", "defects"]));
        assert!(rows[1..].iter().all(|row| row.len() == rows[0].len() && row.ends_with(&["0.00"])));
    }
}

#[test]
fn the_one_sided_benchmarks_pass_the_check() {
    for btl in ["sm", "tcp"] {
        let text = bench(root(), &format!("--rma -n 3 -msglog 15:16 -iter 5 --check --mca btl {btl}")).quiet().stdout;
        let tables = tables(&text);
        assert_eq!((tables.len(), &tables[0].0[..], &tables[11].0[..]), (12, "Unidir_put 2", "Compare_and_swap 2"));
        assert!(tables.iter().all(|(_, rows)| rows.len() > 1 && rows[1..].iter().all(|row| row.ends_with(&["0.00"]))));
    }
}

#[test]
fn a_sweep_gives_each_value_its_own_jobs_and_its_results_open_again() {
    let scratch = tempfile::tempdir().unwrap();
    let words =
        "pingpong -msglog 3:4 -iter 5 --mca pml_show_counters 1 --mca btl_sm_eager_limit 1k --rounds 2 --json a.json";
    let swept = bench(scratch.path(), &format!("{words} --sweep btl_sm_eager_limit 0 64k")).ok();
    let by_rendezvous: Vec<_> = swept.counters("rendezvous_sends").iter().map(|&sends| sends > 0).collect();
    assert_eq!(by_rendezvous, [true, true, false, false].repeat(2));
    assert!(swept.stdout.contains("[2] btl_sm_eager_limit=64k") && tables(&swept.stdout)[0].1.len() == 4);
    assert_eq!(bench(scratch.path(), "--compare a.json").quiet().stdout, swept.stdout);
    assert!(fs::read_to_string(scratch.path().join("a.json")).unwrap().contains("\"btl_sm_eager_limit\": \"0\""));
    bench(scratch.path(), "--sweep btl_sm_eager_limt 0 1").failed(&["btl_sm_eager_limit"]);
    bench(scratch.path(), "--sweep btl_sm_eager_limit 0 plenty").failed(&["cannot be \"plenty\""]);
}

#[test]
fn a_sweep_of_two_parameters_runs_between_hosts_and_ends_in_a_parameter_file() {
    let scratch = tempfile::tempdir().unwrap();
    let place = "exec sh \"$0\" on $(echo ab | cut -c $((ESTAFET_RANK + 1))) \"$@\"";
    let words = "bench pingpong -msglog 3:4 -iter 5 --mca pml_show_counters 1 --rounds 3 --json - --save-best best.conf \
                 --sweep btl_tcp_eager_limit 0 64k --sweep pml_peer_credit 1m";
    let mut job = estafet();
    job.args(["run", "-n", "2", "sh", "-c", place]).arg(root().join("tests/hosts.sh")).arg(estafet().get_program());
    let swept = finish(on_hosts(TWO_HOSTS, job.args(words.split_whitespace())).current_dir(scratch.path())).ok();
    let saved: serde_json::Value = serde_json::from_str(&swept.stdout).unwrap();
    assert_eq!(saved["runs"][1]["label"], "btl_tcp_eager_limit=0 pml_peer_credit=1m");
    assert!(swept.stderr.contains("# btl_tcp_eager_limit differs: [1] "), "{}", swept.stderr);
    assert_eq!(swept.counters("rendezvous_sends").iter().filter(|&&sends| sends > 0).count(), 2 * 3);
    let best = scratch.path().join("best.conf");
    assert!(fs::read_to_string(&best).unwrap().starts_with("# "));
    finish(estafet().args(["info", "--mca", "mca_base_param_files"]).arg(best)).quiet();
}

#[test]
fn results_go_to_standard_output_and_an_unwritable_path_is_refused_before_the_run() {
    let scratch = tempfile::tempdir().unwrap();
    let ended = bench(scratch.path(), "pingpong -msglog 1 -iter 5 --json -").ok().saying(&["Benchmarking PingPong"]);
    assert_eq!(serde_json::from_str::<serde_json::Value>(&ended.stdout).unwrap()["format"], 1);
    assert_eq!(
        bench(scratch.path(), "--csv a.csv --json nowhere/a.json").failed(&["cannot write nowhere/a.json"]).stdout,
        ""
    );
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

#[test]
fn results_of_the_first_format_compare_with_new_ones_and_their_text_stays_text() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path();
    let read = |name| fs::read_to_string(scratch.path().join(name)).unwrap();
    let old = fs::read_to_string(root().join("tests/data/results-1.json")).unwrap();
    fs::write(path.join("old.json"), format!("\u{feff}{}", old.replace('\n', "\r\n"))).unwrap();
    bench(path, "PingPong -msglog 1 -iter 5 --json new.json").quiet();
    let text = bench(path, "--compare old.json new.json --csv both.csv --svg both.svg").quiet().stdout;
    let rows = &tables(&text)[0].1;
    assert!(text.contains("[2] new ") && rows[1][1] == "-" && rows[2][1..3] == ["1000.000", "±10%"], "{text}");
    fs::write(path.join("slow.json"), old.replace("0.001", "0.002")).unwrap();
    let starred = bench(path, "--compare old.json slow.json").quiet().stdout;
    assert_eq!(tables(&starred)[0].1[2][1..], ["0.001", "±", "0%", "*", "0.002", "±", "0%", "0.50x"]);
    assert!(read("both.csv").contains("\n'=1+1 <b>&,PingPong,2,2,10,0.5,0.001,0.75,0.0,1.0,2.0,3.0,0\n"));
    assert!(read("both.svg").contains("=1+1 &lt;b&gt;&amp;") && read("both.svg").contains("PingPong, 2 ranks"));

    fs::write(path.join("later.json"), r#"{"format": 2, "runs": 7}"#).unwrap();
    bench(path, "--compare later.json").failed(&["later.json has format 2"]);
    bench(path, "--compare both.csv").failed(&["both.csv does not hold results"]);
    bench(path, "-multi 1").failed(&["'--multi'"]);
    bench(path, "-msglen both.csv").failed(&["both.csv:1: this is not a length"]);
}
