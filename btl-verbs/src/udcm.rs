//! The handshake in unreliable datagrams, which needs nothing of the fabric but its addresses.
//!
//! The dialler asks again until it is answered, at first by each way in turn. The way that brings
//! an answer is the one that the link takes. The listener answers a repeated question from memory.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use estafet_btl::connection::{Call, Connections};
use estafet_btl::{Token, WIRE_VERSION};
use estafet_sys::verbs::*;
use serde::{Deserialize, Serialize};

use crate::adapter::{Adapter, DATAGRAM_SLOT};
use crate::card::{Card, Door, Gid, Way};
use crate::courier::Courier;
use crate::ibv::{Ah, Batch, Completion, Cq, Operation, Qp, Slots};

/// "ESTF", without the bit that would make it privileged.
const QKEY: u32 = 0x4553_5446;
/// Each receive starts with room for the global route header.
const GRH_LEN: usize = 40;
/// The pause before a question is repeated is a quarter of the time that it has waited, within these.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];
/// For how long an acceptance can be repeated.
const MEMORY: Duration = Duration::from_secs(120);

/// What one end says of its queue pair.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Terms {
    qp_number: u32,
    mtu: ibv_mtu,
    reads: u8,
}

#[derive(Serialize, Deserialize)]
struct Packet {
    version: u16,
    /// Random. It names the call, and gives the queue pairs their first sequence number.
    id: u64,
    /// Of the question, from 1.
    round: u8,
    is_answer: bool,
    from: (Gid, Option<u16>),
    to: Gid,
    is_global: bool,
    terms: Terms,
    message: Vec<u8>,
}

struct Line {
    id: u64,
    is_ours: bool,
    round: u8,
    /// The first is the one in use.
    ways: VecDeque<Way>,
    door: u32,
    qp_number: u32,
    theirs: Terms,
    /// What we have said in this round.
    said: Option<Vec<u8>>,
    /// For a question, since when it is open and when to repeat it. For an acceptance, when to forget it.
    since: Instant,
    due: Option<Instant>,
    trouble: Option<String>,
}

pub struct Udcm {
    lines: HashMap<Call, Line>,
    calls: HashMap<u64, Call>,
    first_id: u64,
    qp: Qp,
    queue: Arc<Cq>,
    /// The first half receives, and the second sends in rotation.
    slots: Slots,
    arrivals: VecDeque<(Packet, u32)>,
    /// The addresses of the sends that have not completed, and the number of all sends.
    sending: VecDeque<Ah>,
    sent: usize,
    card: Card,
    adapter: Arc<Adapter>,
}

