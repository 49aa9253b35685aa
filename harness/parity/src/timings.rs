//! Where a run's time goes.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// A part of the work on a pair, in the order that they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Phase {
    /// The seed checkpoint and the tokens are made.
    Prepare,
    /// The arms run.
    Train,
    /// They run again, to show that they repeat themselves.
    Repeat,
    /// Honest runs are made, and turned into bounds.
    Noise,
    /// The checks run.
    Judge,
    /// Records are stored if they are to be kept, and scratch tensors are freed.
    Tidy,
}

impl Phase {
    /// Its key in a result's `timings`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prepare => "prepare",
            Self::Train => "train",
            Self::Repeat => "repeat",
            Self::Noise => "noise",
            Self::Judge => "judge",
            Self::Tidy => "tidy",
        }
    }
}

#[derive(Default)]
pub(crate) struct Timings(Mutex<BTreeMap<Phase, Duration>>);

impl Timings {
    pub(crate) fn add(&self, phase: Phase, time: Duration) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(phase).or_default() += time;
    }

    pub(crate) fn seconds(&self) -> BTreeMap<String, f64> {
        let times = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        times.iter().map(|(phase, time)| (phase.name().to_owned(), time.as_secs_f64())).collect()
    }
}
