//! Which of a team's ranks share a host. They find out at their first collective, in two rounds of messages:
//!
//! 1. Each tells all the others of its host, and of a block of its shared memory.
//! 2. All agree on whether each has been able to map the blocks of its host. If not, none uses shared memory.

use std::collections::HashMap;

use estafet_datatype::{Element, Op};
use estafet_shm::{Block, Locator};

use crate::call::{Call, Ranks};
use crate::reduction::Reduction;
use crate::runtime::{Host, Kind, Runtime};
use crate::steps::Steps;
use crate::{exchanges, reductions};

/// What a rank tells the others. Zeros say that it shares no memory.
#[derive(Clone, Copy)]
struct Record(u128);

impl Record {
    const LEN: usize = size_of::<Self>();

    fn new(host: &Host, block: &Block, Locator(locator): Locator) -> Self {
        let first = (host.id | 1) << 16 | u64::from(block.number());
        Self(u128::from(locator) << 64 | u128::from(first))
    }

    fn host(self) -> Option<u64> {
        Some(self.0 as u64 >> 16).filter(|&host| host != 0)
    }

    fn block(self) -> (Locator, u16) {
        (Locator((self.0 >> 64) as u64), self.0 as u16)
    }
}

/// A team's hosts, in the order of their first ranks.
pub struct Hosts {
    /// The first rank of each.
    pub leaders: Vec<u32>,
    /// By rank.
    pub host_of: Vec<u32>,
    /// The ranks of each are consecutive.
    pub is_in_order: bool,
}

#[derive(Default)]
pub struct Topology {
    /// There are none for a rank that is alone on its host.
    pub steps: Option<Steps>,
    /// There is none if all ranks are on one host, or each is alone.
    pub hosts: Option<Hosts>,
}

fn hosts_of(records: &[Record]) -> Option<Hosts> {
    let mut leaders = Vec::new();
    let mut known = HashMap::new();
    let number = |(rank, record): (usize, &Record)| {
        let next = leaders.len() as u32;
        let host = record.host().map_or(next, |id| *known.entry(id).or_insert(next));
        leaders.extend((host == next).then_some(rank as u32));
        host
    };
    let host_of = Vec::from_iter(records.iter().enumerate().map(number));
    (2..records.len()).contains(&leaders.len()).then(|| Hosts { leaders, is_in_order: host_of.is_sorted(), host_of })
}

/// After a fault it is of no use.
#[cold]
pub async fn discover(call: &mut Call<'_, impl Runtime>, all: Ranks<'_>) -> Topology {
    call.tag = Kind::Setup;
    let lent = call.runtime.host().and_then(|host| host.arena.lend().ok().map(|(block, at)| (host, block, at)));
    let own = lent.as_ref().map_or(Record(0), |(host, block, locator)| Record::new(host, block, *locator));
    let table = call.scratch(all.len * Record::LEN);
    table.write(all.own * Record::LEN, &own.0.to_le_bytes());
    exchanges::allgather(call, all, |place| table.part(place * Record::LEN..(place + 1) * Record::LEN)).await;
    let table = if call.is_sound() { table.readable() } else { table.readable().part(0..0) };
    let records = Vec::from_iter(table.bytes().as_chunks().0.iter().map(|bytes| Record(u128::from_le_bytes(*bytes))));

    let is_local = |&rank: &u32| own.host().is_some() && records[rank as usize].host() == own.host();
    let local = Vec::from_iter((0..records.len() as u32).filter(is_local));
    let blocks = lent.as_ref().map_or(Some(Vec::new()), |(host, own_block, _)| {
        let block_of = |&rank: &u32| match records[rank as usize].block() {
            _ if rank as usize == all.own => Some(own_block.clone()),
            (locator, number) => host.arena.borrow(call.runtime.owner_of(rank)?, locator, number).ok(),
        };
        local.iter().map(block_of).collect()
    });
    let all_have_mapped = call.scratch(1);
    all_have_mapped.write(0, &[blocks.is_some().into()]);
    let and = Reduction::Builtin(Op::BitAnd, Element::U8);
    reductions::allreduce(call, all, &and, all_have_mapped.readable(), all_have_mapped).await;
    let shares = call.is_sound() && all_have_mapped.readable().bytes() == [1];
    call.tag = call.kind;

    let steps = lent.and_then(|(host, own_block, _)| {
        let own = local.iter().position(|&rank| rank as usize == all.own);
        // After a fault, others may have gone ahead and be waiting on this rank's block, which is then marked.
        let Some((blocks, own)) = blocks.zip(own).filter(|_| local.len() > 1 && (shares || !call.is_sound())) else {
            host.arena.give_back(&own_block, Vec::new());
            return None;
        };
        Some(Steps::new(host.arena, local, blocks, own))
    });
    Topology { steps, hosts: hosts_of(&records).filter(|_| shares) }
}
