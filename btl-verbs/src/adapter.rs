//! One open port, as the transport and the service thread share it: its queues and its settings.

use std::io;
use std::sync::Arc;

use estafet_mca::Settings;
use estafet_sys::verbs::*;

use crate::address::{Path, PortAddress};
use crate::ibv::{Cq, Device, Qp, Srq};
use crate::params;
use crate::port_selection::ActivePort;
use crate::wire::LONGEST_GREETING;

/// Room for a frame's prefix and header, and a multiple of the cache line.
pub const SLOT_OVERHEAD: usize = 64;
/// The bytes of each of the buffers for datagrams.
pub const DATAGRAM_SLOT: usize = 256;
/// RDMA reads that one queue pair has under way in each direction.
const MOST_READS: i32 = 4;
const FEWEST_SLOTS: usize = 4;
/// The bytes that an adapter pins for each entry of a completion queue.
const COMPLETION_LEN: usize = 64;
/// Wait for as long as the receiver has no buffer. Its death still ends that.
const RNR_RETRY_FOR_EVER: u8 = 7;
/// Soft-RoCE takes one more to mean for ever.
const MOST_RETRIES: u8 = 6;
const HOP_LIMIT: u8 = 255;
/// DSCP 26 with ECN, which is the lossless class in the usual set-up of a RoCE fabric, and UCX's default.
const ROCE_V2_TRAFFIC_CLASS: u8 = 106;
/// The bit of a partition key for a full member. Two limited members cannot talk to each other.
const FULL_MEMBER: u16 = 0x8000;

/// How large everything is, within what may be pinned.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub slot: usize,
    pub receives: usize,
    pub sends: usize,
    /// For each direction.
    pub datagrams: usize,
    /// What the buffers and the completion queue pin together.
    pub pinned: usize,
    /// Of one send queue, and of the completion queue beside the receives.
    pub depth: usize,
    pub completions: usize,
    pub piece: usize,
}

impl Sizes {
    fn new(settings: &Settings, ActivePort { device, port, .. }: &ActivePort, budget: usize) -> io::Result<Self> {
        let limits = &device.limits;
        let page = rustix::param::page_size();
        let slot =
            settings.get(&params::EAGER_LIMIT).max(LONGEST_GREETING).next_multiple_of(SLOT_OVERHEAD) + SLOT_OVERHEAD;
        let mut receives =
            settings.get(&params::SRQ_SIZE).min(limits.max_srq_wr as usize).min(limits.max_cqe as usize / 2);
        let mut sends = settings.get(&params::SEND_BUFFERS);
        let pinned = |receives: usize, sends: usize| {
            let areas = [receives * slot, sends * slot, 2 * receives.max(16) * DATAGRAM_SLOT];
            areas.into_iter().map(|len| len.next_multiple_of(page)).sum::<usize>()
        };
        while pinned(receives, sends) > budget / 4 && receives.max(sends) > FEWEST_SLOTS {
            [receives, sends] = [receives, sends].map(|count| (count / 2).max(FEWEST_SLOTS));
        }
        // Adapters add one entry, and round up to a power of two.
        let wanted = settings.get(&params::CQ_SIZE).min(budget / (64 * COMPLETION_LEN));
        let entries = (wanted.max(2 * receives).max(64).next_power_of_two() - 1).min(limits.max_cqe as usize);
        let completions = entries - receives;
        let pinned = pinned(receives, sends) + (entries + 1) * COMPLETION_LEN;
        if pinned > budget {
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, format!("its buffers need {} KiB", pinned >> 10)));
        }
        // Each send queue is pinned too, at up to 512 bytes an entry, so a small budget has short ones.
        let depth =
            settings.get(&params::SEND_QUEUE_SIZE).min(limits.max_qp_wr as usize - 1).min((entries / 64).max(7));
        let share = 1 << ((budget - pinned) / 16).max(page).ilog2();
        let piece = settings.get(&params::RDMA_PIECE).min(share).min(port.max_msg_sz as usize);
        Ok(Self { slot, receives, sends, datagrams: receives.max(16), pinned, depth, completions, piece })
    }
}

pub struct Adapter {
    pub device: Arc<Device>,
    pub port: u8,
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub queue: Arc<Cq>,
    pub receives: Arc<Srq>,
    pub sizes: Sizes,
    pub mtu: ibv_mtu,
    pub reads: u8,
    pub pkey_index: u16,
    service_level: Option<u8>,
    traffic_class: Option<u8>,
    /// The timeout, the retry count and the pause after "receiver not ready".
    retry_settings: [u8; 3],
    most_inline: usize,
    /// The indices of its GIDs for RoCE v2.
    v2_gids: Vec<u8>,
}

/// The index of the partition that is `wanted`, or of any if that is zero. Full membership goes first.
fn partition_index(table: impl Iterator<Item = u16>, wanted: u16) -> Option<u16> {
    let fits = |key: u16| key != 0 && (wanted == 0 || key == wanted);
    let entries = (0..).zip(table).filter(|&(_, key)| fits(key & !FULL_MEMBER));
    entries.min_by_key(|&(_, key)| key & FULL_MEMBER == 0).map(|(index, _)| index)
}

