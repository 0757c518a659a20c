//! RDMA within one address space, with every key and bound checked.

use std::collections::HashMap;

use crate::{Exposed, Rdma, RemoteKey};

/// Registered memory. No key is used twice.
#[derive(Default)]
pub(crate) struct Registry {
    regions: HashMap<u64, Exposed>,
    serial: u64,
}

impl Registry {
    pub fn register(&mut self, memory: Exposed) -> RemoteKey {
        self.serial += 1;
        self.regions.insert(self.serial, memory);
        RemoteKey { address: 0, key: self.serial }
    }

    pub fn deregister(&mut self, key: RemoteKey) {
        self.regions.remove(&key.key).expect("only a live registration is ended");
    }

    #[cfg(any(test, feature = "testing"))]
    pub fn len(&self) -> usize {
        self.regions.len()
    }

    /// Moves the bytes, unless the key does not allow that.
    pub fn perform(&self, operation: Rdma) -> Option<()> {
        let (Rdma::Get(_, remote) | Rdma::Put(_, remote)) = operation;
        let start = usize::try_from(remote.address).ok()?;
        match (operation, self.regions.get(&remote.key)?) {
            (Rdma::Get(into, _), Exposed::Readable(from)) => {
                into.write(0, from.bytes().get(start..)?.get(..into.capacity())?);
            }
            (Rdma::Put(from, _), Exposed::Writable(into))
                if from.bytes().len() <= into.capacity().checked_sub(start)? =>
            {
                into.write(start, from.bytes());
            }
            _ => return None,
        }
        Some(())
    }
}
