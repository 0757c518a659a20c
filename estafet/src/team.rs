//! What a communicator keeps for its collectives and windows, and the making of new communicators.

use std::sync::{Arc, Mutex, TryLockError};

use bytemuck::cast_slice_mut;
use estafet_engine::api::{Error, Result};
use estafet_engine::{Blocking, Collective, NoHost, Nonblocking, Ranks, lock};

use crate::channel::Channel;
use crate::communicator::Communicator;
use crate::dropped::{Callback, without_unwinding};
use crate::endpoint::NUMBER_BITS;
use crate::group::{Member, Part};

pub(crate) struct Team {
    pub group: Arc<estafet_engine::Group<Callback>>,
    pub nonblocking: Arc<Nonblocking<Callback>>,
    blocking: Mutex<Blocking<Callback>>,
}

impl Member {
    /// The first of two series of collectives that no other communicator or window of the job has.
    pub fn series(self) -> u64 {
        (u64::from(self.rank_in_job) << NUMBER_BITS | u64::from(self.number)) * 2
    }
}

impl Communicator {
    #[inline]
    pub(crate) fn team(&self) -> Result<&Team> {
        self.team.get().map_or_else(|| self.find_team(), |team| Ok(team))
    }

    #[cold]
    fn find_team(&self) -> Result<&Team> {
        if self.inbound.is_free() {
            return Err(Error::Misuse("a connection between jobs has no collectives; call it on the world".into()));
        }
        let team = Arc::clone(lock(&self.group.teams).entry(self.context.0).or_insert_with(|| self.new_team()));
        Ok(self.team.get_or_init(|| team))
    }

    fn new_team(&self) -> Arc<Team> {
        let members = self.group.part.as_ref().map(|part| Arc::clone(&part.members));
        let series = members.as_ref().map_or(0, |members| members[0].series());
        let job = self.group.job.clone();
        let endpoint = Arc::downgrade(&self.endpoint);
        let find = Box::new(move |rank: u32| {
            let rank = members.as_ref().map_or(rank, |members| members[rank as usize].rank_in_job);
            endpoint.upgrade().ok_or(Error::Cancelled)?.find(&job, rank as usize)
        });
        let group = self.endpoint.engine.group(Ranks::new(self.context, self.rank() as u32, self.size() as u32, find));
        let blocking = Mutex::new(Blocking::new(Arc::clone(&group), series));
        Arc::new(Team { nonblocking: Nonblocking::new(Arc::clone(&group), series + 1), blocking, group })
    }

    /// The buffers of `collective` are free when it returns, and nothing unwinds before.
    #[inline(always)]
    pub(crate) fn run(&self, collective: Collective<'_>) -> Result<()> {
        match self.team()?.blocking.try_lock() {
            Ok(mut series) => without_unwinding(|| series.run(&NoHost, collective)),
            Err(TryLockError::WouldBlock | TryLockError::Poisoned(_)) => Err(Error::nested_collective()),
        }
    }

    /// This rank, with a number that it has not used yet.
    pub(crate) fn new_member(&self) -> Member {
        Member { rank_in_job: self.endpoint.job().place().rank as u32, number: self.endpoint.next_number() }
    }

    /// Makes a communicator for each `color`, of the ranks that give it, in the order of their `key`s and then of their
    /// ranks here. Every rank calls it, and one that gives `None` gets none.
    ///
    /// ```
    /// let world = estafet::init().unwrap();
    /// let row = world.split(world.rank() as u32 / 4, 0).unwrap().unwrap();
    /// assert_eq!(row.rank(), world.rank() % 4);
    /// ```
    pub fn split(&self, color: impl Into<Option<u32>>, key: u32) -> Result<Option<Communicator>> {
        let color = color.into();
        let Member { rank_in_job, number } = self.new_member();
        let own = [color.is_some().into(), color.unwrap_or(0), key, rank_in_job, number];
        let mut all = vec![own; self.size()];
        self.allgather(&own, cast_slice_mut(&mut all))?;
        if color.is_none() {
            return Ok(None);
        }
        all.retain(|other| other[..2] == own[..2]);
        all.sort_by_key(|&[_, _, key, ..]| key);
        let rank = all.iter().position(|other| *other == own).expect("its own entry has stayed");
        let members = all.iter().map(|&[.., rank_in_job, number]| Member { rank_in_job, number }).collect();
        let part = Part { members, endpoint: Arc::downgrade(&self.endpoint), inbound: Channel::of_part(number) };
        Ok(Some(self.of_part(part, rank)))
    }
}
