//! The port in use, with what the transport and the service thread share: queues, settings and the cache.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use estafet_mca::Settings;
use estafet_rcache::{Budget, Cache, Watcher};
use estafet_sys::verbs::*;

use crate::address::Path;
use crate::ibv::{Cq, Device, Qp, Registrar, Srq};
use crate::params;
use crate::port_selection::ActivePort;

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
        let slot = settings.get(&params::EAGER_LIMIT).next_multiple_of(SLOT_OVERHEAD) + SLOT_OVERHEAD;
        let mut receives =
            settings.get(&params::SRQ_SIZE).min(limits.max_srq_wr as usize).min(limits.max_cqe as usize / 2);
        let mut sends = settings.get(&params::SEND_BUFFERS);
        let pinned = |receives: usize, sends: usize| {
            let areas = [receives * slot, (sends + 1) * slot, 2 * receives.max(16) * DATAGRAM_SLOT];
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
    pub is_caching: bool,
    pub mtu: ibv_mtu,
    pub reads: u8,
    pub pkey_index: u16,
    service_level: Option<u8>,
    traffic_class: Option<u8>,
    /// The timeout, the retry count and the pause after "receiver not ready".
    retry_settings: [u8; 3],
    most_inline: usize,
    cache: Mutex<Cache<Registrar, Watcher>>,
}

impl Adapter {
    pub fn open(settings: &Settings, choice: &ActivePort) -> io::Result<Self> {
        let ActivePort { device, number: port, port: state } = choice;
        let Budget { bytes, regions } = Budget::new(settings);
        let sizes = Sizes::new(settings, choice, bytes)?;
        let watcher = Watcher::new(settings)
            .map_err(|error| io::Error::other(format!("mpi_leave_pinned needs userfaultfd, which fails: {error}")))?;
        // The adapter's table of regions is every rank's.
        let budget =
            Budget { bytes: bytes - sizes.pinned, regions: regions.min((device.limits.max_mr as usize / 16).max(1)) };
        let wanted_key = settings.get(&params::PKEY) as u16 & 0x7fff;
        let has_key = |&index: &u16| device.partition_key(*port, index).is_some_and(|key| key & 0x7fff == wanted_key);
        let pkey_index = if wanted_key == 0 { Some(0) } else { (0..state.pkey_tbl_len).find(has_key) };
        let mtu: u32 = settings.get(&params::MTU).parse().expect("the choices are numbers");
        Ok(Self {
            device: Arc::clone(device),
            port: *port,
            name: format!("{}:{port}", device.name),
            queue: Cq::new(device, sizes.completions + sizes.receives)?,
            receives: Srq::new(device, sizes.receives)?,
            sizes,
            is_caching: watcher.is_watching(),
            mtu: state.active_mtu.min(IBV_MTU_256 + (mtu / 256).ilog2()),
            reads: MOST_READS.min(device.limits.max_qp_rd_atom).min(device.limits.max_qp_init_rd_atom) as u8,
            pkey_index: pkey_index.ok_or_else(|| {
                io::Error::other(format!("it is not in the partition {wanted_key:#x} (btl_verbs_pkey)"))
            })?,
            service_level: settings.get(&params::SERVICE_LEVEL).map(|level| level as u8),
            traffic_class: settings.get(&params::TRAFFIC_CLASS).map(|class| class as u8),
            retry_settings: [&params::TIMEOUT, &params::RETRY_COUNT, &params::MIN_RNR_TIMER]
                .map(|param| settings.get(param) as u8),
            most_inline: settings.get(&params::MAX_INLINE),
            cache: Mutex::new(Cache::new(Registrar(Arc::clone(device)), watcher, budget)),
        })
    }

    /// The service thread takes it only to make room for a queue pair.
    pub fn cache(&self) -> MutexGuard<'_, Cache<Registrar, Watcher>> {
        estafet_sys::lock(&self.cache)
    }

    /// A queue pair that is not connected. It has one entry to spare, for the request that drains it.
    pub fn new_qp(&self) -> io::Result<Arc<Qp>> {
        let make = || Qp::reliable(&self.queue, &self.receives, self.sizes.depth + 1, self.most_inline);
        let made = make().or_else(|_| {
            self.cache().evict_all();
            make()
        });
        made.map(Arc::new)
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
        address.grh.traffic_class = self.traffic_class.unwrap_or(address.grh.traffic_class);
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
