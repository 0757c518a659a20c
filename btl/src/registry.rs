//! RDMA in software, with every key and bound checked.

use std::collections::HashMap;

use crate::{Exposed, Rdma, RegionMut, RemoteKey};

/// Registered memory. No key is used twice.
#[derive(Default)]
pub struct Registry {
    regions: HashMap<u64, Exposed>,
    serial: u64,
}

impl Registry {
    /// Makes a key to `memory`.
    pub fn register(&mut self, memory: Exposed) -> RemoteKey {
        self.serial += 1;
        self.regions.insert(self.serial, memory);
        RemoteKey { address: 0, key: self.serial }
    }

    /// Ends the validity of `key`.
    pub fn deregister(&mut self, key: RemoteKey) {
        self.regions.remove(&key.key).expect("only a live registration is ended");
    }

    #[cfg(any(test, feature = "testing"))]
    pub(crate) fn len(&self) -> usize {
        self.regions.len()
    }

    /// The `len` bytes at `at`, if the key allows writing them.
    pub fn writable(&self, at: RemoteKey, len: usize) -> Option<RegionMut> {
        let (Exposed::Writable(into), start) = (self.regions.get(&at.key)?, usize::try_from(at.address).ok()?) else {
            return None;
        };
        (len <= into.capacity().checked_sub(start)?).then(|| into.part(start..start + len))
    }

    /// Moves the bytes, unless the key does not allow that.
    pub(crate) fn perform(&self, operation: Rdma) -> Option<()> {
        match operation {
            Rdma::Get(into, at) => {
                let Exposed::Readable(from) = self.regions.get(&at.key)? else { return None };
                into.write(0, from.bytes().get(usize::try_from(at.address).ok()?..)?.get(..into.capacity())?);
            }
            Rdma::Put(from, at) => self.writable(at, from.bytes().len())?.write(0, from.bytes()),
        }
        Some(())
    }
}
