//! The run that is being recorded: a [`Pair`](crate::Pair)'s on this thread, or else the one that
//! `parity` started this process for.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::error::{Error, Result};
use crate::ledger::Ledger;
use crate::plan::Plan;
use crate::untrained::Untrained;

thread_local! {
    static OF_THREAD: RefCell<Option<Arc<Run>>> = const { RefCell::new(None) };
}

static OF_PROCESS: OnceLock<Option<Arc<Run>>> = OnceLock::new();

pub(crate) struct Run {
    /// An error ends the recording.
    ledger: Mutex<Result<Ledger>>,
    /// Whether it has the process to itself, and so may end that.
    is_command: bool,
}

/// Training has no way to return an error, and `parity` shows a command's last words.
fn end_command(error: &Error) -> ! {
    eprintln!("parity-burn: {error}");
    std::process::exit(1)
}

/// Puts back the thread's earlier run, also after a panic.
struct Restore(Option<Arc<Run>>);

impl Drop for Restore {
    fn drop(&mut self) {
        OF_THREAD.set(self.0.take());
    }
}

impl Run {
    fn new(plan: Plan, is_command: bool) -> Arc<Self> {
        Arc::new(Self { ledger: Mutex::new(Ok(Ledger::new(plan))), is_command })
    }

    pub(crate) fn current() -> Option<Arc<Self>> {
        let of_process = || {
            let plan = Plan::from_environment().unwrap_or_else(|error| end_command(&error));
            plan.map(|plan| Self::new(plan, true))
        };
        OF_THREAD.with_borrow(Clone::clone).or_else(|| OF_PROCESS.get_or_init(of_process).clone())
    }

    /// Records whatever `train` does on this thread.
    pub(crate) fn of_closure(plan: Plan, train: &dyn Fn()) -> Result<Untrained> {
        let run = Self::new(plan, false);
        let restore = Restore(OF_THREAD.replace(Some(run.clone())));
        train();
        drop(restore);
        let ended = Err(Error::Unrecordable("the run has ended".into()));
        std::mem::replace(&mut *run.ledger(), ended)?.finish()
    }

    fn ledger(&self) -> MutexGuard<'_, Result<Ledger>> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` once the recording has ended, or if `work` ends it.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Ledger) -> Result<T>) -> Option<T> {
        let mut guard = self.ledger();
        let ledger = guard.as_mut().ok().filter(|ledger| !ledger.is_over())?;
        match work(ledger) {
            // A command of `parity compare` is stopped once it has been seen for long enough.
            Ok(_) if self.is_command && ledger.is_over() && ledger.plan.is_attached => {
                std::process::exit(0)
            }
            Ok(value) => Some(value),
            Err(error) if self.is_command => end_command(&error),
            Err(error) => {
                *guard = Err(error);
                None
            }
        }
    }
}
