//! Field case 47: a store that returns its first value, whatever it is asked for.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use estafet_bootstrap::{Job, Key, LONGEST_VALUE, Launcher, PARAMS, Place};
use estafet_mca::Settings;

const PML: Key = Key { name: "pml", kind: "text", version: 1 };

#[derive(Default)]
struct Drifted(OnceLock<Vec<u8>>);

impl Launcher for Drifted {
    fn name(&self) -> &str {
        "the store"
    }

    fn place(&self) -> Place {
        Place::new("job", 3, 8)
    }

    fn put(&self, _: &str, value: &[u8], _: Duration) -> io::Result<()> {
        self.0.get_or_init(|| value.into());
        Ok(())
    }

    fn fence(&self, _: Duration) -> io::Result<()> {
        Ok(())
    }

    fn get(&self, _: &str, _: usize, _: &str, _: Duration) -> io::Result<Vec<u8>> {
        Ok(self.0.wait().clone())
    }
}

fn job() -> Job {
    Job::join(&Settings::load(PARAMS, &Default::default()).unwrap(), Some(Box::new(Drifted::default()))).unwrap()
}

#[test]
fn a_wrong_key_type_owner_or_version_is_named_with_what_was_asked_for() {
    for (first, rank, words) in [
        (Key { name: "tcp", ..PML }, 3, r#"asked for "pml" of rank 3, and returned "tcp" of rank 3, of type "text""#),
        (Key { kind: "address", ..PML }, 3, r#"and returned "pml" of rank 3, of type "address""#),
        (PML, 5, r#"asked for "pml" of rank 5, and returned "pml" of rank 3"#),
        (Key { version: 2, ..PML }, 3, r#""pml" of rank 3 has version 2, and this rank has version 1"#),
    ] {
        let job = job();
        job.put(first, b"10.0.0.1").unwrap();
        job.put(PML, b"estafet").unwrap();
        let error = job.get("job", rank, PML).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn an_oversized_value_is_refused() {
    let error = job().put(PML, &vec![0; LONGEST_VALUE]).unwrap_err().to_string();
    assert!(error.contains("\"pml\" takes 327") && error.contains("the limit is 32768"), "{error}");
}
