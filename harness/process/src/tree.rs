//! A process and all that descends from it.

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// Marks every descendant, also those that leave the process group, as torchrun's do.
const MARK_VARIABLE: &str = "PARITY_COMMAND";
/// torchrun gives this to each rank, beside `WORLD_SIZE`.
const TORCHRUN_VARIABLE: &str = "TORCHELASTIC_RUN_ID";

/// One entry of `/proc`. It may end at any time, and then has nothing to show.
pub(crate) struct Process {
    pub(crate) pid: Pid,
    folder: PathBuf,
}

pub(crate) fn processes() -> impl Iterator<Item = Process> {
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        Some(Process { pid, folder: entry.path() })
    })
}

impl Process {
    pub(crate) fn parent(&self) -> Option<Pid> {
        let status = std::fs::read(self.folder.join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        parent.trim().parse().ok().map(Pid::from_raw)
    }

    fn variable(&self, name: &str) -> Option<String> {
        let environment = std::fs::read(self.folder.join("environ")).ok()?;
        let environment = String::from_utf8_lossy(&environment);
        let mut entries = environment.split('\0');
        entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=').map(String::from))
    }
}

/// Its signals fail only where nothing is left to stop, so their errors are dropped.
pub(crate) struct Tree {
    group: Pid,
    mark: String,
}

/// Marks a command that is yet to start, and returns the mark. No two running commands share a
/// `log`, so it tells their descendants apart.
pub(crate) fn mark(command: &mut Command, log: &Path) -> String {
    let mark = format!("{} {}", std::process::id(), log.display());
    command.env(MARK_VARIABLE, &mark);
    mark
}

impl Tree {
    /// `leader` is the marked process, which leads a group of its own.
    pub(crate) fn new(leader: u32, mark: String) -> Self {
        Self { group: Pid::from_raw(leader as i32), mark }
    }

    pub(crate) fn ask_to_end(&self) {
        let _ = killpg(self.group, Signal::SIGTERM);
    }

    pub(crate) fn kill(&self) {
        let _ = killpg(self.group, Signal::SIGKILL);
        for process in self.marked_processes() {
            let _ = kill(process.pid, Signal::SIGKILL);
        }
    }

    /// The size of the job whose ranks a torchrun in this tree is running now, if one is.
    pub(crate) fn torchrun_ranks(&self) -> Option<usize> {
        // The variables may be inherited, and then say nothing of this command.
        if std::env::var_os(TORCHRUN_VARIABLE).is_some() {
            return None;
        }
        let ranks = self.marked_processes().filter(|it| it.variable(TORCHRUN_VARIABLE).is_some());
        ranks.filter_map(|rank| rank.variable("WORLD_SIZE")?.parse().ok()).max()
    }

    fn marked_processes(&self) -> impl Iterator<Item = Process> {
        processes().filter(|process| process.variable(MARK_VARIABLE).as_ref() == Some(&self.mark))
    }
}