/// Makes a reliable queue pair, and returns how much it sends inline. The only way to learn that is to ask for less
/// until it works, and a refusal need not say why.
fn find_inline_size(queue: &Arc<Cq>, receives: &Arc<Srq>, depth: usize, mut wanted: usize) -> io::Result<usize> {
    loop {
        match Qp::reliable(queue, receives, depth, wanted) {
            Ok(qp) => return Ok(qp.most_inline),
            Err(error) if wanted == 0 => return Err(error),
            Err(_) => wanted /= 2,
        }
    }
}

impl Adapter {
    /// `own` is that port's address. Its queues and its registrations may pin `budget` bytes.
    pub fn open(settings: &Settings, choice: &ActivePort, own: &PortAddress, budget: usize) -> io::Result<Self> {
        let ActivePort { device, number: port, port: state, .. } = choice;
        let sizes = Sizes::new(settings, choice, budget)?;
        let wanted_key = settings.get(&params::PKEY) as u16 & !FULL_MEMBER;
        let keys = (0..state.pkey_tbl_len).map(|index| device.partition_key(*port, index).unwrap_or(0));
        let pkey_index = partition_index(keys, wanted_key)
            .or((wanted_key == 0).then_some(0))
            .ok_or_else(|| io::Error::other(format!("it is not in the partition {wanted_key:#x} (btl_verbs_pkey)")))?;
        let mtu: u32 = settings.get(&params::MTU).parse().expect("the choices are numbers");
        let queue = Cq::new(device, sizes.completions + sizes.receives)?;
        let receives = Srq::new(device, sizes.receives)?;
        let most_inline = find_inline_size(&queue, &receives, sizes.depth + 1, settings.get(&params::MAX_INLINE))
            .map_err(|error| io::Error::new(error.kind(), format!("{error} (max_qp is {})", device.limits.max_qp)))?;
        Ok(Self {
            device: Arc::clone(device),
            port: *port,
            name: choice.name(),
            queue,
            receives,
            sizes,
            mtu: state.active_mtu.min(IBV_MTU_256 + (mtu / 256).ilog2()),
            reads: MOST_READS.min(device.limits.max_qp_rd_atom).min(device.limits.max_qp_init_rd_atom) as u8,
            pkey_index,
            service_level: settings.get(&params::SERVICE_LEVEL).map(|level| level as u8),
            traffic_class: settings.get(&params::TRAFFIC_CLASS).map(|class| class as u8),
            retry_settings: [&params::TIMEOUT, &params::RETRY_COUNT, &params::MIN_RNR_TIMER]
                .map(|param| settings.get(param) as u8),
            most_inline,
            v2_gids: own.gids.iter().filter(|gid| gid.is_v2).map(|gid| gid.index).collect(),
        })
    }

    /// The longest frame that its queue pairs send inline.
    pub fn most_inline(&self) -> usize {
        self.most_inline
    }

    /// A queue pair that is not connected. It has one entry to spare, for the request that drains it.
    pub fn new_qp(&self) -> io::Result<Qp> {
        Qp::reliable(&self.queue, &self.receives, self.sizes.depth + 1, self.most_inline)
    }

    pub fn address(&self, path: &Path) -> ibv_ah_attr {
        let dgid = ibv_gid { raw: path.to.address.octets() };
        let grh = ibv_global_route { dgid, sgid_index: path.from.index, hop_limit: HOP_LIMIT, ..Default::default() };
        let dlid = path.lid.unwrap_or(0);
        let is_global = path.is_global.into();
        self.with_traffic_class(ibv_ah_attr { grh, dlid, is_global, port_num: self.port, ..Default::default() })
    }

    fn with_traffic_class(&self, mut address: ibv_ah_attr) -> ibv_ah_attr {
        address.sl = self.service_level.unwrap_or(address.sl);
        let found = match address.grh.traffic_class {
            0 if self.v2_gids.contains(&address.grh.sgid_index) => ROCE_V2_TRAFFIC_CLASS,
            found => found,
        };
        address.grh.traffic_class = self.traffic_class.unwrap_or(found);
        address
    }

    /// Takes `qp` to the state in which it can send. `attributes` gives those that describe the peer,
    /// for each state on the way.
    pub fn connect(&self, qp: &Qp, attributes: impl Fn(ibv_qp_state) -> io::Result<ibv_qp_attr>) -> io::Result<()> {
        let [timeout, retry_cnt, min_rnr_timer] = self.retry_settings;
        let access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        let init = ibv_qp_attr { qp_access_flags: access, ..attributes(IBV_QPS_INIT)? };
        qp.modify(init, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        let path = attributes(IBV_QPS_RTR)?;
        let path = ibv_qp_attr { ah_attr: self.with_traffic_class(path.ah_attr), min_rnr_timer, ..path };
        let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        qp.modify(path, peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        let retry_cnt = retry_cnt.min(MOST_RETRIES);
        let rnr_retry = RNR_RETRY_FOR_EVER;
        let ready = ibv_qp_attr { timeout, retry_cnt, rnr_retry, ..attributes(IBV_QPS_RTS)? };
        qp.modify(ready, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_with_full_membership_goes_before_a_limited_one() {
        let index = |wanted| partition_index([0x7fff, 0x0005, 0x8000, 0x8007, 0x8005].into_iter(), wanted);
        assert_eq!([0, 5, 0x7fff, 9].map(index), [Some(3), Some(4), Some(0), None]);
    }
}
