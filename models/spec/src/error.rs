use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A file that cannot be used, with the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct SpecError {
    path: PathBuf,
    problem: String,
}

impl SpecError {
    pub(crate) fn new(path: &Path, problem: impl Display) -> Self {
        Self { path: path.to_owned(), problem: problem.to_string() }
    }

    /// The same problem, told of the `original` that the file was copied from.
    pub fn in_original(self, original: &Path) -> Self {
        Self { path: original.to_owned(), ..self }
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |error| match error.kind() {
            std::io::ErrorKind::NotFound => {
                Self::new(path, "there is no such file; check the path")
            }
            _ => Self::new(path, format!("cannot read it: {error}")),
        }
    }

    pub(crate) fn writing<E: Display>(path: &Path) -> impl Fn(E) -> Self {
        move |error| Self::new(path, format!("cannot write it: {error}"))
    }
}
