//! What the PML knows about one peer.

use std::time::Instant;

use estafet_btl::{Address, Failure, Limits};

use crate::RequestId;
use crate::credit::Account;
use crate::inbound::Partial;
use crate::outbox::Backlog;

pub enum State {
    Idle(Box<Address>),
    Connecting,
    Up,
    Lost(Box<Failure>),
}

pub struct Peer {
    /// The longest eager message, and the credit left to spend on them. Zero unless it is up.
    pub eager_limit: usize,
    pub credit: usize,
    /// A send is queued, and no later one may overtake it.
    pub held_up: bool,
    pub account: Account,
    pub state: State,
    pub name: Box<str>,
    detail: Option<Box<Detail>>,
}

/// What only a peer that we deal with needs.
#[derive(Default)]
pub struct Detail {
    pub limits: Limits,
    /// Its first `Credit` has come, so a shortage is real.
    pub granted: bool,
    pub backlog: Backlog,
    pub partial: Option<Partial>,
    /// What the passing of time must look at, and since when it has.
    pub watch: Option<(Watch, Option<Instant>)>,
    pub starvation_reported: bool,
    /// The launcher has reported its death.
    pub is_mourned: bool,
}

#[derive(Clone, Copy)]
pub enum Watch {
    /// A receive names it, and there is no link.
    Awaited,
    /// The latest send that lacked credit.
    Starved(RequestId),
}

impl Peer {
    pub fn new(name: &str, state: State) -> Self {
        let account = Account::default();
        Self { eager_limit: 0, credit: 0, held_up: false, account, state, name: name.into(), detail: None }
    }

    #[inline(always)]
    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up)
    }

    pub fn failure(&self) -> Option<&Failure> {
        match &self.state {
            State::Lost(failure) => Some(failure),
            _ => None,
        }
    }

    #[inline]
    pub fn detail(&mut self) -> &mut Detail {
        self.detail.get_or_insert_default()
    }

    pub fn detail_if_any(&mut self) -> Option<&mut Detail> {
        self.detail.as_deref_mut()
    }

    pub fn backlog(&self) -> Option<&Backlog> {
        self.detail.as_ref().map(|detail| &detail.backlog)
    }

    pub fn lose(&mut self, failure: Failure) {
        (self.eager_limit, self.credit, self.detail, self.state) = (0, 0, None, State::Lost(Box::new(failure)));
    }
}
