//! The evidence as the checks see it: always two arms, and each bound at hand.

use std::fmt;

use parity_schema::record::ArmRecord;
use parity_schema::settings::Training;
use parity_spec::{SpecError, Table};

use crate::noise::{NormNoise, Parting, Shadowed, SiteNoise};
use crate::{AskedSteps, Band, Comparison};

/// Why two records allow no verdict.
#[derive(Debug, thiserror::Error)]
pub enum JudgeError {
    /// One of their files of tensors cannot be read.
    #[error(transparent)]
    Unreadable(#[from] SpecError),
    /// They hold too little, in the way that this says.
    #[error("{0}")]
    NothingToCompare(String),
}

/// A [`Criterion`](crate::Criterion), with the band that was measured for it.
pub enum Standard {
    /// Equal bits.
    Bitwise,
    /// Equal to the precision that the logs print.
    Printed,
    /// The loss within `atol + rtol * |baseline|`.
    Tolerance {
        /// In units of the loss.
        atol: f64,
        /// As a share of the baseline's loss.
        rtol: f64,
    },
    /// Within what honest runs differ by.
    Noise(Band),
}

pub(crate) struct Case<'a> {
    pub(crate) baseline: &'a ArmRecord,
    pub(crate) candidate: &'a ArmRecord,
    pub(crate) standard: &'a Standard,
    /// In order of steps.
    pub(crate) comparisons: &'a [Comparison],
    pub(crate) table: Option<&'a Table>,
    pub(crate) training: Option<&'a Training>,
    /// By how many steps one arm may end before the other.
    pub(crate) slack: i64,
    pub(crate) asked_steps: Option<AskedSteps>,
    /// Present if the baseline was run in the candidate's shadow. Its curve is then that run's.
    pub(crate) shadow: Option<&'a Shadowed>,
    /// Present if the baseline's activations were sampled from the candidate's weights.
    pub(crate) sites: Option<&'a SiteNoise>,
    /// Present if the baseline has each gradient's norm between its probes.
    pub(crate) norms: Option<&'a NormNoise>,
    /// Present if the arms honestly skipped different steps.
    pub(crate) parting: Option<&'a Parting>,
}

impl<'a> Case<'a> {
    /// The candidate comes first, and so do its findings.
    pub(crate) fn arms(&self) -> [(Side, &'a ArmRecord); 2] {
        [(Side::Candidate, self.candidate), (Side::Baseline, self.baseline)]
    }

    /// As [`Self::arms`], each followed by the other arm.
    pub(crate) fn arms_with_others(&self) -> [(Side, &'a ArmRecord, &'a ArmRecord); 2] {
        [
            (Side::Candidate, self.candidate, self.baseline),
            (Side::Baseline, self.baseline, self.candidate),
        ]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Baseline,
    Candidate,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Baseline => "baseline",
            Self::Candidate => "candidate",
        })
    }
}
