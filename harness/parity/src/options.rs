//! How a suite is to be run. Each field is a flag of `parity run`, or what the binary fills in.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parity_engine::Launcher;

use crate::{Error, Result, check_placeholder_name};

/// What the built-in engine computes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A GPU if there is one.
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU, which must be there.
    Cuda,
}

/// How the ranks of a built-in arm reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// NCCL where there is a worker executable and a GPU for each rank, and else threads.
    Auto,
    /// Threads of this process, on one device.
    Local,
    /// A worker process for each rank, on GPUs.
    Nccl,
    /// Those processes on the CPU, to test launching where there is no GPU.
    Sockets,
}

/// Start from [`Options::default`], and set what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What the built-in engine computes on.
    pub device: Device,
    /// How its ranks reach each other.
    pub transport: Transport,
    /// Stops every run after this step, without changing the learning-rate schedule.
    pub steps: Option<usize>,
    /// Only the pairs whose scenario or name contains this text.
    pub filter: Option<String>,
    /// Names of trainers' placeholders, with their values.
    pub set: Vec<(String, String)>,
    /// Words to put before each trainer's command, written as for a shell.
    pub command_prefix: Option<String>,
    /// Receives the result and the reports, and holds the run's scratch files meanwhile.
    pub out: PathBuf,
    /// A folder of goldens to hold every arm to.
    pub golden: Option<PathBuf>,
    /// Whether a pair that is skipped makes the run one that could not run.
    pub no_skip: bool,
    /// Whether to start no pair after one has failed.
    pub fail_fast: bool,
    /// Whether to keep the pairs that an unfinished run in `out` has judged.
    pub resume: bool,
    /// Whether to store each pair's records and noise, for [`judge_again`](crate::judge_again).
    pub records: bool,
    /// Pairs to run side by side. By default, as many as cores and memory allow.
    pub jobs: Option<usize>,
    /// How long worker processes may all be silent.
    pub timeout: Duration,
    /// How many bytes of whole tensors one pair's shadow runs may keep on disk.
    pub disk_bytes: u64,
    /// How many bytes of the engine's probes may stay in memory. The rest go to disk. By default,
    /// most of what the arms leave free.
    pub probe_memory_bytes: Option<u64>,
    /// The bytes that one device is taken to have. By default, what it has.
    pub device_memory_bytes: Option<u64>,
    /// On several machines: the name or address of rank 0's.
    pub address: Option<String>,
    /// The executable of worker processes: `parity`, of this very version, or a program that calls
    /// [`serve_as_worker`](crate::serve_as_worker) when its argument is
    /// [`WORKER_COMMAND`](crate::WORKER_COMMAND). With none, ranks are always threads.
    pub worker: Option<PathBuf>,
    /// The executable that watches over each trainer's command: `parity`, or a program that calls
    /// [`serve_as_keeper`](crate::serve_as_keeper) when its argument is
    /// [`KEEPER_COMMAND`](crate::KEEPER_COMMAND). With none, a trainer outlives a kill of this
    /// process.
    pub keeper: Option<PathBuf>,
    /// From [`Launcher::detect`], if torchrun, srun or mpirun may have started this process.
    pub launcher: Option<Launcher>,
    /// Set it from any thread to end the run in order.
    pub stop: Arc<AtomicBool>,
    /// What started the run, ready for a shell. The result records it.
    pub command_line: String,
}

impl Options {
    /// The `out` of [`Options::default`].
    pub const DEFAULT_OUT: &str = "parity-out";
    /// The `disk_bytes` of [`Options::default`], in GB.
    pub const DEFAULT_DISK_GB: f64 = 20.0;
    /// The `timeout` of [`Options::default`].
    pub const DEFAULT_TIMEOUT_SECONDS: u64 = parity_engine::Options::DEFAULT_TIMEOUT_SECONDS;

    pub(crate) fn check(&self) -> Result<()> {
        if self.steps == Some(0) || self.jobs == Some(0) {
            return Err(Error::bad_input("`steps` and `jobs` must be at least 1"));
        }
        self.command_prefix_words()?;
        self.set.iter().try_for_each(|(name, _)| check_placeholder_name(name))
    }

    pub(crate) fn selects(&self, scenario: &str, pair: &str) -> bool {
        self.filter.as_ref().is_none_or(|filter| format!("{scenario} {pair}").contains(filter))
    }

    pub(crate) fn command_prefix_words(&self) -> Result<Vec<String>> {
        let prefix = self.command_prefix.as_deref().unwrap_or_default();
        shlex::split(prefix).ok_or_else(|| {
            Error::BadInput(format!("--launcher `{prefix}` ends inside a quote; close it"))
        })
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            transport: Transport::Auto,
            steps: None,
            filter: None,
            set: Vec::new(),
            command_prefix: None,
            out: Self::DEFAULT_OUT.into(),
            golden: None,
            no_skip: false,
            fail_fast: false,
            resume: false,
            records: false,
            jobs: None,
            timeout: Duration::from_secs(Self::DEFAULT_TIMEOUT_SECONDS),
            disk_bytes: (Self::DEFAULT_DISK_GB * 1e9) as u64,
            probe_memory_bytes: None,
            device_memory_bytes: None,
            address: None,
            worker: None,
            keeper: None,
            launcher: None,
            stop: Arc::default(),
            command_line: String::new(),
        }
    }
}
