//! Running under torchrun, srun or mpirun. Rank 0 coordinates, judges and reports. Every other
//! process is an agent, which keeps a worker for its rank.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parity_nn::Failure;
use parity_spec::digest;

use super::spawn::{self, WorkerCommand, WorkerId};
use super::wire::{self, HANDSHAKE_BYTES, Handshake, Rendezvous, ToAgent};
use crate::EngineError;

/// The environment variables in which one launcher describes a process.
struct Variables {
    rank: &'static str,
    world: &'static str,
    local_rank: &'static str,
}

/// The innermost launcher comes first: torchrun and mpirun are often started by Slurm.
const VARIABLES: [Variables; 4] = [
    Variables { rank: "RANK", world: "WORLD_SIZE", local_rank: "LOCAL_RANK" },
    Variables {
        rank: "OMPI_COMM_WORLD_RANK",
        world: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    },
    Variables { rank: "PMI_RANK", world: "PMI_SIZE", local_rank: "MPI_LOCALRANKID" },
    Variables { rank: "SLURM_PROCID", world: "SLURM_STEP_NUM_TASKS", local_rank: "SLURM_LOCALID" },
];
const LOCAL_WORLD_VARIABLES: [&str; 3] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];
/// Together these tell one launch from another.
const RUN_VARIABLES: [&str; 5] =
    ["TORCHELASTIC_RUN_ID", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"];

/// This process's position among those that a launcher started.
#[derive(Clone, Debug)]
pub struct Launcher {
    /// Counted from 0 over all machines. Rank 0 coordinates.
    pub rank: usize,
    /// How many processes were started, on all machines together.
    pub world: usize,
    pub(super) local_rank: usize,
    /// The ranks on this machine, or 1 if the launcher does not say.
    pub local_world: usize,
}

impl Launcher {
    /// `None` unless a launcher started this process and others.
    pub fn detect() -> Option<Self> {
        let launcher = VARIABLES.iter().find_map(Self::from_environment)?;
        (launcher.world > 1 && launcher.rank < launcher.world).then_some(launcher)
    }

    fn from_environment(variables: &Variables) -> Option<Self> {
        let number = |name: &str| std::env::var(name).ok()?.parse::<usize>().ok();
        let rank = number(variables.rank)?;
        let world = number(variables.world)?;
        let local_rank = number(variables.local_rank).unwrap_or(rank);
        let local_world = LOCAL_WORLD_VARIABLES.into_iter().find_map(number).unwrap_or(1);
        Some(Self { rank, world, local_rank, local_world })
    }

    /// Where rank 0 leaves the rendezvous file, in a folder that every machine sees.
    pub(super) fn rendezvous_path(logs: &Path) -> PathBuf {
        let run = RUN_VARIABLES.map(|name| std::env::var(name).unwrap_or_default()).join("\n");
        logs.join(format!("rendezvous-{}.json", digest::hex(digest::of_text(&run))))
    }

    /// As [`Self::serve_as_agent_with`], where the running program is the worker executable.
    pub fn serve_as_agent(&self, logs: &Path, timeout: Duration) -> Result<(), EngineError> {
        let worker =
            std::env::current_exe().map_err(|error| spawn::cannot_start(self.rank, error))?;
        self.serve_as_agent_with(&worker, logs, timeout)
    }

    /// The whole life of a process whose rank is not 0. It starts `worker`, a `parity` executable,
    /// whenever rank 0 asks. `timeout` bounds the wait for rank 0 to appear.
    pub fn serve_as_agent_with(
        &self,
        worker: &Path,
        logs: &Path,
        timeout: Duration,
    ) -> Result<(), EngineError> {
        let (rendezvous, stream) = self.join(logs, timeout)?;
        let id = WorkerId { rank: self.rank, local_rank: self.local_rank };
        let mut process = None;
        loop {
            let message = wire::receive::<ToAgent>(&stream, HANDSHAKE_BYTES);
            // Whatever rank 0 says next, the running worker is no longer wanted.
            drop(process.take());
            match message {
                Ok((ToAgent::Start { nccl }, _)) => {
                    let command = WorkerCommand { executable: worker, nccl };
                    process = Some(spawn::worker(command, id, &rendezvous, logs)?);
                }
                Ok((ToAgent::Welcome | ToAgent::Stop, _)) => {}
                Ok((ToAgent::Exit, _)) => return Ok(()),
                Err(_) => {
                    let failure = Failure("rank 0 ended without a word; see its output".into());
                    return Err(failure.into());
                }
            }
        }
    }

    /// Connects to rank 0. Its file may not be there yet, or may be an earlier run's.
    fn join(&self, logs: &Path, timeout: Duration) -> Result<(Rendezvous, TcpStream), Failure> {
        let path = Self::rendezvous_path(logs);
        let started = Instant::now();
        loop {
            if let Some(joined) = self.try_to_join(&path, timeout) {
                return Ok(joined);
            }
            if started.elapsed() >= timeout {
                return Err(Failure(format!(
                    "rank {} could not reach rank 0 through {} in {} s; on several machines, \
                     give every rank the same shared --out, and rank 0's --address",
                    self.rank,
                    path.display(),
                    timeout.as_secs()
                )));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    fn try_to_join(&self, path: &Path, timeout: Duration) -> Option<(Rendezvous, TcpStream)> {
        let json = std::fs::read(path).ok()?;
        let rendezvous: Rendezvous = serde_json::from_slice(&json).ok()?;
        let token = rendezvous.token.clone();
        let handshake = Handshake { token, rank: self.rank, is_agent: true, nccl_version: None };
        let stream = rendezvous.connect(&handshake).ok()?;
        stream.set_read_timeout(Some(timeout)).ok()?;
        wire::receive::<ToAgent>(&stream, HANDSHAKE_BYTES).ok()?;
        stream.set_read_timeout(None).ok()?;
        Some((rendezvous, stream))
    }
}
