//! The one supervisor of child processes, for trainers' commands and the engine's workers.
//!
//! A [`Supervised`] process writes its output to a log, and does not outlive its value.

mod keeper;
mod log;
mod signals;
mod tree;

use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use self::keeper::{KEEPER_COMMAND, serve_as_keeper};
use self::keeper::{KILL_PATIENCE, Keeper};
pub use self::log::log_tail;
pub use self::signals::on_termination;
use self::tree::Tree;

/// Short enough that nobody waits for it, and long enough to cost no processor time.
const POLL: Duration = Duration::from_millis(10);
/// What a launcher gets to stop its remote tasks.
const GRACE: Duration = Duration::from_secs(3);
/// How often a command's processes are looked at. A rank takes longer than this to import PyTorch.
const CENSUS: Duration = Duration::from_millis(400);

/// What is stopped together with a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// The process alone, at once. It stays in our process group, so a signal to ours reaches it.
    Process,
    /// All that it started too, as far as they keep its process group or its environment. They are
    /// asked to end before they are killed.
    Descendants,
}

/// Why a process did not run to a good end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WaitError {
    /// It ended by itself, and not with success.
    #[error("failed ({0})")]
    Failed(ExitStatus),
    /// The caller's stop flag was set.
    #[error("was interrupted")]
    Interrupted,
    /// It was still running after this long.
    #[error("timed out after {} s", .0.as_secs_f64())]
    TimedOut(Duration),
    /// The system could not say what became of it.
    #[error("was lost ({0})")]
    Lost(#[from] io::Error),
}

/// What was seen of a process that ran to a good end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finished {
    /// The most ranks of any job that a torchrun among its descendants ran.
    pub torchrun_ranks: Option<usize>,
}

/// A running process, which is stopped when this is dropped.
pub struct Supervised {
    /// The process, or its keeper.
    child: Child,
    tree: Option<Tree>,
    keeper: Option<Keeper>,
    status: Option<ExitStatus>,
}

fn send_output(command: &mut Command, log: &Path) -> io::Result<()> {
    let output = File::options().create(true).append(true).open(log)?;
    command.stdout(output.try_clone()?);
    command.stderr(output);
    Ok(())
}

impl Supervised {
    /// Starts `command` with no input. Both of its output streams are appended to `log`.
    pub fn spawn(mut command: Command, log: &Path, reach: Reach) -> io::Result<Self> {
        send_output(&mut command, log)?;
        command.stdin(Stdio::null());
        let mark = match reach {
            Reach::Process => None,
            Reach::Descendants => Some(tree::mark(command.process_group(0), log)),
        };
        let child = command.spawn()?;
        let tree = mark.map(|mark| Tree::new(child.id(), mark));
        Ok(Self { child, tree, keeper: None, status: None })
    }

    /// As [`Self::spawn`], but every descendant is stopped, and also when this process is killed.
    /// `keeper` is a program that calls [`serve_as_keeper`] when it is given [`KEEPER_COMMAND`].
    pub fn spawn_kept(mut command: Command, log: &Path, keeper: &Path) -> io::Result<Self> {
        let mut keeper = Command::new(keeper);
        send_output(&mut keeper, log)?;
        let mark = tree::mark(&mut command, log);
        let (child, keeper) = Keeper::spawn(keeper, &command)?;
        let tree = Some(Tree::new(keeper.command, mark));
        Ok(Self { child, tree, keeper: Some(keeper), status: None })
    }

    /// How it ended, or `None` while it runs.
    pub fn exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        if self.status.is_none()
            && let Some(status) = self.child.try_wait()?
        {
            self.status = Some(self.keeper.as_mut().map_or(Ok(status), Keeper::command_status)?);
        }
        Ok(self.status)
    }

    /// Waits for its end, for `timeout`, or for `stop` to be set. Nothing of it is left after.
    pub fn wait(mut self, timeout: Duration, stop: &AtomicBool) -> Result<Finished, WaitError> {
        let started = Instant::now();
        let mut counted = started;
        let mut finished = Finished::default();
        loop {
            match self.exit_status()? {
                Some(status) if status.success() => return Ok(finished),
                Some(status) => return Err(WaitError::Failed(status)),
                None if stop.load(Ordering::Relaxed) => return Err(WaitError::Interrupted),
                None if started.elapsed() > timeout => return Err(WaitError::TimedOut(timeout)),
                None => std::thread::sleep(POLL),
            }
            if let Some(tree) = self.tree.as_ref().filter(|_| counted.elapsed() > CENSUS) {
                finished.torchrun_ranks = finished.torchrun_ranks.max(tree.torchrun_ranks());
                counted = Instant::now();
            }
        }
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        if let Some(tree) = self.tree.take() {
            let patience = match &self.keeper {
                Some(keeper) => {
                    keeper.dismiss();
                    GRACE + KILL_PATIENCE
                }
                None => {
                    tree.ask_to_end();
                    GRACE
                }
            };
            let asked = Instant::now();
            while matches!(self.child.try_wait(), Ok(None)) && asked.elapsed() < patience {
                std::thread::sleep(POLL);
            }
            // Also behind a keeper, which may itself have been killed.
            tree.kill();
        }
        // Both fail only where it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
