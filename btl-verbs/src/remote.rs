//! What an endpoint keeps of a peer from its first link until it is lost, also while it has no queue pair.

use estafet_btl::{Address, Identity, Token};

use crate::address::{NAME, ports_of};
use crate::wire::Greeting;

pub struct Remote {
    /// Enough of it to connect again.
    pub address: Address,
    pub most_payload: usize,
    /// Both of its ports are preferred.
    pub has_equal_ports: bool,
    /// Which of our ports has its main link, or had the last.
    pub port: usize,
    /// The index of a second link that is up.
    pub rail: Option<usize>,
    /// A rail has been asked for since the main link came up.
    pub has_dialled_rail: bool,
    pub is_reconnecting: bool,
    pub has_reconnected: bool,
    /// It is among those to reconnect to at the next heartbeat.
    pub is_awaited: bool,
}

impl Remote {
    /// The peer called `identity`, and the port that it has greeted from, unless the greeting is malformed.
    pub fn new(greeting: Greeting, identity: Identity, listener: &Token) -> Option<(Self, usize)> {
        let mut address = Address::new(greeting.token.masked(listener, identity), greeting.name);
        address.add_entry(NAME, greeting.entry);
        let ports = ports_of(&address).filter(|ports| greeting.port < ports.len())?;
        let is_genuine = address.token.identity() == identity;
        let remote = Self {
            address,
            most_payload: greeting.most_payload,
            has_equal_ports: ports.get(1).is_some_and(|second| second.is_preferred),
            port: 0,
            rail: None,
            has_dialled_rail: false,
            is_reconnecting: false,
            has_reconnected: false,
            is_awaited: false,
        };
        is_genuine.then_some((remote, greeting.port))
    }
}
