//! A process that nobody has launched is a job of one rank.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use crate::{Launcher, Place};

#[derive(Default)]
pub struct Alone(Mutex<HashMap<String, Vec<u8>>>);

impl Launcher for Alone {
    fn name(&self) -> &str {
        "this process"
    }

    fn place(&self) -> Place {
        Place::new(std::process::id().to_string(), 0, 1)
    }

    fn put(&self, key: &str, value: &[u8], _: Duration) -> io::Result<()> {
        estafet_sys::lock(&self.0).insert(key.into(), value.into());
        Ok(())
    }

    fn fence(&self, _: Duration) -> io::Result<()> {
        Ok(())
    }

    fn get(&self, _: &str, _: usize, key: &str, _: Duration) -> io::Result<Vec<u8>> {
        estafet_sys::lock(&self.0).get(key).cloned().ok_or(io::ErrorKind::NotFound.into())
    }
}
