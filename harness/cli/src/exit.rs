//! Exit codes.

use parity_harness::{Error, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Passed = 0,
    Failed = 1,
    BadInput = 2,
    CouldNotRun = 3,
    Interrupted = 130,
}

impl From<Status> for Exit {
    fn from(status: Status) -> Self {
        match status {
            Status::Passed => Self::Passed,
            Status::Failed => Self::Failed,
            Status::CouldNotRun => Self::CouldNotRun,
            Status::Interrupted => Self::Interrupted,
        }
    }
}

impl From<&Error> for Exit {
    fn from(error: &Error) -> Self {
        if error.is_bad_input() { Self::BadInput } else { Self::CouldNotRun }
    }
}
