use std::fmt::Display;
use std::io;
use std::path::PathBuf;

/// Why a report was not written.
#[derive(Debug, thiserror::Error)]
pub enum RenderError {
    #[error("cannot write {}: {cause}", .path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot render {format}: {cause}")]
    Encode { format: &'static str, cause: String },
}

impl RenderError {
    pub(crate) fn encoding(format: &'static str, cause: impl Display) -> Self {
        Self::Encode { format, cause: cause.to_string() }
    }
}
