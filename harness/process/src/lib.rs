//! The one supervisor of child processes, for trainers' commands and the engine's workers.
//!
//! A [`Supervised`] process writes its output to a log, and does not outlive its value.

mod log;
mod tree;

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use self::log::log_tail;
use self::tree::Tree;

/// Short enough that nobody waits for it, and long enough to cost no processor time.
const POLL: Duration = Duration::from_millis(10);
/// What a launcher gets to stop its remote tasks.
const GRACE: Duration = Duration::from_secs(3);

/// What is stopped together with a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// The process alone, at once. It stays in our process group, so a signal to ours reaches it.
    Process,
    /// All that it started too. They are asked to end before they are killed.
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

/// A running process, which is stopped when this is dropped.
pub struct Supervised {
    child: Child,
    tree: Option<Tree>,
}

impl Supervised {
    /// Starts `command` with no input. Both of its output streams are appended to `log`.
    pub fn spawn(mut command: Command, log: &Path, reach: Reach) -> io::Result<Self> {
        let output = File::options().create(true).append(true).open(log)?;
        command.stdin(Stdio::null());
        command.stdout(output.try_clone()?);
        command.stderr(output);
        match reach {
            Reach::Process => Ok(Self { child: command.spawn()?, tree: None }),
            Reach::Descendants => {
                let (child, tree) = Tree::spawn(command, log)?;
                Ok(Self { child, tree: Some(tree) })
            }
        }
    }

    /// How it ended, or `None` while it runs.
    pub fn exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.child.try_wait()
    }

    /// Waits for its end, for `timeout`, or for `stop` to be set. Nothing of it is left after.
    pub fn wait(mut self, timeout: Duration, stop: &AtomicBool) -> Result<(), WaitError> {
        let started = Instant::now();
        loop {
            match self.exit_status()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => return Err(WaitError::Failed(status)),
                None if stop.load(Ordering::Relaxed) => return Err(WaitError::Interrupted),
                None if started.elapsed() > timeout => return Err(WaitError::TimedOut(timeout)),
                None => std::thread::sleep(POLL),
            }
        }
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        if let Some(tree) = self.tree.take() {
            tree.ask_to_end();
            let asked = Instant::now();
            while matches!(self.exit_status(), Ok(None)) && asked.elapsed() < GRACE {
                std::thread::sleep(POLL);
            }
            tree.kill();
        }
        // Both fail only where it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
