//! The handshake in unreliable datagrams, which needs nothing of the fabric but its addresses.
//!
//! The initiator asks again until it is answered, at first by each path in turn. The path that brings
//! an answer is the one that the link takes. The listener answers a repeated request with its last reply.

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
use crate::address::{Gid, Listener, Path, PortAddress};
use crate::connect_method::ConnectMethod;
use crate::ibv::{Ah, Batch, Completion, Cq, Operation, Qp, Slots};

/// "ESTF", without the bit that would make it privileged.
const QKEY: u32 = 0x4553_5446;
/// Each receive starts with room for the global route header.
const GRH_LEN: usize = 40;
/// The pause before a request is repeated is a quarter of the time that it has waited, within these.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];
/// For how long an acceptance can be repeated.
const ANSWER_LIFETIME: Duration = Duration::from_secs(120);

/// What one end says of its queue pair.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct QpInfo {
    qp_number: u32,
    mtu: ibv_mtu,
    reads: u8,
}

#[derive(Serialize, Deserialize)]
struct Packet {
    version: u16,
    /// Random. It names the call, and gives the queue pairs their first sequence number.
    id: u64,
    /// Of the request, from 1.
    round: u8,
    is_answer: bool,
    from: (Gid, Option<u16>),
    to: Gid,
    is_global: bool,
    qp_info: QpInfo,
    message: Vec<u8>,
}

struct Handshake {
    id: u64,
    is_ours: bool,
    round: u8,
    /// The first is the one in use.
    paths: VecDeque<Path>,
    remote_qp: u32,
    qp_number: u32,
    theirs: QpInfo,
    /// What we have sent in this round.
    last_sent: Option<Vec<u8>>,
    /// For a request, since when it is open and when to repeat it. For an acceptance, when to forget it.
    since: Instant,
    due: Option<Instant>,
    last_error: Option<String>,
}

pub struct Udcm {
    handshakes: HashMap<Call, Handshake>,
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
    port: PortAddress,
    adapter: Arc<Adapter>,
}

