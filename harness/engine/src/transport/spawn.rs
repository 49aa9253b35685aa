//! Starting a worker process, with the environment that NCCL needs.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use parity_kernels::{Gpus, Nccl};
use parity_nn::Failure;
use serde::{Deserialize, Serialize};

use super::wire::Rendezvous;

/// The hidden subcommand that makes a `parity` process a worker.
pub const WORKER_COMMAND: &str = "__worker";
/// Carries a worker's [`WorkerConfig`]. Unlike an argument, other users cannot read it.
pub(super) const CONFIG_VARIABLE: &str = "PARITY_WORKER";

/// The algorithm, the protocol and the number of channels decide the order of NCCL's sums.
pub(crate) const NCCL_SETTINGS: [(&str, &str); 6] = [
    ("NCCL_ALGO", "Ring"),
    ("NCCL_PROTO", "Simple"),
    ("NCCL_MIN_NCHANNELS", "1"),
    ("NCCL_MAX_NCHANNELS", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_COLLNET_ENABLE", "0"),
];
const LOG_LINES_SHOWN: usize = 10;

#[derive(Serialize, Deserialize)]
pub(super) struct WorkerConfig {
    pub(super) rendezvous: Rendezvous,
    pub(super) rank: usize,
    /// Without one, the worker computes on the CPU and its tensors go through the coordinator.
    pub(super) gpu: Option<usize>,
}

/// Killed when it is dropped.
pub(super) struct Process {
    pub(super) child: Child,
    _library: Option<tempfile::TempDir>,
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn log_path(logs: &Path, rank: usize) -> PathBuf {
    logs.join(format!("worker-{rank}.log"))
}

/// Where a worker's log is, and how it ends.
pub(super) fn log_ending(logs: &Path, rank: usize) -> String {
    let path = log_path(logs, rank);
    let text = String::from_utf8_lossy(&std::fs::read(&path).unwrap_or_default()).into_owned();
    let lines: Vec<&str> = text.lines().collect();
    match lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n") {
        ending if ending.is_empty() => format!("its log, {}, is empty", path.display()),
        ending => format!("its log, {}, ends:\n{ending}", path.display()),
    }
}

/// `local_rank` counts the ranks on this machine.
pub(super) fn worker(
    rendezvous: &Rendezvous,
    [rank, local_rank]: [usize; 2],
    nccl: bool,
    logs: &Path,
) -> Result<Process, Failure> {
    let failed = |error| Failure(format!("cannot start the worker of rank {rank}: {error}"));
    let mut command = Command::new(std::env::current_exe().map_err(failed)?);
    let mut gpu = None;
    let mut library = None;
    if nccl {
        let gpus = Gpus::find()?.names.len();
        gpu = Some(local_rank % gpus);
        command.envs(NCCL_SETTINGS);
        if std::env::var_os("NCCL_DEBUG").is_none() {
            command.env("NCCL_DEBUG", "WARN");
        }
        if rendezvous.address.ip().is_loopback() {
            command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
        }
        // NCCL refuses two ranks on one GPU of one host, so a rank that shares names its own host.
        if local_rank >= gpus {
            command.env("NCCL_HOSTID", format!("parity-{rank}"));
        }
        // cudarc looks for `libnccl.so`, a name that only development packages install.
        let folder = library.insert(tempfile::tempdir().map_err(failed)?).path().to_owned();
        std::os::unix::fs::symlink(Nccl::locate()?, folder.join("libnccl.so")).map_err(failed)?;
        let mut search = folder.into_os_string();
        if let Some(rest) = std::env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
            search.extend([":".into(), rest]);
        }
        command.env("LD_LIBRARY_PATH", search);
    }
    std::fs::create_dir_all(logs).map_err(failed)?;
    let log =
        File::options().create(true).append(true).open(log_path(logs, rank)).map_err(failed)?;
    let config = serde_json::json!(WorkerConfig { rendezvous: rendezvous.clone(), rank, gpu });
    command.arg(WORKER_COMMAND).env(CONFIG_VARIABLE, config.to_string()).stdin(Stdio::null());
    command.stdout(log.try_clone().map_err(failed)?).stderr(log);
    Ok(Process { child: command.spawn().map_err(failed)?, _library: library })
}
