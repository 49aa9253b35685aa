//! How much of the host's memory this process can still take.

use std::path::Path;

/// One version of control groups: where they are, and their names for a limit and for what counts
/// against it and cannot be reclaimed.
struct Cgroups {
    controller: &'static str,
    root: &'static str,
    limit: &'static str,
    taken: [&'static str; 2],
}

const CGROUPS: [Cgroups; 2] = [
    Cgroups {
        controller: "",
        root: "sys/fs/cgroup",
        limit: "memory.max",
        taken: ["anon", "shmem"],
    },
    Cgroups {
        controller: "memory",
        root: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        taken: ["total_rss", "total_shmem"],
    },
];

/// The host's free memory in bytes, or what its container or its batch job has left if that is less.
pub(crate) fn available_memory() -> Option<f64> {
    available_under(Path::new("/"))
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The number that follows `name` on one of the lines.
fn entry(text: &str, name: &str) -> Option<f64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

fn available_under(root: &Path) -> Option<f64> {
    let kibibytes = entry(&read(&root.join("proc/meminfo")), "MemAvailable:");
    let memberships = read(&root.join("proc/self/cgroup"));
    let left = CGROUPS.iter().filter_map(|cgroups| cgroups.left(root, &memberships));
    left.chain(kibibytes.map(|kibibytes| kibibytes * 1024.0)).reduce(f64::min)
}

impl Cgroups {
    /// A limit may be set on any group that this process's own is inside.
    fn left(&self, root: &Path, memberships: &str) -> Option<f64> {
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == self.controller).then_some(path)
        });
        let left_in = |group: &Path| {
            let folder = root.join(self.root).join(group);
            let limit: f64 = read(&folder.join(self.limit)).trim().parse().ok()?;
            let statistics = read(&folder.join("memory.stat"));
            let taken: f64 = self.taken.iter().filter_map(|name| entry(&statistics, name)).sum();
            Some((limit - taken).max(0.0))
        };
        Path::new(own.unwrap_or_default()).ancestors().filter_map(left_in).reduce(f64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)]) -> Option<f64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in
            [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:  8 kB\n")].iter().chain(files)
        {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn a_batch_job_has_what_is_left_of_its_limit() {
        let job = [
            ("proc/self/cgroup", "0::/slurm/job_7/step_0\n"),
            ("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n"),
            ("sys/fs/cgroup/slurm/job_7/memory.max", "5000\n"),
            (
                "sys/fs/cgroup/slurm/job_7/memory.stat",
                "anon 1000\nfile 3000\nanon_thp 9\nshmem 500\n",
            ),
        ];
        assert_eq!(available(&job), Some(3500.0));
        assert_eq!(available(&job[..2]), Some(8192.0));
    }

    #[test]
    fn a_container_sees_its_own_group_as_the_root() {
        let container = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
        ];
        assert_eq!(available(&container), Some(4000.0));
    }
}
