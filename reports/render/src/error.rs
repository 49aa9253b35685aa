use std::fmt::Display;
use std::io;
use std::path::PathBuf;

/// Why a report was not written.
#[derive(Debug, thiserror::Error)]
pub enum RenderError {
    /// The file system refused a file. Any older file of that name is still whole.
    #[error("cannot write {}: {cause}", .path.display())]
    Write {
        /// The file, with the output folder before it.
        path: PathBuf,
        /// What the operating system said.
        cause: io::Error,
    },
    /// A result could not be put into one of the formats.
    #[error("cannot render {format}: {cause}")]
    Encode {
        /// As the message names it, such as `CSV` or `a plot`.
        format: &'static str,
        /// What that format's encoder said.
        cause: String,
    },
}

impl RenderError {
    pub(crate) fn encoding(format: &'static str, cause: impl Display) -> Self {
        Self::Encode { format, cause: cause.to_string() }
    }
}
