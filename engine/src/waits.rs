//! What collectives and windows wait for. A thread waits for it, or else a suspended task does.
//!
//! They are listed under the engine's lock, so that whoever goes to sleep asks to be woken for them all, and so that a
//! report can name them.

use std::collections::VecDeque;
use std::sync::Arc;

use estafet_btl::{Armed, PeerId, Transport};
use estafet_coll::{Kind, StepWait};
use estafet_osc::{Messages, Osc, TicketWait};
use estafet_pml::{Completion, Context, RequestId};
use slab::Slab;

use crate::ranks::Ranks;

/// Goes on with a task. It runs with no lock held, on a thread of the program's.
pub type Resume = Box<dyn FnOnce() + Send>;

pub enum Awaited {
    Request(RequestId),
    /// With the peer that it is for.
    Step(StepWait, PeerId),
    /// With every peer that might hold the lock.
    Ticket(TicketWait, Vec<PeerId>),
    /// See [`Osc::has_completed`].
    Operations {
        window: u32,
        rank: Option<u32>,
        last: u64,
    },
}

impl Awaited {
    /// Whether it has happened, or never will.
    #[inline]
    pub fn is_over(&self, osc: &mut Osc, messages: &mut Messages<'_, impl Transport, impl Completion>) -> bool {
        let peers = messages.endpoint.peers();
        match self {
            Self::Request(id) => messages.pml.status(*id).is_some(),
            Self::Step(wait, peer) => wait.is_over() || peers[*peer].failure().is_some(),
            Self::Ticket(wait, holders) => wait.is_over() || holders.iter().any(|&it| peers[it].failure().is_some()),
            &Self::Operations { window, rank, last } => osc.has_completed(messages, window, rank, last),
        }
    }
}

pub struct Wait {
    pub awaited: Awaited,
    /// The collective that it is a part of, and that one's context.
    pub collective: Option<(Kind, Context)>,
    /// Finds the peers of that communicator's ranks.
    pub ranks: Arc<Ranks>,
}

struct Entry {
    wait: Wait,
    task: Option<Resume>,
    has_asked_for_wakeup: bool,
}

#[derive(Default)]
pub struct Waits {
    entries: Slab<Entry>,
    /// The entries that have a task, and the tasks that may go on.
    suspended: usize,
    ready: VecDeque<Resume>,
}

impl Waits {
    /// Without a `task`, the caller removes it.
    pub fn insert(&mut self, wait: Wait, task: Option<Resume>) -> usize {
        self.suspended += usize::from(task.is_some());
        self.entries.insert(Entry { wait, task, has_asked_for_wakeup: false })
    }

    /// Removes a thread's wait if it is over.
    #[inline]
    pub fn end(
        &mut self,
        key: usize,
        osc: &mut Osc,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
    ) -> bool {
        self.entries[key].wait.awaited.is_over(osc, messages) && self.entries.try_remove(key).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Wait> {
        self.entries.iter().map(|(_, entry)| &entry.wait)
    }

    #[inline(always)]
    pub fn has_suspended(&self) -> bool {
        self.suspended > 0
    }

    /// Whether no task is suspended, or ready to go on.
    #[inline(always)]
    pub fn has_no_tasks(&self) -> bool {
        !self.has_suspended() && self.ready.is_empty()
    }

    /// Has `task` run by the next poll.
    pub fn schedule(&mut self, task: Resume) {
        self.ready.push_back(task);
    }

    /// Schedules the tasks whose waits are over.
    pub fn resume_ready(&mut self, osc: &mut Osc, messages: &mut Messages<'_, impl Transport, impl Completion>) {
        self.entries.retain(|_, Entry { wait, task, .. }| {
            let ready = task.take_if(|_| wait.awaited.is_over(osc, messages));
            self.suspended -= usize::from(ready.is_some());
            ready.map(|task| self.ready.push_back(task)).is_none()
        });
    }

    #[inline(always)]
    pub fn pop_ready(&mut self) -> Option<Resume> {
        self.ready.pop_front()
    }

    /// The peer whose step of a collective a thread waits for, in shared memory.
    pub fn awaited_step(&self) -> Option<PeerId> {
        self.entries.iter().find_map(|(_, entry)| match entry {
            Entry { wait: Wait { awaited: Awaited::Step(_, peer), .. }, task: None, .. } => Some(*peer),
            _ => None,
        })
    }

    /// The peers that are awaited in shared memory. Only a link to one shows its death.
    pub fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        let peers = self.iter().flat_map(|wait| match &wait.awaited {
            Awaited::Step(_, peer) => std::slice::from_ref(peer),
            Awaited::Ticket(_, holders) => holders,
            _ => &[],
        });
        peers.copied()
    }

    /// Asks the ranks that are awaited in shared memory to wake this one.
    pub fn arm(&mut self, osc: &mut Osc, messages: &mut Messages<'_, impl Transport, impl Completion>) -> Armed {
        let mut armed = if self.ready.is_empty() { Armed::Soundly } else { Armed::Busy };
        for (_, Entry { wait, has_asked_for_wakeup, .. }) in &mut self.entries {
            let was_asked = match &wait.awaited {
                Awaited::Step(wait, _) => Some(wait.ask_for_wakeup()),
                Awaited::Ticket(wait, _) => Some(wait.ask_for_wakeup()),
                _ => None,
            };
            if was_asked.is_some_and(|was_asked| !(std::mem::replace(has_asked_for_wakeup, true) && was_asked)) {
                armed = armed.min(Armed::Briefly);
            }
            if wait.awaited.is_over(osc, messages) {
                armed = Armed::Busy;
            }
        }
        armed
    }
}
