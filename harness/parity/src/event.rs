//! What a run tells its caller as it goes.

use std::time::Duration;

use parity_schema::arm::Precision;
use parity_schema::judged::JudgedPair;

use crate::Phase;

/// Pairs run side by side, so events come from several threads.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The first event of a run.
    #[non_exhaustive]
    Started {
        /// How many there are to judge.
        pairs: usize,
        /// What the built-in engine computes on, in words.
        device: &'a str,
    },
    /// [`Options::resume`](crate::Options::resume) found no unfinished run, so every pair runs.
    NothingToResume,
    /// The work on a pair has reached a phase.
    #[non_exhaustive]
    Phase {
        /// That phase.
        phase: Phase,
    },
    /// A new guess of how long the whole run will still take, from its pace so far.
    #[non_exhaustive]
    TimeLeft {
        /// `None` once it has done more than was planned, as after a near miss.
        time: Option<Duration>,
    },
    /// The built-in engine has finished a step.
    #[non_exhaustive]
    Step {
        /// The name of the arm, or the purpose of the run.
        run: &'a str,
        /// What it computes in.
        precision: Precision,
        /// Counted from 1.
        step: usize,
        /// The step that this run ends with.
        last_step: usize,
    },
    /// A trainer's command is about to run.
    #[non_exhaustive]
    Command {
        /// The name of its arm.
        arm: &'a str,
        /// What the run is for, unless it is the arm's own.
        purpose: Option<&'a str>,
        /// Whether `parity` attaches to it.
        is_attached: bool,
    },
    /// A pair has its final result.
    #[non_exhaustive]
    PairFinished {
        /// That result.
        pair: &'a JudgedPair,
        /// Whether it comes from the run that was resumed.
        was_kept: bool,
    },
}

pub(crate) type Listener<'a> = dyn Fn(Event) + Sync + 'a;
