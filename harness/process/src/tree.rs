//! A process and all that descends from it.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// Marks every descendant, also those that leave the process group, as torchrun's do.
const MARK_VARIABLE: &str = "PARITY_COMMAND";

/// Its signals fail only where nothing is left to stop, so their errors are dropped.
pub(crate) struct Tree {
    group: Pid,
    mark: String,
}

impl Tree {
    /// No two running commands share a `log`, so it tells their descendants apart.
    pub(crate) fn spawn(mut command: Command, log: &Path) -> io::Result<(Child, Self)> {
        let mark = format!("{} {}", std::process::id(), log.display());
        command.env(MARK_VARIABLE, &mark);
        command.process_group(0);
        let child = command.spawn()?;
        let group = Pid::from_raw(child.id() as i32);
        Ok((child, Self { group, mark }))
    }

    pub(crate) fn ask_to_end(&self) {
        let _ = killpg(self.group, Signal::SIGTERM);
    }

    pub(crate) fn kill(&self) {
        let _ = killpg(self.group, Signal::SIGKILL);
        for pid in self.marked_processes() {
            let _ = kill(pid, Signal::SIGKILL);
        }
    }

    fn marked_processes(&self) -> Vec<Pid> {
        let variable = format!("{MARK_VARIABLE}={}", self.mark);
        let mut marked = Vec::new();
        for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = process.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            let environment = std::fs::read(process.path().join("environ")).unwrap_or_default();
            if environment.split(|&byte| byte == 0).any(|entry| entry == variable.as_bytes()) {
                marked.push(Pid::from_raw(pid));
            }
        }
        marked
    }
}
