//! What one job needs in order to connect to another.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use estafet_engine::api::Error;
use serde::{Deserialize, Serialize};

/// It starts a port's text, and changes with its layout.
const MARK: &str = "estafet1:";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Details {
    /// The tag of a request to connect.
    pub number: u32,
    pub server_name: Option<String>,
    /// That of rank 0.
    pub address: Vec<u8>,
}

/// Where a job [accepts](crate::World::accept) others.
///
/// It prints as one word, and parses from that. Pass it on as a secret: whoever has it can reach that job.
#[derive(Clone)]
pub struct Port(pub(crate) Details);

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{MARK}{}", BASE64.encode(postcard::to_stdvec(&self.0).expect("a vector takes any port")))
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({})", self.0.number)
    }
}

impl FromStr for Port {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || postcard::from_bytes(&BASE64.decode(text.trim().strip_prefix(MARK)?).ok()?).ok();
        let refusal = || format!("this is not a port; pass on all that the other job printed, from {MARK:?} on");
        parse().map(Self).ok_or_else(|| Error::Connect(refusal()))
    }
}
