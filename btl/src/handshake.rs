//! The four messages that open a link. Both ends prove that they know the listener's token, and
//! neither sends it.
//!
//! ```text
//!   initiator                               listener
//!      Hello {from, to, nonce}        ──►
//!                                     ◄──   Challenge {nonce, proof}
//!      Proof {name, proof} + offer    ──►
//!                                     ◄──   Accept + offer, Crossed or Refuse
//! ```
//!
//! An *offer* is what the transport hands over, such as descriptors. It follows the other end's proof.

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::{Identity, Token, WIRE_VERSION};

pub(crate) type Nonce = [u8; 16];
pub(crate) type Proof = [u8; 32];

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Hello {
        from: Identity,
        to: Identity,
        nonce: Nonce,
        /// The call is to be one more rail of a link that is up.
        rail: bool,
    },
    Challenge {
        nonce: Nonce,
        proof: Proof,
    },
    Proof {
        name: String,
        proof: Proof,
    },
    Accept,
    /// The listener's own dial is the one to keep.
    Crossed,
    /// The listener has given up on the initiator for good.
    Refuse,
}

impl Message {
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector takes any message")
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

#[derive(Clone, Copy, Serialize)]
pub(crate) enum Role {
    Initiator,
    Listener,
}

/// All that a proof covers. It names both ends, so no answer can pass for another peer's.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Transcript {
    pub initiator: Identity,
    pub listener: Identity,
    pub nonces: [Nonce; 2],
    pub rail: bool,
}

impl Transcript {
    pub fn prove(&self, role: Role, token: &Token) -> Proof {
        mac(token, &(WIRE_VERSION, role, self)).finalize().into_bytes().into()
    }

    pub fn verify(&self, role: Role, token: &Token, proof: &Proof) -> bool {
        mac(token, &(WIRE_VERSION, role, self)).verify_slice(proof).is_ok()
    }
}

/// The nonce of an endpoint's `serial`th call. `seed` is known to that endpoint alone.
pub(crate) fn nonce(seed: &Token, serial: u64) -> Nonce {
    let digest = mac(seed, &serial).finalize().into_bytes();
    std::array::from_fn(|i| digest[i])
}

fn mac(key: &Token, content: &impl Serialize) -> Hmac<Sha256> {
    let bytes = postcard::to_stdvec(content).expect("a vector takes any content");
    Hmac::new_from_slice(&key.0).expect("HMAC takes keys of any length").chain_update(bytes)
}
