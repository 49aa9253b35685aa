//! Running under torchrun, srun or mpirun. Rank 0 coordinates, judges and reports. Every other
//! process is an agent, which keeps a worker for its rank.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parity_nn::Failure;
use parity_spec::digest;

use super::spawn;
use super::wire::{self, HANDSHAKE_BYTES, Handshake, Rendezvous, ToAgent};
use crate::EngineError;

/// Each launcher's variables for the rank, the world's size and the rank on this machine. The
/// innermost comes first: torchrun and mpirun are often started by Slurm.
const VARIABLES: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];
const LOCAL_WORLD_VARIABLES: [&str; 3] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];
/// Together these tell one launch from another.
const RUN_VARIABLES: [&str; 5] =
    ["TORCHELASTIC_RUN_ID", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"];

/// This process's place among those that a launcher started.
#[derive(Clone, Debug)]
pub struct Launcher {
    pub rank: usize,
    pub world: usize,
    pub(super) local_rank: usize,
    /// The ranks on this machine, or 1 if the launcher does not say.
    pub local_world: usize,
}

impl Launcher {
    /// `None` unless a launcher started this process and others.
    pub fn detect() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.parse::<usize>().ok();
        let launcher = VARIABLES.iter().find_map(|&[rank, world, local_rank]| {
            let rank = number(rank)?;
            let world = number(world)?;
            let local_world = LOCAL_WORLD_VARIABLES.into_iter().find_map(number).unwrap_or(1);
            Some(Self { rank, world, local_rank: number(local_rank).unwrap_or(rank), local_world })
        });
        launcher.filter(|launcher| launcher.world > 1 && launcher.rank < launcher.world)
    }

    /// Where rank 0 leaves the rendezvous, in a folder that every machine sees.
    pub(super) fn rendezvous_path(logs: &Path) -> PathBuf {
        let run = RUN_VARIABLES.map(|name| std::env::var(name).unwrap_or_default()).join("\n");
        logs.join(format!("rendezvous-{}.json", digest::hex(digest::of_text(&run))))
    }

    /// The whole life of a process whose rank is not 0.
    pub fn serve_as_agent(&self, logs: &Path, timeout: Duration) -> Result<(), EngineError> {
        let path = Self::rendezvous_path(logs);
        let started = Instant::now();
        // The file may not be there yet, or may be an earlier run's.
        let join = || {
            let rendezvous: Rendezvous =
                serde_json::from_slice(&std::fs::read(&path).ok()?).ok()?;
            let token = rendezvous.token.clone();
            let handshake =
                Handshake { token, rank: self.rank, is_agent: true, nccl_version: None };
            let stream = rendezvous.connect(&handshake).ok()?;
            stream.set_read_timeout(Some(timeout)).ok()?;
            wire::receive::<ToAgent>(&stream, HANDSHAKE_BYTES).ok()?;
            stream.set_read_timeout(None).ok().map(|()| (rendezvous, stream))
        };
        let (rendezvous, stream) = loop {
            match join() {
                Some(joined) => break joined,
                None if started.elapsed() < timeout => {
                    std::thread::sleep(Duration::from_millis(50))
                }
                None => {
                    return Err(Failure(format!(
                        "rank {} could not reach rank 0 through {} in {} s; on several machines, \
                         give every rank the same shared --out, and rank 0's --address",
                        self.rank,
                        path.display(),
                        timeout.as_secs()
                    ))
                    .into());
                }
            }
        };
        let mut worker = None;
        loop {
            let message = wire::receive(&stream, HANDSHAKE_BYTES);
            drop(worker.take());
            match message {
                Ok((ToAgent::Start { nccl }, _)) => {
                    worker =
                        Some(spawn::worker(&rendezvous, [self.rank, self.local_rank], nccl, logs)?);
                }
                Ok((ToAgent::Welcome | ToAgent::Stop, _)) => {}
                Ok((ToAgent::Exit, _)) => return Ok(()),
                Err(_) => {
                    return Err(
                        Failure("rank 0 ended without a word; see its output".into()).into()
                    );
                }
            }
        }
    }
}
