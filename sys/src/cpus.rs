//! Sets of CPUs of any size. glibc's `cpu_set_t` holds 1,024, and the kernel refuses it on a machine with more.

use std::ffi::c_ulong;
use std::{fs, io};

use serde::{Deserialize, Serialize};

const WORD_BITS: usize = c_ulong::BITS as usize;
/// Several times the most that Linux can be built for.
const MAX_CPUS: usize = 1 << 16;

/// An affinity mask, in the kernel's layout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpuSet(Vec<c_ulong>);

impl CpuSet {
    /// The calling thread's affinity mask, or an empty set if the kernel will not tell.
    pub fn current() -> Self {
        let mut mask = vec![0; MAX_CPUS / WORD_BITS];
        // SAFETY: the kernel writes at most the size that it is given, which is that of `mask`.
        unsafe { libc::sched_getaffinity(0, size_of_val(&mask[..]), mask.as_mut_ptr().cast()) };
        let used = mask.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1);
        Self(mask[..used].into())
    }

    /// Binds the calling thread to these CPUs. It does not allocate, so a forked child may call it.
    pub fn bind_current_thread(&self) -> io::Result<()> {
        // SAFETY: the kernel reads at most the size that it is given, which is that of the mask.
        match unsafe { libc::sched_setaffinity(0, size_of_val(&self.0[..]), self.0.as_ptr().cast()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The CPUs that are online.
    pub fn online() -> Self {
        Self::parse(&fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default())
    }

    /// The NUMA node that has all of them, if one has.
    pub fn numa_node(&self) -> Option<u64> {
        let entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{}", self.iter().next()?)).ok()?;
        let node = entries.flatten().find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok())?;
        let mut cpus = Self::parse(&fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?);
        let count = cpus.count();
        cpus.add_all(self);
        (cpus.count() == count).then_some(node)
    }

    /// Reads a list as the kernel writes it, such as `0-3,8`.
    pub fn parse(list: &str) -> Self {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        list.trim().split(',').filter_map(range).flatten().collect()
    }

    /// The numbers of the CPUs, ascending.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len() * WORD_BITS).filter(|cpu| self.0[cpu / WORD_BITS] >> (cpu % WORD_BITS) & 1 == 1)
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Adds those of `other`.
    pub fn add_all(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            *ours |= theirs;
        }
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        let mut words = Vec::new();
        for cpu in cpus {
            words.resize(words.len().max(cpu / WORD_BITS + 1), 0);
            words[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS);
        }
        Self(words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_holds_cpus_beyond_the_first_thousand() {
        let mut set = CpuSet::parse("3,1023-1025\n");
        set.add_all(&CpuSet::from_iter([3, 8000]));
        assert_eq!(Vec::from_iter(set.iter()), [3, 1023, 1024, 1025, 8000]);
        assert_eq!(set.count(), 5);
    }
}
