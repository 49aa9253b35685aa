//! Where in a scenario something is written.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use crate::Error;

/// Enough to recognise a line, and little enough for one line of a terminal.
const EXCERPT_CHARS: usize = 120;

/// A line of a scenario. It prints as `FILE:LINE`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The scenario, as it was named.
    pub path: PathBuf,
    /// Counted from 1.
    pub line: usize,
    /// The start of that line.
    pub excerpt: String,
}

impl Location {
    pub(crate) fn refuse(&self, problem: impl Display) -> Error {
        Error::Scenario { location: self.clone(), problem: problem.to_string() }
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.path.display(), self.line)
    }
}

/// A scenario's text.
pub(super) struct Source<'a> {
    path: &'a Path,
    pub(super) text: &'a str,
    line_starts: Vec<usize>,
}

impl<'a> Source<'a> {
    pub(super) fn new(text: &'a str, path: &'a Path) -> Self {
        let later_starts = text.match_indices('\n').map(|(offset, _)| offset + 1);
        Self { path, text, line_starts: [0].into_iter().chain(later_starts).collect() }
    }

    /// The line that holds the byte at `offset`.
    pub(super) fn locate(&self, offset: usize) -> Location {
        let line = self.line_starts.partition_point(|&start| start <= offset);
        let rest = self.text[self.line_starts[line - 1]..].chars();
        let excerpt = rest.take_while(|&c| c != '\n').take(EXCERPT_CHARS).collect();
        Location { path: self.path.to_owned(), line, excerpt }
    }

    pub(super) fn refuse(&self, offset: usize, problem: impl Display) -> Error {
        self.locate(offset).refuse(problem)
    }
}
