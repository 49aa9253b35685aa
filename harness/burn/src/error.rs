//! Why there is no record, or no verdict.

use parity_import::recorded::RecordError;
use parity_render::RenderError;
use parity_spec::SpecError;

/// Its message names the cause, and the next step.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The training code, or what it was given, cannot be recorded.
    #[error("{0}")]
    Unrecordable(String),
    /// A file of tensors, of tokens or of settings cannot be read or written.
    #[error(transparent)]
    File(#[from] SpecError),
    /// A record cannot be read back.
    #[error(transparent)]
    Record(#[from] RecordError),
    /// The report cannot be written.
    #[error(transparent)]
    Report(#[from] RenderError),
    /// A record or the result cannot be written.
    #[error("cannot write {}: {cause}", path.display())]
    Unwritten {
        /// The file or the folder.
        path: std::path::PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) fn unrecordable<T>(problem: impl Into<String>) -> Result<T> {
    Err(Error::Unrecordable(problem.into()))
}

/// Replaces a file in one step.
pub(crate) fn write(path: &std::path::Path, text: &str) -> Result<()> {
    let written = parity_render::write_atomically(path, text.as_bytes());
    written.map_err(|cause| Error::Unwritten { path: path.into(), cause })
}
