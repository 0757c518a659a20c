//! How far apart CPUs are, by hwloc.

use std::ffi::CStr;
use std::ptr::null_mut;

use estafet_sys::hwloc::{Hwloc, hwloc_topology};

use super::Handle;

pub struct Topology {
    api: &'static Hwloc,
    handle: Handle<hwloc_topology>,
}

impl Topology {
    /// This machine's, or a synthetic one. `None` without hwloc.
    pub fn load(synthetic: Option<&CStr>) -> Option<Self> {
        let (api, mut raw) = (estafet_sys::hwloc().ok()?, null_mut());
        // SAFETY: each call gets the topology that the first has made.
        unsafe {
            (api.hwloc_topology_init(&raw mut raw) == 0).then_some(())?;
            let topology = Self { api, handle: Handle::new("hwloc_topology_init", raw).ok()? };
            let is_described = synthetic.is_none_or(|text| api.hwloc_topology_set_synthetic(raw, text.as_ptr()) == 0);
            (is_described && api.hwloc_topology_load(raw) == 0).then_some(topology)
        }
    }

    /// The number of CPUs in the smallest part of the machine that has `cpu` and one of `others`.
    pub fn distance(&self, cpu: usize, others: &[usize]) -> Option<u32> {
        let (api, topology) = (self.api, self.handle.get());
        // SAFETY: depths and indices are within their counts, and every such object has a set of CPUs.
        unsafe {
            let level = |depth| (0..api.hwloc_get_nbobjs_by_depth(topology, depth)).map(move |index| (depth, index));
            let parts = (0..api.hwloc_topology_get_depth(topology)).flat_map(level);
            let sets = parts.map(|(depth, index)| (*api.hwloc_get_obj_by_depth(topology, depth, index)).cpuset);
            let has = |set, cpu: usize| api.hwloc_bitmap_isset(set, cpu as _) != 0;
            let common = sets.filter(|&set| has(set, cpu) && others.iter().any(|&other| has(set, other)));
            common.map(|set| api.hwloc_bitmap_weight(set) as u32).min()
        }
    }
}

impl Drop for Topology {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { self.api.hwloc_topology_destroy(self.handle.get()) };
    }
}
