//! Two records and their noise in, a final verdict out.
//!
//! Every standard, bound and tolerance of `parity` is in this crate, in three steps:
//!
//! 1. [`choose_standard`] says what a pair is held to, before it runs.
//! 2. [`measure_noise`] turns honest runs into bounds, if that standard is noise.
//! 3. [`decide`] runs every check that the records allow, and gives the verdict.
//!
//! The judge trains nothing, and is never told about a planted fault.
//!
//! ```
//! use parity_judge::{Criterion, Evidence, Terms, decide};
//! use parity_schema::record::{ArmRecord, Curve, Record};
//! use parity_schema::result::{PairResult, Verdict};
//!
//! let arm = |loss: f64| {
//!     let curve = Curve { steps: vec![1], loss: vec![loss], grad_norm: Vec::new() };
//!     ArmRecord::new(Record { curve, ..Record::default() })
//! };
//! let baseline = arm(2.5);
//! let candidate = arm(2.6);
//! let terms = Terms::new(Criterion::Tolerance { atol: 0.01, rtol: 0.0 });
//! let heading = PairResult::unjudged("example".into(), "a vs b".into(), terms.expected());
//! let result = decide(&Evidence::new(Some(&baseline), &candidate, &terms), heading);
//! assert_eq!(result.verdict, Verdict::Diverged);
//! ```

pub mod adamw;
pub mod attached;
mod case;
mod checks;
mod comparison;
mod coverage;
mod evidence;
mod findings;
mod format;
mod goldens;
mod layers;
mod noise;
mod precision;
mod released;
mod routing;
mod samples;
mod skips;
mod standard;
mod steps;
mod tensors;
pub mod traces;
mod verdict;

pub use parity_import::{logs, recorded};
pub use parity_schema::arm::Declared;

pub use self::case::{JudgeError, Standard};
pub use self::checks::{collectives_due, collectives_due_with};
pub use self::comparison::{Comparison, Subject, parting_step};
pub use self::evidence::{AskedSteps, Divergence, Evidence, Terms};
pub use self::goldens::{ALL_DATA, Accepted, ArmGolden, Goldens};
pub use self::noise::{
    Band, BaselineRerun, Look, Noise, NoiseError, NoiseSource, Perturbation, Reference,
    ReferenceRuns, Replayer, RerunError, Rounding, ShadowPerturbation, Shadowing, is_near_miss,
    measure_noise, needs_own_rounding, repeats_candidate,
};
pub use self::released::{Arm, Pair, judge};
pub use self::skips::skipped_steps;
pub use self::standard::{
    ArmPlan, Choice, Code, Criterion, Expect, NoNoiseSource, NoiseAtHand, PairPlan, choose_standard,
};
pub use self::verdict::decide;

/// Reading a profiler trace with `parity_import`, and holding it to the rules in [`traces`].
pub mod profile {
    pub use parity_import::profile::*;

    pub use crate::traces::*;
}
