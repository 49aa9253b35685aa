//! Whether an attached command gives the same bits again. If not, a gap may be of chance.

use std::collections::BTreeSet;

use parity_schema::record::ArmRecord;

use super::{recorded, recording};
use crate::JudgeError;
use crate::case::Side;
use crate::comparison::{curve_bits, first_difference};

const SEED_ADVICE: &str = "seed every generator that it draws from, and keep the time and the \
                           process id out of its seeds";

/// What two runs may have other bits in, in the order of a step.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Loss,
    Gradients,
    Update,
}

impl Part {
    pub(super) const ALL: [Self; 3] = [Self::Loss, Self::Gradients, Self::Update];

    fn name(self) -> &'static str {
        match self {
            Self::Loss => "loss",
            Self::Gradients => "gradients",
            Self::Update => "update",
        }
    }

    fn differs(self, one: &ArmRecord, other: &ArmRecord, step: i64) -> bool {
        let loss = |arm: &ArmRecord| curve_bits(&arm.measured, step).map(|(loss, _)| loss);
        let gradients = |arm| recording(arm)?.at(step)?.gradients.as_ref();
        let updated = |arm: &ArmRecord| arm.measured.digests.updated.get(&step).cloned();
        match self {
            Self::Loss => loss(one) != loss(other),
            Self::Gradients => gradients(one) != gradients(other),
            Self::Update => updated(one) != updated(other),
        }
    }
}

/// The first step at which two runs have other bits in one of `parts`, and which that is.
pub(super) fn parting(one: &ArmRecord, other: &ArmRecord, parts: &[Part]) -> Option<(i64, Part)> {
    one.measured.curve.steps.iter().find_map(|&step| {
        let part = parts.iter().find(|part| part.differs(one, other, step))?;
        Some((step, *part))
    })
}

/// How a second run of an attached command is to be held to its first.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Repetition {
    /// It was left to itself.
    Free,
    /// It followed another run, and so has only its first step from the same weights.
    Shadow,
}

/// Fails if a second run of the candidate's command does not repeat the first. `reads_alike` says
/// that both read their gradients at the same point, and under the same names.
pub fn check_repeats(
    first: &ArmRecord,
    again: &ArmRecord,
    reads_alike: bool,
) -> Result<(), JudgeError> {
    check_repetition(Side::Candidate, first, again, Repetition::Free, reads_alike)
}

pub(crate) fn check_repetition(
    side: Side,
    first: &ArmRecord,
    again: &ArmRecord,
    repetition: Repetition,
    reads_alike: bool,
) -> Result<(), JudgeError> {
    if recording(first).is_none() {
        return Ok(());
    }
    let refuse = |what: String, advice: &str| Err(does_not_repeat(side, &what, advice));
    let is_due = |step: i64| matches!(repetition, Repetition::Free) || step == 1;
    let starts = |arm: &ArmRecord| -> BTreeSet<String> {
        arm.measured.digests.weights.values().cloned().collect()
    };
    if matches!(repetition, Repetition::Free) && starts(first) != starts(again) {
        let advice =
            format!("{SEED_ADVICE}. If it resumes from what it saved, have it start afresh");
        return refuse("it starts from other weights".into(), &advice);
    }
    let batches = [first, again].map(|arm| &arm.measured.digests.batches);
    // A batch may depend on the weights, as generated text does.
    if let Some(step) = first_difference(batches[0], batches[1]).filter(|&step| is_due(step)) {
        return refuse(format!("it has another batch at step {step}"), SEED_ADVICE);
    }
    let parts: &[Part] = match repetition {
        _ if !reads_alike => &[Part::Loss],
        Repetition::Free => &Part::ALL,
        Repetition::Shadow => &[Part::Loss, Part::Gradients],
    };
    let parted = parting(first, again, parts).filter(|&(step, _)| is_due(step));
    match parted.filter(|_| owes_bits(first)) {
        Some((step, part)) => Err(other_bits(side, part, step)),
        None => Ok(()),
    }
}

/// Whether a second run of its command must give the same bits.
pub(crate) fn owes_bits(arm: &ArmRecord) -> bool {
    let mut controls = arm.observed.run.iter().flat_map(|run| &run.controls);
    recording(arm).is_some() && controls.any(|it| it == "deterministic" || it == "repeatable")
}

/// Fails unless a second plain shadow was seen at no distance from the first, at each of `steps`.
pub(crate) fn check_shadow_repeats(again: &ArmRecord, steps: &[i64]) -> Result<(), JudgeError> {
    let repeats = |step: i64| {
        let gaps = recorded(again, step).map(|recorded| &recorded.gradient_distances);
        gaps.is_some_and(|gaps| !gaps.is_empty() && !gaps.values().any(|&gap| gap > 0.0))
    };
    match steps.iter().find(|&&step| !repeats(step)) {
        Some(&step) => Err(other_bits(Side::Baseline, Part::Gradients, step)),
        None => Ok(()),
    }
}

fn other_bits(side: Side, part: Part, step: i64) -> JudgeError {
    does_not_repeat(
        side,
        &format!("it has other bits in its {} at step {step}", part.name()),
        &format!("{SEED_ADVICE}. If a kernel has no fixed order, allow that with --keep-kernels"),
    )
}

fn does_not_repeat(side: Side, what: &str, advice: &str) -> JudgeError {
    JudgeError::NothingToCompare(format!(
        "the {side}'s command does not repeat itself: run again, {what}; {advice}"
    ))
}
