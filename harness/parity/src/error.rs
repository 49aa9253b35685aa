//! Why a command ended with no result, or a pair with no verdict.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parity_engine::EngineError;
use parity_import::profile::ProfileError;
use parity_import::recorded::RecordError;
use parity_judge::NoiseError;
use parity_render::RenderError;
use parity_spec::SpecError;

use crate::Location;

/// The result of anything here that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message names the cause and the next step. It can be cloned, because every pair that shares
/// an arm shares that arm's failure.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A line of a scenario cannot be honoured.
    #[error("{location}: {problem}\n  line {} | {}", location.line, location.excerpt)]
    Scenario {
        /// The line.
        location: Location,
        /// What is wrong with it.
        problem: String,
    },
    /// An option, or what it names, cannot be honoured.
    #[error("{0}")]
    BadInput(String),
    /// A config, a checkpoint or a text file cannot be read.
    #[error(transparent)]
    File(Arc<SpecError>),
    /// A log or a record folder cannot be read.
    #[error(transparent)]
    Record(Arc<RecordError>),
    /// A profiler trace cannot be read.
    #[error(transparent)]
    Trace(Arc<ProfileError>),
    /// Another run holds this output folder.
    #[error("another run is using {}; wait, or choose another --out", .0.display())]
    Busy(PathBuf),
    /// This machine lacks something, or could not do something.
    #[error("{0}")]
    Machine(String),
    /// A file or a folder cannot be written.
    #[error("cannot write {}: {cause}", path.display())]
    Write {
        /// The file or the folder.
        path: PathBuf,
        /// What the system said.
        cause: Arc<io::Error>,
    },
    /// The reports cannot be written.
    #[error(transparent)]
    Report(Arc<RenderError>),
    /// The built-in engine, or one of its workers, failed.
    #[error(transparent)]
    Engine(Arc<EngineError>),
    /// A trainer's command failed, or left no record.
    #[error("{0}")]
    Trainer(String),
    /// A pair's noise could not be measured.
    #[error(transparent)]
    Noise(Arc<NoiseError>),
    /// One run of a pair failed.
    #[error("{run}: {cause}")]
    InRun {
        /// The name of the arm, or the purpose of the run.
        run: String,
        /// How it failed.
        cause: Box<Error>,
    },
}

impl Error {
    /// Whether the input is at fault, so that trying again as it is cannot help.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Scenario { .. }
            | Self::BadInput(_)
            | Self::File(_)
            | Self::Record(_)
            | Self::Trace(_)
            | Self::Noise(_) => true,
            Self::Busy(_)
            | Self::Machine(_)
            | Self::Write { .. }
            | Self::Report(_)
            | Self::Engine(_)
            | Self::Trainer(_) => false,
            Self::InRun { cause, .. } => cause.is_bad_input(),
        }
    }

    pub(crate) fn bad_input(problem: impl Display) -> Self {
        Self::BadInput(problem.to_string())
    }

    /// `flaw` is the judge's, and follows the run's name.
    pub(crate) fn unfit_noise(run: &str, flaw: &str) -> Self {
        Self::BadInput(format!(
            "the noise run {run} {flaw}; give whole, honest variants of the baseline"
        ))
    }

    pub(crate) fn machine(problem: impl Display) -> Self {
        Self::Machine(problem.to_string())
    }

    /// For `map_err`.
    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Write { path: path.to_owned(), cause: Arc::new(error) }
    }

    pub(crate) fn in_run(self, run: &str) -> Self {
        Self::InRun { run: run.to_owned(), cause: Box::new(self) }
    }
}

macro_rules! wraps {
    ($($variant:ident($cause:ty)),+) => {$(
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Self {
                Self::$variant(Arc::new(cause))
            }
        }
    )+};
}

wraps! {
    File(SpecError), Record(RecordError), Trace(ProfileError), Report(RenderError),
    Engine(EngineError), Noise(NoiseError)
}