impl Udcm {
    /// Says in `card` where it takes calls.
    pub fn open(adapter: &Arc<Adapter>, card: &mut Card) -> io::Result<Self> {
        let count = adapter.sizes.datagrams;
        let (queue, slots) =
            (Cq::new(&adapter.device, 2 * count)?, Slots::new(&adapter.device, 2 * count, DATAGRAM_SLOT)?);
        let qp = Qp::unreliable(&queue, count)?;
        let attr =
            ibv_qp_attr { pkey_index: adapter.pkey_index, port_num: adapter.port, qkey: QKEY, ..Default::default() };
        qp.modify(ibv_qp_attr { qp_state: IBV_QPS_INIT, ..attr }, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)?;
        qp.post_receives(&slots, &(0..count as u32).collect::<Vec<_>>())?;
        qp.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr }, 0)?;
        qp.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attr }, IBV_QP_SQ_PSN)?;
        queue.arm()?;
        card.door = Door::Datagrams(qp.number);
        let (first_id, (lines, calls, arrivals, sending, sent)) = (Token::random()?.word(), Default::default());
        Ok(Self {
            lines,
            calls,
            first_id,
            qp,
            queue,
            slots,
            arrivals,
            sending,
            sent,
            card: card.clone(),
            adapter: Arc::clone(adapter),
        })
    }

    /// Sends what was last said on `call`. It may get lost anyway, so a full queue drops it.
    fn transmit(&mut self, call: Call) {
        let (Some(line), count) = (self.lines.get_mut(&call), self.adapter.sizes.datagrams) else { return };
        let (Some(message), way, true) = (line.said.clone(), line.ways[0], self.sending.len() < count) else { return };
        let terms = Terms { qp_number: line.qp_number, mtu: self.adapter.mtu, reads: self.adapter.reads };
        let (id, round, is_answer, from) = (line.id, line.round, !line.is_ours, (way.from, self.card.lid));
        let Way { to, is_global, .. } = way;
        let packet = Packet { version: WIRE_VERSION, id, round, is_answer, from, to, is_global, terms, message };
        let slot = (count + self.sent % count) as u32;
        let len = postcard::to_slice(&packet, self.slots.bytes_mut(slot, DATAGRAM_SLOT - GRH_LEN))
            .expect("it is short")
            .len();
        let posted = Ah::new(&self.adapter.device, self.adapter.address(&way)).and_then(|to| {
            let operation = Operation::Datagram(self.slots.span(slot, len), &to, line.door, QKEY);
            self.qp.post(slot.into(), operation, true).map(|()| to)
        });
        match posted {
            Ok(to) => {
                self.sending.push_back(to);
                self.sent += 1;
            }
            Err(error) => line.trouble = Some(error.to_string()),
        }
    }

    fn harvest(&mut self) {
        let count = self.adapter.sizes.datagrams;
        self.queue.take_events();
        // A queue that has failed raises an event of the device's, and all dials then time out.
        let _ = self.queue.arm();
        let mut space = Batch::new();
        while self.arrivals.len() < count
            && let batch @ [_, ..] = self.queue.poll(&mut space)
        {
            batch.iter().for_each(|done| self.complete(done));
        }
    }

    fn complete(&mut self, done: &Completion) {
        match done.wr_id as u32 {
            slot if slot as usize >= self.adapter.sizes.datagrams => {
                self.sending.pop_front();
                if done.status != IBV_WC_SUCCESS {
                    // A failed send stops the send queue alone, until this.
                    let attr = ibv_qp_attr { qp_state: IBV_QPS_RTS, cur_qp_state: IBV_QPS_SQE, ..Default::default() };
                    let _ = self.qp.modify(attr, IBV_QP_CUR_STATE);
                }
            }
            // The queue pair has failed, and would flush it again.
            _ if done.status == IBV_WC_WR_FLUSH_ERR => {}
            slot => {
                let len = if done.status == IBV_WC_SUCCESS { done.byte_len as usize } else { 0 };
                let packet =
                    self.slots.bytes(slot, len).get(GRH_LEN..).and_then(|bytes| postcard::from_bytes(bytes).ok());
                self.arrivals.extend(packet.map(|packet| (packet, done.src_qp)));
                let _ = self.qp.post_receives(&self.slots, &[slot]);
            }
        }
    }

    fn open_line(&mut self, call: Call, id: u64, is_ours: bool, ways: VecDeque<Way>, door: u32) -> &mut Line {
        let (round, qp_number, theirs, said, due, trouble) = Default::default();
        let line =
            Line { id, is_ours, round, ways, door, qp_number, theirs, said, since: Instant::now(), due, trouble };
        self.calls.insert(id, call);
        self.lines.entry(call).insert_entry(line).into_mut()
    }

    /// Returns the packet's call if its message is new.
    fn sort(&mut self, packet: &Packet, door: u32, connections: &mut Connections, now: Instant) -> Option<Call> {
        let (to, lid) = packet.from;
        let way = Way { from: packet.to, to, lid, is_global: packet.is_global };
        (packet.version == WIRE_VERSION && self.card.gids.contains(&way.from)).then_some(())?;
        let call = match self.calls.get(&packet.id) {
            Some(&call) => call,
            None if packet.is_answer => return None,
            None => {
                let call = connections.accept(now);
                self.open_line(call, packet.id, false, [way].into(), door);
                call
            }
        };
        let line = self.lines.get_mut(&call).filter(|line| line.is_ours == packet.is_answer)?;
        let is_new =
            if line.is_ours { packet.round == line.round && line.due.is_some() } else { packet.round > line.round };
        if is_new {
            (line.round, line.ways, line.theirs, line.said, line.due) =
                (packet.round, [way].into(), packet.terms, None, None);
        } else if !line.is_ours && packet.round == line.round {
            line.ways = [way].into();
            self.transmit(call);
        }
        is_new.then_some(call)
    }
}

