//! Whether the ranks on this machine outnumber the CPUs that they have between them.

use std::fs;
use std::path::Path;

use estafet_sys::CpuSet;

/// The local ranks known so far.
#[derive(Debug)]
pub struct LocalRanks {
    ranks: usize,
    cpus: CpuSet,
    /// How many CPUs' worth of time the control groups allow.
    quota: f64,
}

impl LocalRanks {
    /// Nobody yet, under this process's CPU quota.
    pub fn under_current_quota() -> Self {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self { ranks: 0, cpus: CpuSet::default(), quota: quota(Path::new("/sys/fs/cgroup"), &groups) }
    }

    /// Counts a rank that runs on `cpus`.
    pub fn add(&mut self, cpus: &CpuSet) {
        self.ranks += 1;
        self.cpus.add_all(cpus);
    }

    /// How many of them share each CPU. Above 1, a rank that spins takes time from one that has work.
    pub fn ranks_per_cpu(&self) -> f64 {
        if self.ranks > 1 { self.ranks as f64 / self.quota.min(self.cpus.count().max(1) as f64) } else { 1.0 }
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

    fn is_oversubscribed(masks: &[&str], quota: f64) -> bool {
        let mut ranks = LocalRanks { ranks: 0, cpus: CpuSet::default(), quota };
        for mask in masks {
            ranks.add(&CpuSet::parse(mask));
        }
        ranks.ranks_per_cpu() > 1.0
    }

    #[test]
    fn masks_count_together() {
        assert!(!is_oversubscribed(&["0", "1"], f64::INFINITY));
        assert!(!is_oversubscribed(&["0-1", "0-1"], f64::INFINITY));
        assert!(is_oversubscribed(&["0", "0"], f64::INFINITY));
        assert!(is_oversubscribed(&["0", "1"], 1.5));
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