impl Udcm {
    /// Says in `port` where it takes calls.
    pub fn open(adapter: &Arc<Adapter>, port: &mut PortAddress) -> io::Result<Self> {
        let count = adapter.sizes.datagrams;
        let queue = Cq::new(&adapter.device, 2 * count)?;
        let slots = Slots::new(&adapter.device, 2 * count, DATAGRAM_SLOT, false)?;
        let qp = Qp::unreliable(&queue, count)?;
        let attr =
            ibv_qp_attr { pkey_index: adapter.pkey_index, port_num: adapter.port, qkey: QKEY, ..Default::default() };
        qp.modify(ibv_qp_attr { qp_state: IBV_QPS_INIT, ..attr }, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)?;
        qp.post_receives(&slots, &(0..count as u32).collect::<Vec<_>>())?;
        qp.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr }, 0)?;
        qp.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attr }, IBV_QP_SQ_PSN)?;
        queue.arm()?;
        port.listener = Listener::Datagrams(qp.number);
        let first_id = Token::random()?.word();
        let (handshakes, calls, arrivals, sending, sent) = Default::default();
        Ok(Self {
            handshakes,
            calls,
            first_id,
            qp,
            queue,
            slots,
            arrivals,
            sending,
            sent,
            port: port.clone(),
            adapter: Arc::clone(adapter),
        })
    }

    /// Repeats the last message of `call`. It may get lost anyway, so a full queue drops it.
    fn transmit(&mut self, call: Call) {
        let (Some(handshake), count) = (self.handshakes.get_mut(&call), self.adapter.sizes.datagrams) else { return };
        let (Some(message), path, true) = (handshake.last_sent.clone(), handshake.paths[0], self.sending.len() < count)
        else {
            return;
        };
        let qp_info = QpInfo { qp_number: handshake.qp_number, mtu: self.adapter.mtu, reads: self.adapter.reads };
        let id = handshake.id;
        let round = handshake.round;
        let is_answer = !handshake.is_ours;
        let from = (path.from, self.port.lid);
        let Path { to, is_global, .. } = path;
        let packet = Packet { version: WIRE_VERSION, id, round, is_answer, from, to, is_global, qp_info, message };
        let slot = (count + self.sent % count) as u32;
        let len = postcard::to_slice(&packet, self.slots.bytes_mut(slot, DATAGRAM_SLOT - GRH_LEN))
            .expect("it is short")
            .len();
        let posted = Ah::new(&self.adapter.device, self.adapter.address(&path)).and_then(|to| {
            let operation = Operation::Datagram(self.slots.span(slot, len), &to, handshake.remote_qp, QKEY);
            self.qp.post(slot.into(), operation, true).map(|()| to)
        });
        match posted {
            Ok(to) => {
                self.sending.push_back(to);
                self.sent += 1;
            }
            Err(error) => handshake.last_error = Some(error.to_string()),
        }
    }

    fn poll_cq(&mut self) {
        let count = self.adapter.sizes.datagrams;
        self.queue.take_events();
        // A queue that has failed raises an event of the device's, and all connects then time out.
        let _ = self.queue.arm();
        let mut space = Batch::new();
        while self.arrivals.len() < count
            && let batch @ [_, ..] = self.queue.poll(&mut space)
        {
            for done in batch.iter() {
                self.complete(done);
            }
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

    fn open_handshake(
        &mut self,
        call: Call,
        id: u64,
        is_ours: bool,
        paths: VecDeque<Path>,
        remote_qp: u32,
    ) -> &mut Handshake {
        let (round, qp_number, theirs, last_sent, due, last_error) = Default::default();
        let handshake = Handshake {
            id,
            is_ours,
            round,
            paths,
            remote_qp,
            qp_number,
            theirs,
            last_sent,
            since: Instant::now(),
            due,
            last_error,
        };
        self.calls.insert(id, call);
        self.handshakes.entry(call).insert_entry(handshake).into_mut()
    }

    /// Returns the packet's call if its message is new.
    fn classify(
        &mut self,
        packet: &Packet,
        remote_qp: u32,
        connections: &mut Connections,
        now: Instant,
    ) -> Option<Call> {
        let (to, lid) = packet.from;
        let path = Path { from: packet.to, to, lid, is_global: packet.is_global };
        (packet.version == WIRE_VERSION && self.port.gids.contains(&path.from)).then_some(())?;
        let call = match self.calls.get(&packet.id) {
            Some(&call) => call,
            None if packet.is_answer => return None,
            None => {
                let call = connections.accept(now);
                self.open_handshake(call, packet.id, false, [path].into(), remote_qp);
                call
            }
        };
        let handshake = self.handshakes.get_mut(&call).filter(|handshake| handshake.is_ours == packet.is_answer)?;
        let is_new = if handshake.is_ours {
            packet.round == handshake.round && handshake.due.is_some()
        } else {
            packet.round > handshake.round
        };
        if is_new {
            handshake.round = packet.round;
            handshake.paths = [path].into();
            handshake.theirs = packet.qp_info;
            handshake.last_sent = None;
            handshake.due = None;
        } else if !handshake.is_ours && packet.round == handshake.round {
            handshake.paths = [path].into();
            self.transmit(call);
        }
        is_new.then_some(call)
    }
}

impl ConnectMethod for Udcm {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }

    fn open(&mut self, call: Call, port: &PortAddress, qp_number: u32) -> bool {
        let (&Listener::Datagrams(remote_qp), paths @ [_, ..]) = (&port.listener, &self.port.paths(port)[..]) else {
            return false;
        };
        self.open_handshake(
            call,
            self.first_id.wrapping_add(call.0),
            true,
            paths.iter().copied().collect(),
            remote_qp,
        )
        .qp_number = qp_number;
        true
    }

    fn has(&self, call: Call) -> bool {
        self.handshakes.contains_key(&call)
    }

    fn send(&mut self, call: Call, message: Vec<u8>, now: Instant) {
        let Some(handshake) = self.handshakes.get_mut(&call) else { return };
        handshake.last_sent = Some(message);
        if handshake.is_ours {
            handshake.round += 1;
            handshake.since = now;
            handshake.due = Some(now + PAUSES[0]);
        }
        self.transmit(call);
    }

    fn connect_qp(&mut self, call: Call, qp: &Qp) -> io::Result<()> {
        let handshake = self.handshakes.get_mut(&call).expect("the call is open");
        let adapter = &self.adapter;
        let first_psn = handshake.id as u32 & 0xff_ffff;
        let reads = adapter.reads.min(handshake.theirs.reads);
        let attr = ibv_qp_attr {
            pkey_index: adapter.pkey_index,
            port_num: adapter.port,
            ah_attr: adapter.address(&handshake.paths[0]),
            path_mtu: adapter.mtu.min(handshake.theirs.mtu),
            dest_qp_num: handshake.theirs.qp_number,
            rq_psn: first_psn,
            sq_psn: first_psn,
            max_rd_atomic: reads,
            max_dest_rd_atomic: reads,
            ..Default::default()
        };
        adapter.connect(qp, |qp_state| Ok(ibv_qp_attr { qp_state, ..attr }))?;
        handshake.qp_number = qp.number;
        handshake.due = Some(Instant::now() + ANSWER_LIFETIME);
        if handshake.is_ours {
            self.close(call);
        }
        Ok(())
    }

    fn close(&mut self, call: Call) {
        // A caller whose proof we cannot place is told so with an empty answer, and connects again.
        if self
            .handshakes
            .get(&call)
            .is_some_and(|handshake| !handshake.is_ours && handshake.round > 1 && handshake.last_sent.is_none())
        {
            self.send(call, Vec::new(), Instant::now());
        }
        self.handshakes.remove(&call).map(|handshake| self.calls.remove(&handshake.id));
    }

    fn receive(&mut self, connections: &mut Connections, now: Instant) -> Option<(Call, Vec<u8>)> {
        loop {
            if self.arrivals.is_empty() {
                self.poll_cq();
            }
            let (packet, remote_qp) = self.arrivals.pop_front()?;
            if let Some(call) = self.classify(&packet, remote_qp, connections, now) {
                return Some((call, packet.message));
            }
        }
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        let is_due = |handshake: &Handshake| handshake.due.is_some_and(|due| due <= now);
        for call in
            self.handshakes.iter().filter(|(_, handshake)| is_due(handshake)).map(|(&call, _)| call).collect::<Vec<_>>()
        {
            match self.handshakes.get_mut(&call).filter(|handshake| handshake.is_ours) {
                Some(handshake) => {
                    handshake.due = Some(now + ((now - handshake.since) / 4).clamp(PAUSES[0], PAUSES[1]));
                    handshake.paths.rotate_left(1);
                    self.transmit(call);
                }
                None => self.close(call),
            }
        }
        self.handshakes.values().filter_map(|handshake| handshake.due).min()
    }

    fn last_error(&self, call: Call) -> Option<&str> {
        self.handshakes.get(&call)?.last_error.as_deref()
    }
}
