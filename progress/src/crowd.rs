//! Whether the ranks on this machine outnumber the CPUs that they have between them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs that a process may run on, one bit each.
#[derive(Clone, Debug, Default)]
pub struct Cpus(pub Vec<u8>);

impl Cpus {
    /// The calling thread's affinity mask.
    pub fn current() -> Self {
        let mask = sched_getaffinity(None).unwrap_or_default();
        (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect()
    }

    /// Whether the calling thread is kept from some of the machine's CPUs.
    pub fn are_restricted() -> bool {
        let online = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
        Self::current().iter().count() < Self::parse(&online).len()
    }

    /// Reads a list as the kernel writes it, such as `0-3,8`.
    pub fn parse(list: &str) -> Vec<usize> {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        list.trim().split(',').filter_map(range).flatten().collect()
    }

    /// The numbers of the CPUs, ascending.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len() * 8).filter(|cpu| self.0[cpu / 8] & (1 << (cpu % 8)) != 0)
    }
}

impl FromIterator<usize> for Cpus {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        let mut bits = Vec::new();
        for cpu in cpus {
            bits.resize(bits.len().max(cpu / 8 + 1), 0);
            bits[cpu / 8] |= 1 << (cpu % 8);
        }
        Self(bits)
    }
}

/// The local ranks known so far.
#[derive(Debug)]
pub struct Crowd {
    ranks: usize,
    cpus: BTreeSet<usize>,
    /// How many CPUs' worth of time the control groups allow.
    quota: f64,
}

impl Crowd {
    /// Nobody yet, under this process's CPU quota.
    pub fn under_current_quota() -> Self {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self { ranks: 0, cpus: BTreeSet::new(), quota: quota(Path::new("/sys/fs/cgroup"), &groups) }
    }

    /// Counts a rank that runs on `cpus`.
    pub fn add(&mut self, cpus: &Cpus) {
        self.ranks += 1;
        self.cpus.extend(cpus.iter());
    }

    /// Whether a rank that spins takes time from one that has work.
    pub fn is_crowded(&self) -> bool {
        self.ranks > 1 && self.ranks as f64 > self.quota.min(self.cpus.len() as f64)
    }
}

/// The tightest quota on the way from our group to the root, in either version of cgroups.
fn quota(root: &Path, groups: &str) -> f64 {
    let read = |path: &Path, file| fs::read_to_string(path.join(file)).ok();
    let share =
        |quota: &str, period: &str| Some(quota.trim().parse::<u64>().ok()? as f64 / period.trim().parse::<f64>().ok()?);
    let of_group = |path: &Path| match read(path, "cpu.max") {
        Some(line) => line.split_once(' ').and_then(|(quota, period)| share(quota, period)),
        None => share(&read(path, "cpu.cfs_quota_us")?, &read(path, "cpu.cfs_period_us")?),
    };
    let mut tightest = f64::INFINITY;
    for line in groups.lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        if controllers.is_empty() || controllers.split(',').any(|name| name == "cpu") {
            let own = root.join(controllers).join(group.trim_start_matches('/'));
            let limits = own.ancestors().take_while(|path| path.starts_with(root)).filter_map(of_group);
            tightest = limits.fold(tightest, f64::min);
        }
    }
    tightest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crowded(masks: &[u8], quota: f64) -> bool {
        let mut crowd = Crowd { ranks: 0, cpus: BTreeSet::new(), quota };
        masks.iter().for_each(|&mask| crowd.add(&Cpus(vec![mask])));
        crowd.is_crowded()
    }

    #[test]
    fn masks_count_together() {
        assert!(!crowded(&[0b01, 0b10], f64::INFINITY));
        assert!(!crowded(&[0b11, 0b11], f64::INFINITY));
        assert!(crowded(&[0b01, 0b01], f64::INFINITY));
        assert!(crowded(&[0b01, 0b10], 1.5));
    }

    #[test]
    fn the_tightest_quota_on_the_way_up_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/cpu.max", "150000 100000\n"),
            ("job/step/cpu.max", "max 100000\n"),
            ("cpu,cpuacct/old/cpu.cfs_quota_us", "50000\n"),
            ("cpu,cpuacct/old/cpu.cfs_period_us", "100000\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(quota(root.path(), "0::/job/step\n"), 1.5);
        assert_eq!(quota(root.path(), "4:memory:/job\n1:cpu,cpuacct:/old\n"), 0.5);
        assert_eq!(quota(root.path(), "0::/\n"), f64::INFINITY);
    }
}
