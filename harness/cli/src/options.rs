//! From flags, and from this process, to the library's options.

use std::path::PathBuf;
use std::time::Duration;

use parity_harness::{Comparison, Device, Launcher, Options, Transport, shell_line};

use crate::args::{CompareArgs, DeviceChoice, PlanArgs, RunArgs, TransportChoice};

/// This process's command, ready for a shell.
pub(crate) fn command_line() -> String {
    let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    format!("parity {}", shell_line(words))
}

/// This binary is its own worker, and its own keeper.
pub(crate) fn worker() -> Option<PathBuf> {
    std::env::current_exe().ok()
}

impl From<TransportChoice> for Transport {
    fn from(choice: TransportChoice) -> Self {
        match choice {
            TransportChoice::Auto => Self::Auto,
            TransportChoice::Local => Self::Local,
            TransportChoice::Nccl => Self::Nccl,
            TransportChoice::Sockets => Self::Sockets,
        }
    }
}

impl PlanArgs {
    pub(crate) fn options(&self) -> Options {
        let mut options = Options::default();
        options.device = match self.device {
            DeviceChoice::Auto => Device::Auto,
            DeviceChoice::Cpu => Device::Cpu,
            DeviceChoice::Cuda => Device::Cuda,
        };
        options.transport = self.transport.into();
        options.steps = self.steps;
        options.filter = self.filter.clone();
        options.set = self.set.clone();
        options.command_prefix = self.launcher.clone();
        options.device_memory_bytes = self.device_memory.map(bytes);
        options.worker = worker();
        options.keeper = worker();
        options.launcher = Launcher::detect();
        options.command_line = command_line();
        options
    }
}

fn bytes(gigabytes: f64) -> u64 {
    (gigabytes * 1e9) as u64
}

impl CompareArgs {
    pub(crate) fn comparison(&self) -> Comparison {
        let switches = [
            ("share_weights", self.share_weights),
            ("keep_dropout", self.keep_dropout),
            ("keep_shuffle", self.keep_shuffle),
            ("keep_seeds", self.keep_seeds),
            ("keep_kernels", self.keep_kernels),
        ];
        let mut comparison = Comparison::new(self.commands.clone());
        comparison.steps = self.steps;
        comparison.expect = self.expect.clone();
        comparison.require = self.require.clone();
        comparison.timeout_seconds = self.timeout.map(|seconds| seconds as u64);
        comparison.switches = switches.iter().filter(|(_, is_on)| *is_on).map(|it| it.0).collect();
        comparison
    }

    pub(crate) fn options(&self) -> Options {
        let mut options = Options::default();
        options.out = self.out.clone();
        options.golden = self.golden.clone();
        options.records = self.records;
        options.filter = self.filter.clone();
        options.disk_bytes = bytes(self.disk.disk);
        options.keeper = worker();
        options.command_line = command_line();
        // Each pair may take all of the room on disk.
        options.jobs = Some(1);
        options
    }
}

impl RunArgs {
    pub(crate) fn options(&self) -> Options {
        let mut options = self.plan.options();
        options.out = self.out.clone();
        options.golden = self.golden.clone();
        options.no_skip = self.no_skip;
        options.fail_fast = self.fail_fast;
        options.resume = self.resume;
        options.records = self.records;
        options.jobs = self.jobs;
        options.timeout = Duration::from_secs(self.timeout as u64);
        options.disk_bytes = bytes(self.disk.disk);
        options.probe_memory_bytes = self.probe_memory.map(bytes);
        options.address = self.address.clone();
        options
    }
}
