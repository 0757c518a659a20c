//! Which transports can join two endpoints, best first.

use estafet_btl::Address;
use estafet_endpoint::routes::TransportId;

use super::component::Addition;

pub const SELF: TransportId = TransportId(0);
pub const SM: TransportId = TransportId(1);
/// Those that are called through a pointer count from here. On Omni-Path, ofi is faster than that adapter's verbs.
pub const FIRST_ADDED: u8 = 2;
pub const VERBS: TransportId = TransportId(u8::MAX - 1);
pub const TCP: TransportId = TransportId(u8::MAX);

pub struct Candidate {
    pub id: TransportId,
    pub name: &'static str,
    pub reaches: fn(&Address, &Address) -> bool,
}

impl Candidate {
    pub fn is_offered_by(&self, address: &Address) -> bool {
        self.id == SELF || address.entry(self.name).is_some()
    }
}

/// The transports that an endpoint knows of.
pub struct Candidates(Vec<Candidate>);

impl Candidates {
    pub fn new(added: &[Addition]) -> Self {
        let candidate = |id, name, reaches| Candidate { id, name, reaches };
        let mut all = vec![
            candidate(SELF, "self", |own, other| own.token == other.token),
            candidate(SM, estafet_btl_sm::NAME, Address::is_beside),
        ];
        all.extend((FIRST_ADDED..).zip(added).map(|(id, it)| candidate(TransportId(id), it.name, it.reaches)));
        all.push(candidate(VERBS, estafet_btl_verbs::NAME, |_, _| true));
        all.push(candidate(TCP, estafet_btl_tcp::NAME, |_, _| true));
        Self(all)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Candidate> {
        self.0.iter()
    }

    pub fn name(&self, id: TransportId) -> &'static str {
        self.iter().find(|candidate| candidate.id == id).expect("every transport is a candidate").name
    }

    /// The transports to try between two endpoints, in turn.
    pub fn between(&self, own: &Address, other: &Address) -> impl Iterator<Item = TransportId> {
        let joins = move |it: &&Candidate| it.is_offered_by(own) && it.is_offered_by(other) && (it.reaches)(own, other);
        self.0.iter().filter(joins).map(|candidate| candidate.id)
    }

    /// The transports that the endpoint at `address` has, as the `btl` parameter would list them.
    pub fn names(&self, address: &Address) -> String {
        self.0.iter().filter(|it| it.is_offered_by(address)).map(|it| it.name).collect::<Vec<_>>().join(",")
    }
}

/// Why two endpoints cannot share memory, if their places tell.
pub fn why_not_local(own: &Address, other: &Address) -> Option<&'static str> {
    let why = if own.host == other.host { "it is in another network namespace" } else { "it is on another host" };
    (!own.is_beside(other)).then_some(why)
}