impl Courier for Udcm {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }

    fn dial(&mut self, call: Call, card: &Card, qp_number: u32) -> bool {
        let (&Door::Datagrams(door), ways @ [_, ..]) = (&card.door, &self.card.ways(card)[..]) else { return false };
        self.open_line(call, self.first_id.wrapping_add(call.0), true, ways.iter().copied().collect(), door)
            .qp_number = qp_number;
        true
    }

    fn say(&mut self, call: Call, message: Vec<u8>, now: Instant) {
        let Some(line) = self.lines.get_mut(&call) else { return };
        line.said = Some(message);
        if line.is_ours {
            (line.round, line.since, line.due) = (line.round + 1, now, Some(now + PAUSES[0]));
        }
        self.transmit(call);
    }

    fn join(&mut self, call: Call, qp: &Qp) -> io::Result<()> {
        let (line, adapter) = (self.lines.get_mut(&call).expect("it has just been heard"), &self.adapter);
        let (first_psn, reads) = (line.id as u32 & 0xff_ffff, adapter.reads.min(line.theirs.reads));
        let attr = ibv_qp_attr {
            pkey_index: adapter.pkey_index,
            port_num: adapter.port,
            ah_attr: adapter.address(&line.ways[0]),
            path_mtu: adapter.mtu.min(line.theirs.mtu),
            dest_qp_num: line.theirs.qp_number,
            rq_psn: first_psn,
            sq_psn: first_psn,
            max_rd_atomic: reads,
            max_dest_rd_atomic: reads,
            ..Default::default()
        };
        adapter.connect(qp, |qp_state| Ok(ibv_qp_attr { qp_state, ..attr }))?;
        (line.qp_number, line.due) = (qp.number, Some(Instant::now() + MEMORY));
        if line.is_ours {
            self.hang_up(call);
        }
        Ok(())
    }

    fn hang_up(&mut self, call: Call) {
        // A caller whose proof we cannot place is told so with an empty answer, and dials again.
        if self.lines.get(&call).is_some_and(|line| !line.is_ours && line.round > 1 && line.said.is_none()) {
            self.say(call, Vec::new(), Instant::now());
        }
        self.lines.remove(&call).map(|line| self.calls.remove(&line.id));
    }

    fn collect(&mut self, connections: &mut Connections, now: Instant) -> Option<(Call, Vec<u8>)> {
        loop {
            if self.arrivals.is_empty() {
                self.harvest();
            }
            let (packet, door) = self.arrivals.pop_front()?;
            if let Some(call) = self.sort(&packet, door, connections, now) {
                return Some((call, packet.message));
            }
        }
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        let is_due = |line: &Line| line.due.is_some_and(|due| due <= now);
        for call in self.lines.iter().filter(|(_, line)| is_due(line)).map(|(&call, _)| call).collect::<Vec<_>>() {
            match self.lines.get_mut(&call).filter(|line| line.is_ours) {
                Some(line) => {
                    line.due = Some(now + ((now - line.since) / 4).clamp(PAUSES[0], PAUSES[1]));
                    line.ways.rotate_left(1);
                    self.transmit(call);
                }
                None => self.hang_up(call),
            }
        }
        self.lines.values().filter_map(|line| line.due).min()
    }

    fn trouble(&self, call: Call) -> Option<&str> {
        self.lines.get(&call)?.trouble.as_deref()
    }
}
