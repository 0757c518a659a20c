//! An address in 64 bytes, for a host that has no room for more. It offers shared memory, and is a ticket for the
//! whole address, which its endpoint hands out over TCP.

use estafet_btl::{Address, AddressError, Identity, Token, WIRE_VERSION};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::engine::{cpus_of, set_cpus};
use crate::registry::{expand_entries, shrink_entries};

/// Pids have 22 bits.
type Number = [u8; 3];
const NO_RANK: Number = [0xff; 3];

/// All but the transports' entries. Arrays of bytes keep its length fixed.
#[derive(Serialize, Deserialize)]
struct Head {
    version: u8,
    token: Token,
    /// A digest.
    host: [u8; 6],
    network: [u8; 4],
    pid: Number,
    rank: Number,
    /// The first, and how many. It is taken for a run of them, which is near enough to tell oversubscription.
    cpus: ([u8; 2], u8),
}

fn digest(host: &str) -> [u8; 6] {
    let digest = Sha256::digest(host);
    std::array::from_fn(|at| digest[at])
}

fn narrow(number: usize) -> Number {
    let [a, b, c, ..] = number.min(0xff_ffff).to_le_bytes();
    [a, b, c]
}

fn widen([a, b, c]: Number) -> usize {
    u32::from_le_bytes([a, b, c, 0]) as usize
}

/// An [`Address`], less what does not fit. It holds the same secret.
#[derive(Clone, Copy)]
pub struct CompactAddress([u8; Self::LEN]);

impl CompactAddress {
    /// In bytes.
    pub const LEN: usize = 64;

    /// What messages call an endpoint that has this `rank`, if its launcher has told.
    pub fn role(rank: Option<usize>) -> String {
        rank.map_or("an endpoint".into(), |rank| format!("rank {rank}"))
    }

    /// That of this process's endpoint at `own`.
    pub fn new(own: &Address, rank: Option<usize>) -> Self {
        let cpus = cpus_of(own);
        let head = Head {
            version: WIRE_VERSION as u8,
            token: own.token,
            host: digest(&own.host),
            network: (own.network as u32).to_le_bytes(),
            pid: narrow(std::process::id() as usize),
            rank: rank.map_or(NO_RANK, narrow),
            cpus: ((cpus.iter().next().unwrap_or(0) as u16).to_le_bytes(), cpus.iter().take(255).count() as u8),
        };
        let mut bytes = [0; Self::LEN];
        let len = postcard::to_slice(&head, &mut bytes).expect("a head has 36 bytes").len();
        shrink_entries(own, &mut bytes[len..]);
        Self(bytes)
    }

    /// Reads what a peer has published.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Result<Self, AddressError> {
        match postcard::from_bytes::<Head>(&bytes) {
            _ if bytes[0] != 0 && u16::from(bytes[0]) != WIRE_VERSION => Err(AddressError::Version(bytes[0].into())),
            Ok(Head { version: 1.., .. }) => Ok(Self(bytes)),
            _ => Err(AddressError::Damaged),
        }
    }

    /// The form to publish.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn parts(&self) -> (Head, &[u8]) {
        postcard::take_from_bytes(&self.0).expect("it has been checked")
    }

    /// The public name of its endpoint.
    pub fn identity(&self) -> Identity {
        self.parts().0.token.identity()
    }

    /// The whole address, as the endpoint at `own` sees it.
    pub fn expand(&self, own: &Address) -> Address {
        let (Head { token, host, network, pid, rank, cpus: (first, count), .. }, rest) = self.parts();
        let mut address = Address::new(token, "");
        address.host = if host == digest(&own.host) { own.host.clone() } else { format!("{host:x?}") };
        address.network = u32::from_le_bytes(network).into();
        let first = usize::from(u16::from_le_bytes(first));
        set_cpus(&mut address, &(first..first + usize::from(count)).collect());
        let place = match expand_entries(rest, widen(pid) as u32, &mut address) {
            _ if address.is_beside(own) => "on this host".into(),
            Some(ip) => format!("at {ip}"),
            None => "on another host".into(),
        };
        address.name = format!("{} (pid {} {place})", Self::role((rank != NO_RANK).then(|| widen(rank))), widen(pid));
        address
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_token_the_place_and_the_cpus_and_names_what_is_wrong() {
        let mut own = Address::local("own").unwrap();
        set_cpus(&mut own, &(2000..2002).collect());
        estafet_btl_sm::Location { pid: std::process::id(), descriptor: 300 }.add_to(&mut own);
        let CompactAddress(mut bytes) = CompactAddress::new(&own, Some(70_000));
        let back = CompactAddress::from_bytes(bytes).unwrap().expand(&own);
        assert_eq!(back.name, format!("rank 70000 (pid {} on this host)", std::process::id()));
        assert_eq!(back.token, own.token);
        assert!(back.is_beside(&own) && ["cpus", "sm"].iter().all(|name| back.entry(name) == own.entry(name)));
        assert!(!CompactAddress(bytes).expand(&Address::new(own.token, "far")).is_beside(&own));
        bytes[0] = 9;
        assert_eq!(CompactAddress::from_bytes(bytes).err(), Some(AddressError::Version(9)));
        assert_eq!(CompactAddress::from_bytes([0; 64]).err(), Some(AddressError::Damaged));
    }
}
