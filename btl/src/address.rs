//! Who an endpoint is, and where.

use std::{fmt, io};

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Raised whenever anything that ranks exchange changes its layout or meaning.
pub const WIRE_VERSION: u16 = 2;
/// Real addresses take a few hundred bytes.
const LONGEST_ADDRESS: usize = 64 << 10;

/// An endpoint's secret. Knowing it proves membership of the job, so it travels only in addresses.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token(pub [u8; 16]);

impl Token {
    /// Draws one from the kernel.
    pub fn random() -> io::Result<Self> {
        let mut bytes = [0; 16];
        // A request this short is never cut short.
        rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
        Ok(Self(bytes))
    }

    /// Some of its bits, for whoever needs a random number.
    #[doc(hidden)]
    pub fn word(self) -> u64 {
        u128::from_ne_bytes(self.0) as u64
    }

    /// Hides it from all who do not know `key`, or reveals it again. `owner` is its public name.
    #[doc(hidden)]
    pub fn masked(self, key: &Token, owner: Identity) -> Self {
        let pad = Sha256::new_with_prefix("estafet mask").chain_update(key.0).chain_update(owner.0).finalize();
        Self(std::array::from_fn(|i| self.0[i] ^ pad[i]))
    }

    /// The public name of its holder.
    pub fn identity(&self) -> Identity {
        let digest = Sha256::new_with_prefix("estafet identity").chain_update(self.0).finalize();
        Identity(std::array::from_fn(|i| digest[i]))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Token(of {})", self.identity())
    }
}

/// An endpoint's public name, unique across jobs. Identities are totally ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Identity([u8; 16]);

impl Identity {
    /// Some of its bits, enough to tell it from any other by accident.
    #[doc(hidden)]
    pub fn word(self) -> u64 {
        u128::from_ne_bytes(self.0) as u64
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// What an endpoint publishes through its launcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    /// Its secret.
    pub token: Token,
    /// What messages call it, such as "rank 3 (pid 4711 on node7)".
    pub name: String,
    /// The same for all endpoints under one kernel, whatever their containers call it.
    pub host: String,
    /// Its network namespace on that host.
    pub network: u64,
    entries: Vec<(String, Vec<u8>)>,
}

/// Why bytes are not an [`Address`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    /// It comes from another release.
    #[error("it speaks wire version {0} and this rank speaks {WIRE_VERSION}; load the same Estafet on every host")]
    Version(u16),
    /// It was damaged on the way.
    #[error("its published address is damaged; check that every rank runs Estafet under one launcher")]
    Damaged,
}

impl Address {
    /// An address that offers no transport yet.
    pub fn new(token: Token, name: impl Into<String>) -> Self {
        Self { token, name: name.into(), host: String::new(), network: 0, entries: Vec::new() }
    }

    /// The same for a new endpoint on this host.
    pub fn local(name: impl Into<String>) -> io::Result<Self> {
        // Without /proc all hosts look alike, and only an attempt to connect tells them apart.
        let host = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let network = rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.st_ino);
        Ok(Self { host, network, ..Self::new(Token::random()?, name) })
    }

    /// Whether both are in one network namespace, and so share loopback and abstract sockets.
    pub fn is_beside(&self, other: &Self) -> bool {
        self.host == other.host && self.network == other.network
    }

    /// Adds what the part called `owner` has to say to its counterparts.
    pub fn add_entry(&mut self, owner: &str, entry: Vec<u8>) {
        self.entries.push((owner.into(), entry));
    }

    /// What `owner` added.
    pub fn entry(&self, owner: &str) -> Option<&[u8]> {
        self.entries.iter().find(|(name, _)| name == owner).map(|(_, entry)| &entry[..])
    }

    /// The same endpoint with no entry but that of `owner`, if there is one, which is now called `name`.
    #[doc(hidden)]
    pub fn with_only(&self, owner: &str, name: &str) -> Self {
        Self { entries: Vec::from_iter(self.entry(owner).map(|entry| (name.into(), entry.into()))), ..self.clone() }
    }

    /// The form to publish. It starts with the wire version, in every release.
    #[doc(hidden)]
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_extend(self, WIRE_VERSION.to_le_bytes().to_vec()).expect("a vector takes any address")
    }

    /// Reads what a peer published.
    #[doc(hidden)]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, AddressError> {
        let (version, body) = bytes.split_first_chunk().ok_or(AddressError::Damaged)?;
        match u16::from_le_bytes(*version) {
            WIRE_VERSION if body.len() > LONGEST_ADDRESS => Err(AddressError::Damaged),
            WIRE_VERSION => postcard::from_bytes(body).map_err(|_| AddressError::Damaged),
            other => Err(AddressError::Version(other)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_the_trip_and_damage_is_named() {
        let mut address = Address::new(Token::random().unwrap(), "rank 0");
        address.add_entry("sm", vec![1, 2, 3]);
        let mut bytes = address.to_bytes();
        assert_eq!(Address::from_bytes(&bytes), Ok(address));
        for len in 0..bytes.len() {
            assert_eq!(Address::from_bytes(&bytes[..len]), Err(AddressError::Damaged));
        }
        bytes[0] = 9;
        let message = Address::from_bytes(&bytes).unwrap_err().to_string();
        assert!(message.contains("version 9") && message.contains("speaks 2"), "{message}");
    }
}
