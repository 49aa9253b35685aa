//! Exit codes, and the errors that end a command.

use std::fmt::{self, Display};
use std::path::Path;

use parity_schema::result::{RunResult, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Passed = 0,
    Failed = 1,
    BadInput = 2,
    CouldNotRun = 3,
    Interrupted = 130,
}

impl Exit {
    pub(crate) fn of(result: &RunResult, no_skip: bool) -> Self {
        let count = |verdict| result.pairs.iter().filter(|pair| pair.verdict == verdict).count();
        let skipped = count(Verdict::Skipped);
        if count(Verdict::Error) > 0 || skipped == result.pairs.len() || no_skip && skipped > 0 {
            Self::CouldNotRun
        } else if result.pairs.iter().filter(|pair| !pair.passed).count() > skipped {
            Self::Failed
        } else {
            Self::Passed
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub(crate) exit: Exit,
    message: String,
}

pub(crate) type Result<T, E = Problem> = std::result::Result<T, E>;

pub(crate) fn bad_input(message: impl Display) -> Problem {
    Problem { exit: Exit::BadInput, message: message.to_string() }
}

pub(crate) fn could_not_run(message: impl Display) -> Problem {
    Problem { exit: Exit::CouldNotRun, message: message.to_string() }
}

pub(crate) fn unwritten(path: &Path) -> impl Fn(std::io::Error) -> Problem {
    move |error| could_not_run(format!("cannot write {}: {error}", path.display()))
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
