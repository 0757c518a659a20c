//! Jobs that were started separately.

use std::time::Duration;

use estafet::{ANY_SOURCE, ANY_TAG, Connection, Error, PeerErrorKind, Port, World, init, init_with};
use estafet_tests::launchers::{Launcher, script};
use estafet_tests::{Job, as_rank, conda, finish, noise, prefix};

use crate::{assert_lost, die, swap_with_all, until};

const PORT_FILE: &str = "/run/port";

fn is_server() -> bool {
    std::env::var("TEST_SIDE").unwrap() == "server"
}

/// At rank 0.
fn port(world: &World) -> Option<Port> {
    (world.rank() == 0).then(|| {
        if is_server() {
            std::fs::write("/run/draft", format!("{}\r\n", world.open_port().unwrap())).unwrap();
            std::fs::rename("/run/draft", PORT_FILE).unwrap();
        }
        until(|| std::fs::exists(PORT_FILE).unwrap());
        std::fs::read_to_string(PORT_FILE).unwrap().parse().unwrap()
    })
}

fn meet(world: &World, port: &Option<Port>) -> estafet::Result<Connection> {
    if is_server() { world.accept(port) } else { world.connect(port) }
}

/// A server of 3 ranks and a client of 2, each under its launcher.
fn both(server: &str, client: &str) -> String {
    format!("{server} -n 3 env TEST_SIDE=server \"$@\" & {client} -n 2 env TEST_SIDE=client \"$@\" && wait $!")
}

fn run() -> String {
    format!("{} run", prefix().join("bin/estafet").display())
}

#[test]
fn two_jobs_connect_a_hundred_times() {
    let rank = as_rank("", || {
        let world = init().unwrap();
        let port = port(&world);
        let rank = world.rank();
        for round in 0..100 {
            let other = meet(&world, &port).unwrap();
            assert_eq!((other.rank(), other.size() + other.remote_size()), (rank, 5));
            // Neither the world's messages, nor those left from an earlier connection, may be taken for these.
            let own = world.isend(rank, round, vec![0u8]).unwrap();
            let len = if round % 10 == 0 { 200_000 } else { 8 };
            let send = |to| other.isend(to, round, noise(rank + 10 * to, len)).unwrap();
            let sends: Vec<_> = (0..other.remote_size()).map(send).collect();
            for from in 0..other.remote_size() {
                let mut bytes = vec![0; len];
                assert_eq!(other.recv(from, ANY_TAG, &mut bytes).unwrap().tag, round);
                assert!(bytes == noise(from + 10 * rank, len));
            }
            for send in sends.into_iter().chain([own]) {
                drop(send.wait().unwrap());
            }
            if round == 99 {
                println!("{other:?}");
            }
            other.send(0, 1000, b"unread").unwrap();
            other.disconnect().unwrap();
            assert_eq!(world.recv(ANY_SOURCE, ANY_TAG, &mut [0u8]).unwrap().tag, round);
        }
    });
    let bin = conda("openmpi/bin").display().to_string();
    let prun = format!("{bin}/prun --allow-run-as-root --dvm-uri file:/run/uri --map-by :oversubscribe --bind-to none");
    let prte = format!("{bin}/prte --allow-run-as-root --report-uri /run/uri > /run/prte &");
    for (lines, have_one_server) in [
        (both(&run(), &run()), false),
        (both(&Launcher::hydra().0, &Launcher::open_mpi_4().0), false),
        (format!("{prte} until grep -qs ready /run/prte; do sleep 0.1; done; {}", both(&prun, &prun)), true),
    ] {
        let output = finish(&mut script(&lines, &rank)).quiet().stdout;
        assert_eq!(output.matches(&format!("shares_server: {have_one_server}")).count(), 5, "{output}");
    }
}

#[test]
fn every_rank_hears_why_nobody_came() {
    let job = Job::of(4).run(|| {
        let world = init().unwrap();
        let text = |result: estafet::Result<Connection>| result.unwrap_err().to_string();
        assert!(text(world.accept(None)).contains("rank 0 has no port"));
        assert!(matches!("estafet1:AAA".parse::<Port>(), Err(Error::Connect(why)) if why.contains("not a port")));
        swap_with_all(&world, 8);
    });
    job.quiet();
}

/// A knock that has been given up must not pass for the next one.
#[test]
fn a_job_that_is_late_or_dies_is_an_error_in_every_rank_of_the_other() {
    let rank = as_rank("", || {
        let world = init_with(&[("bootstrap_timeout", "4s")]).unwrap();
        let port = port(&world);
        let is_there = |name| until(|| std::fs::exists(name).unwrap());
        let fail = |words, name| {
            assert!(meet(&world, &port).unwrap_err().to_string().contains(words));
            std::fs::write(name, "").unwrap();
        };
        if is_server() {
            is_there("/run/knocked");
            fail("no job has connected in 4s", "/run/waited");
        } else {
            fail("has not accepted in 4s", "/run/knocked");
            is_there("/run/waited");
        }
        let other = meet(&world, &port).unwrap();
        if !is_server() {
            std::thread::sleep(Duration::from_millis(500));
            die();
        }
        let error = other.disconnect().unwrap_err();
        if world.rank() == 0 {
            assert_lost::<()>(Err(error), 0, PeerErrorKind::Died);
        } else {
            assert!(error.to_string().contains("rank 0 (pid "));
        }
    });
    finish(&mut script(&both(&run(), &run()).replace(" && wait", "; wait"), &rank)).ok();
}
