//! The entry point: picks a transport and a device for a job, and collects its record.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use parity_nn::Failure;
use parity_schema::record::Record;
use parity_schema::result::Platform;
use parity_spec::ModelConfig;

use crate::collector::Collector;
use crate::transport::pool::Pool;
use crate::transport::{NCCL_SETTINGS, Sink, Task, local};
use crate::{Hardware, Job, Launcher, saved_state};

/// Why an arm could not run.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct EngineError(#[from] Failure);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TransportKind {
    /// A thread for each rank, on one device.
    Local,
    /// A process for each rank, on GPUs.
    Nccl,
    /// The processes of `Nccl` on the CPU, with tensors sent through the coordinator. It tests
    /// launching and failure where there is no GPU.
    Sockets,
}

impl TransportKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Nccl => "nccl",
            Self::Sockets => "sockets",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    pub hardware: Hardware,
    /// Receives the workers' logs. Under a launcher, every machine must see it.
    pub logs: PathBuf,
    /// How long every worker may be silent before its arm is ended.
    pub timeout: Duration,
    pub launcher: Option<Launcher>,
    /// The host name or address that workers on other machines reach this one by.
    pub address: Option<String>,
    /// Once it is set, every arm ends with an error.
    pub stop: Arc<AtomicBool>,
}

impl Options {
    pub const DEFAULT_TIMEOUT_SECONDS: u64 = 300;

    pub fn new(hardware: Hardware, logs: PathBuf) -> Self {
        let timeout = Duration::from_secs(Self::DEFAULT_TIMEOUT_SECONDS);
        Self { hardware, logs, timeout, launcher: None, address: None, stop: Arc::default() }
    }
}

/// Local arms may run side by side. Arms on workers take turns.
pub struct Engine {
    options: Options,
    pool: Mutex<Option<Pool>>,
}

impl Engine {
    pub fn open(options: Options) -> Result<Self, EngineError> {
        // A launcher's other processes are waiting, whether or not an arm will need them.
        let pool = options.launcher.as_ref().map(|_| Pool::open(&options)).transpose()?;
        Ok(Self { options, pool: Mutex::new(pool) })
    }

    fn pool(&self) -> MutexGuard<'_, Option<Pool>> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It names NCCL and its settings once an arm has used them.
    pub fn platform(&self) -> Platform {
        let mut platform = self.options.hardware.platform();
        if let Some(version) = self.pool().as_ref().and_then(|pool| pool.nccl_version.clone()) {
            platform.versions.insert("nccl".into(), version);
            platform.versions.extend(NCCL_SETTINGS.map(|(name, it)| (name.into(), it.into())));
        }
        platform
    }

    /// `progress` is told each step as it ends.
    pub fn train(
        &self,
        job: &Job,
        transport: TransportKind,
        progress: &(dyn Fn(usize) + Sync),
    ) -> Result<Record, EngineError> {
        let table = ModelConfig::from_json(job.config.clone()).map_err(Failure)?.table();
        let mut collector = Collector::new(job, table, progress);
        for segment in job.segments() {
            collector.begin_segment(segment.job.strategy.layout.ranks());
            let task = Task::Train(Box::new(segment.clone()));
            self.run(&task, transport, &mut |rank, it, values| collector.accept(rank, it, values))?;
            collector.end_segment(segment.loads.is_some());
            if segment.saves {
                saved_state::seal(&saved_state::folder(&job.folder), *segment.job.steps.end())?;
            }
        }
        Ok(collector.finish())
    }

    /// Runs every collective on `ranks` ranks, and holds each to its definition.
    pub fn test_transport(
        &self,
        transport: TransportKind,
        ranks: usize,
    ) -> Result<(), EngineError> {
        Ok(self.run(&Task::Conformance { ranks }, transport, &mut |_, _, _| Ok(()))?)
    }

    fn run(&self, task: &Task, transport: TransportKind, sink: &mut Sink) -> Result<(), Failure> {
        if transport == TransportKind::Local {
            return local::run(task, &self.options.hardware.open()?, &self.options.stop, sink);
        }
        let mut pool = self.pool();
        let pool = match &mut *pool {
            Some(pool) => pool,
            closed => closed.insert(Pool::open(&self.options)?),
        };
        pool.run(task, transport == TransportKind::Nccl, sink)
    }
}
