//! What goes wrong on real links: how to make it happen, and how often it has.

use std::collections::BTreeMap;

use super::channel::Channel;
use super::end::Stage;
use super::link::nobody_listens;
use super::{Network, NodeState, World};
use crate::{Failure, FailureKind, KINDS};

macro_rules! faults {
    ($(#[doc = $doc:literal] $name:ident,)*) => {
        /// Something that a real transport can do to its caller.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Fault {
            $(#[doc = $doc] $name,)*
        }

        impl Fault {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

faults! {
    /// An operation completed before an older one on another rail.
    Overtaking,
    /// A slow rail kept an operation waiting.
    SlowRail,
    /// A rail stood still for a while.
    StalledRail,
    /// Memory could not be registered.
    RefusedRegistration,
    /// An operation was refused as it began.
    RefusedRdma,
    /// A pending operation failed, perhaps with some of its bytes moved.
    FailedRdma,
    /// A peer was lost with operations that were never reported.
    AbandonedRdma,
    /// An endpoint ended without closing.
    Death,
    /// Frames that had been accepted never arrived.
    LostFrames,
    /// A peer was lost in the middle of a frame.
    TornFrame,
    /// A link between living endpoints stopped working.
    Cut,
    /// One end sent a frame to a living peer that had already reported the link lost.
    SendAfterLoss,
    /// All links of a living endpoint stopped working at once.
    AdapterFailure,
    /// A link broke before one of its ends had reported it.
    LinkBrokenEarly,
    /// A peer that was connected and had sent nothing was lost as unreachable.
    SilentLink,
    /// A connect found no endpoint.
    ConnectToNobody,
    /// `connect` to a living endpoint returned an error.
    ConnectFailedAtOnce,
    /// A poll reported that such a connect had failed.
    ConnectFailedLater,
    /// A listener turned away a caller that it had given up on.
    ConnectRefused,
    /// A sink did so, after the link was made.
    LinkDropped,
    /// A link came up that only one of its ends could have opened.
    LinkDespiteFirewall,
    /// The transport found nonsense on a link, and gave up on the peer.
    Damage,
    /// Its caller did.
    Severed,
    /// `close` had to be called again.
    CloseAgain,
}

/// What becomes of the frames that are on their way when a link ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InFlight {
    /// They arrive, as from shared memory.
    Delivered,
    /// They may stop at any byte, as from a host that has crashed.
    AtRisk,
}

impl Network {
    /// Ends `node` without a close. Its transport must not be used again.
    pub fn kill(&self, node: usize, in_flight: InFlight) {
        self.0.borrow_mut().leave(node, &Failure::died(), in_flight);
    }

    /// Fails the connects of `initiator` to `listener`. A connect the other way still makes a link, if it is in time.
    pub fn block(&self, initiator: usize, listener: usize) {
        self.0.borrow_mut().blocked.insert((initiator, listener));
    }

    /// Cuts a link, and says whether there was one that worked. Each end notices in its own time.
    pub fn cut(&self, one: usize, other: usize) -> bool {
        self.0.borrow_mut().cut(one, other)
    }

    /// Cuts all links of `node` to others, and says whether there were any.
    pub fn fail_adapter(&self, node: usize) -> bool {
        let mut world = self.0.borrow_mut();
        let others: Vec<_> = world.nodes[node].ends.keys().copied().collect();
        let any = others.into_iter().fold(false, |any, other| world.cut(node, other) | any);
        world.note_if(any, Fault::AdapterFailure);
        any
    }

    /// Has the transport of `to` find nonsense from `from`, and says whether their link was up for that.
    pub fn damage(&self, from: usize, to: usize) -> bool {
        let mut world = self.0.borrow_mut();
        let is_up = world.works(from, to) && world.end(to, from).stage == Stage::Up;
        if is_up {
            world.mark_faulty(from, to);
            world.note(Fault::Damage);
            world.sever(to, from, Failure::protocol("a malformed frame"));
        }
        is_up
    }

    /// Slips in a frame of the last kind with no header, and says whether there was a link to carry it.
    pub fn inject_malformed_frame(&self, from: usize, to: usize) -> bool {
        let mut world = self.0.borrow_mut();
        let works = world.works(from, to);
        if works {
            world.mark_faulty(from, to);
            world.end(to, from).inbound.push(KINDS - 1, &[], Vec::new());
            world.mark_ready(to, from);
        }
        works
    }

    /// Whether the link between two endpoints has been cut, damaged or garbled, or a blocked connect has failed.
    pub fn is_faulty(&self, one: usize, other: usize) -> bool {
        self.0.borrow().faulty.contains(&(one.min(other), one.max(other)))
    }

    /// How often each fault has happened, if at all.
    pub fn faults(&self) -> BTreeMap<Fault, usize> {
        self.0.borrow().faults.clone()
    }
}

impl World {
    pub(super) fn note(&mut self, fault: Fault) {
        *self.faults.entry(fault).or_default() += 1;
    }

    pub(super) fn note_if(&mut self, has_happened: bool, fault: Fault) {
        if has_happened {
            self.note(fault);
        }
    }

    pub(super) fn mark_faulty(&mut self, one: usize, other: usize) {
        self.faulty.insert((one.min(other), one.max(other)));
    }

    /// Whether two different endpoints have a link that carries frames.
    fn works(&self, one: usize, other: usize) -> bool {
        one != other && self.nodes[one].ends.get(&other).is_some_and(|end| end.is_linked() && !end.is_broken)
    }

    fn cut(&mut self, one: usize, other: usize) -> bool {
        let works = self.works(one, other);
        if works {
            self.mark_faulty(one, other);
            self.note(Fault::Cut);
            let failure = Failure::cut_off("its link has gone silent", "check the network");
            self.break_end(one, other, failure.clone(), InFlight::AtRisk);
            self.break_end(other, one, failure, InFlight::AtRisk);
        }
        works
    }

    pub(super) fn sever(&mut self, me: usize, other: usize, failure: Failure) {
        self.break_end(other, me, Failure::died(), InFlight::AtRisk);
        let end = self.end(me, other);
        end.inbound.truncate(0);
        end.is_broken = true;
        end.pending_failure = None;
        self.schedule_failure(me, other, failure);
    }

    pub(super) fn leave(&mut self, me: usize, failure: &Failure, in_flight: InFlight) {
        if std::mem::replace(&mut self.nodes[me].state, NodeState::Gone) == NodeState::Gone {
            return;
        }
        self.note_if(failure.kind == FailureKind::Died, Fault::Death);
        for other in std::mem::take(&mut self.nodes[me].ends).into_keys().filter(|&other| other != me) {
            self.break_end(other, me, failure.clone(), in_flight);
        }
    }

    /// Nothing more gets from `other` to `me`, and `me` will report `failure` if it knows of `other`.
    fn break_end(&mut self, me: usize, other: usize, failure: Failure, in_flight: InFlight) {
        let (end, rng) = self.end_and_rng(me, other);
        if std::mem::replace(&mut end.is_broken, true) {
            return;
        }
        match end.stage {
            Stage::Idle | Stage::Lost => {}
            Stage::Connecting => self.schedule_failure(me, other, nobody_listens()),
            Stage::Made if in_flight == InFlight::AtRisk && rng.bool() => {
                end.inbound = Channel::default();
                end.stage = if end.id.is_some() { Stage::Connecting } else { Stage::Idle };
                if end.id.is_some() {
                    // Verbs calls such a peer unreachable, and shared memory calls it dead.
                    let failure = if rng.bool() { failure.before_any_link() } else { failure };
                    self.schedule_failure(me, other, failure);
                }
                self.note(Fault::LinkBrokenEarly);
            }
            Stage::Made | Stage::Up => {
                if in_flight == InFlight::AtRisk {
                    let sent = end.inbound.len();
                    let kept = rng.usize(..=end.inbound.len());
                    end.inbound.truncate(kept);
                    if rng.bool() {
                        end.inbound.tear(rng);
                    }
                    self.note_if(kept < sent, Fault::LostFrames);
                }
                self.schedule_failure(me, other, failure);
            }
        }
    }
}
