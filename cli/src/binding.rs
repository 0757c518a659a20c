//! Where the ranks of `estafet run` go.

use clap::ValueEnum;
use estafet_sys::{CpuSet, Topology};

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Binding {
    /// Any CPU that this command may run on
    #[default]
    None,
    /// One core, with neighbouring ranks on cores that share a cache; with more ranks than cores it starts over
    Core,
}

impl Binding {
    /// The CPUs of each rank in turn, or none at all.
    pub fn places(self) -> Vec<CpuSet> {
        match self {
            Self::None => Vec::new(),
            Self::Core => {
                let topology = Topology::load(None);
                let allowed = Vec::from_iter(CpuSet::current().iter());
                let cores = allowed_by_core(topology.iter().flat_map(Topology::cores), &allowed);
                cores.into_iter().map(CpuSet::from_iter).collect()
            }
        }
    }
}

/// The `allowed` CPUs, by core. Without hwloc there are no `cores`, and each CPU counts as one.
fn allowed_by_core<'a>(cores: impl IntoIterator<Item = &'a [usize]>, allowed: &[usize]) -> Vec<Vec<usize>> {
    let allowed_of = |core: &[usize]| Vec::from_iter(core.iter().copied().filter(|cpu| allowed.contains(cpu)));
    let cores: Vec<_> = cores.into_iter().map(allowed_of).filter(|core| !core.is_empty()).collect();
    if cores.is_empty() { allowed.iter().map(|&cpu| vec![cpu]).collect() } else { cores }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_has_those_of_its_threads_that_are_allowed() {
        let cores: [&[usize]; 4] = [&[0, 4], &[1, 5], &[2, 6], &[3, 7]];
        assert_eq!(allowed_by_core(cores, &[0, 3, 4, 6]), [vec![0, 4], vec![6], vec![3]]);
        assert_eq!(allowed_by_core([], &[0, 4]), [[0], [4]]);
    }
}
