//! Which of the candidate's tensors are held to which.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parity_schema::record::{Probe, Record};
use serde::{Deserialize, Serialize};

use crate::Rounding;

/// The tensors of a probe that one comparison is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    /// Before clipping.
    Gradients,
    /// Those that the step started from.
    Weights,
}

impl Subject {
    pub(crate) fn files(self, probe: &Probe) -> &[PathBuf] {
        match self {
            Self::Gradients => &probe.gradients,
            Self::Weights => &probe.weights,
        }
    }
}

/// What the candidate's probe at `step` is held to.
pub struct Comparison {
    /// A step at which the candidate has a probe.
    pub step: i64,
    /// The tensors that are compared.
    pub subject: Subject,
    /// The baseline's own probe, or its replay of the step from the candidate's weights.
    pub baseline: Probe,
    /// `None` asks for equal bits.
    pub rounding: Option<Rounding>,
}

impl Comparison {
    /// Whatever both records hold at the same steps, with no rounding allowed yet.
    pub fn direct(baseline: &Record, candidate: &Record) -> Vec<Self> {
        let mut all = Vec::new();
        for (&step, probe) in &baseline.probes {
            for subject in [Subject::Weights, Subject::Gradients] {
                let holds = |probe: &Probe| !subject.files(probe).is_empty();
                if holds(probe) && candidate.probes.get(&step).is_some_and(holds) {
                    all.push(Self { step, subject, baseline: probe.clone(), rounding: None });
                }
            }
        }
        all
    }
}

/// The first step whose loss, norm or new weights have other bits in one record than in the other.
/// Under exact arithmetic, a closer look at that step names the op at fault.
pub fn parting_step(baseline: &Record, candidate: &Record) -> Option<i64> {
    let differs = |&step: &i64| {
        curve_bits(baseline, step) != curve_bits(candidate, step)
            || baseline.digests.updated.get(&step) != candidate.digests.updated.get(&step)
    };
    baseline.curve.steps.iter().copied().find(differs)
}

/// Of a step's loss and norm. NaN has many spellings, which all count as one.
pub(crate) fn curve_bits(record: &Record, step: i64) -> Option<(u64, Option<u64>)> {
    let bits = |value: f64| if value.is_nan() { f64::NAN.to_bits() } else { value.to_bits() };
    let (loss, norm) = record.curve.at(step)?;
    Some((bits(loss), norm.map(bits)))
}

/// The first step that both have a digest of, and at which those differ.
pub(crate) fn first_difference(
    one: &BTreeMap<i64, String>,
    other: &BTreeMap<i64, String>,
) -> Option<i64> {
    let differing =
        one.iter().find(|(step, digest)| other.get(step).is_some_and(|theirs| theirs != *digest));
    differing.map(|(step, _)| *step)
}
