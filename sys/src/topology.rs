//! The parts of the machine and their CPUs, by hwloc.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use crate::hwloc::*;

/// hwloc keeps memory beside its levels, at this depth.
const DEPTH_OF_NODES: c_int = -3;

struct Part {
    kind: hwloc_obj_type_t,
    cpus: Vec<usize>,
}

/// Packages, NUMA nodes, caches and cores. Lists of CPUs are ascending.
pub struct Topology(Vec<Part>);

impl Topology {
    /// This machine's, or a synthetic one. `None` without hwloc.
    pub fn load(synthetic: Option<&CStr>) -> Option<Self> {
        let api = crate::hwloc().ok()?;
        let mut raw = null_mut();
        // SAFETY: each call gets the topology that the first has made, which the last destroys.
        unsafe {
            (api.hwloc_topology_init(&raw mut raw) == 0).then_some(())?;
            let is_described = synthetic.is_none_or(|text| api.hwloc_topology_set_synthetic(raw, text.as_ptr()) == 0);
            let topology = (is_described && api.hwloc_topology_load(raw) == 0).then(|| Self::read(api, raw));
            api.hwloc_topology_destroy(raw);
            topology
        }
    }

    /// # Safety
    /// `raw` has been loaded.
    unsafe fn read(api: &Hwloc, raw: *mut hwloc_topology) -> Self {
        // SAFETY: depths and indices are within their counts, and every such object has a finite set of CPUs.
        unsafe {
            let level = |depth| (0..api.hwloc_get_nbobjs_by_depth(raw, depth)).map(move |index| (depth, index));
            let part = |(depth, index)| {
                let hwloc_obj { type_, cpuset, .. } = *api.hwloc_get_obj_by_depth(raw, depth, index);
                let cpus = (0..).filter(|&cpu| api.hwloc_bitmap_isset(cpuset, cpu as _) != 0);
                let cpus = cpus.take(api.hwloc_bitmap_weight(cpuset).max(0) as usize).collect();
                Part { kind: type_, cpus }
            };
            Self((0..api.hwloc_topology_get_depth(raw)).chain([DEPTH_OF_NODES]).flat_map(level).map(part).collect())
        }
    }

    /// The number of CPUs in the smallest part of the machine that has `cpu` and one of `others`.
    pub fn distance(&self, cpu: usize, others: &[usize]) -> Option<usize> {
        let sets = self.0.iter().map(|part| &part.cpus);
        sets.filter(|set| set.contains(&cpu) && others.iter().any(|other| set.contains(other))).map(Vec::len).min()
    }

    /// The CPUs of each core. Cores that share a cache come together.
    pub fn cores(&self) -> impl Iterator<Item = &[usize]> {
        self.0.iter().filter(|part| part.kind == HWLOC_OBJ_CORE).map(|part| &part.cpus[..])
    }
}
