//! What two first runs of a recorder say, before any shadow run: whether more runs are
//! needed, whether they can be made, and how.

mod keeping;
mod repetition;
mod state;

use std::collections::BTreeMap;

use parity_schema::record::ArmRecord;
use parity_schema::recording::{RecordedStep, Recording};
use parity_schema::result::Check;
use parity_schema::words::{listed, named_steps};

pub use self::keeping::{ShadowGap, kept_steps};
pub use self::repetition::check_repeats;
use self::repetition::{Part, parting};
pub(crate) use self::repetition::{Repetition, check_repetition, check_shadow_repeats, owes_bits};
pub use self::state::{State, check_state};
use crate::case::Side;
use crate::format::Format;
use crate::noise::norm_gap;
use crate::{Evidence, JudgeError, steps};

/// Clipping by hand leaves less than this share of the gap between two arms' norms.
const HAND_CLIP_SHARE: f64 = 0.5;
/// The second update is the first that an optimizer's moments go into.
const LEAST_TRAINED_STEPS: usize = 2;

/// Present if the arm's script knew nothing of being recorded.
pub(crate) fn recording(arm: &ArmRecord) -> Option<&Recording> {
    arm.observed.recording.as_ref().filter(|recording| recording.is_attached)
}

/// What the Python package says of one step, whether it was attached or called.
pub(crate) fn recorded(arm: &ArmRecord, step: i64) -> Option<&RecordedStep> {
    arm.observed.recording.as_ref()?.at(step)
}

/// Whether two attached arms have equal bits at every step, so that no noise is needed.
pub fn are_identical(baseline: &ArmRecord, candidate: &ArmRecord) -> bool {
    recording(baseline).is_some()
        && recording(candidate).is_some()
        && baseline.measured.curve.steps == candidate.measured.curve.steps
        && baseline.measured.digests.weights == candidate.measured.digests.weights
        && parting(baseline, candidate, &Part::ALL).is_none()
}

/// Whether the baseline can take the candidate's tensors: both keep them as they export them, or
/// else both in one form of their own.
pub fn can_follow(baseline: &ArmRecord, candidate: &ArmRecord) -> bool {
    let recordings =
        baseline.observed.recording.as_ref().zip(candidate.observed.recording.as_ref());
    recordings.is_some_and(|(one, other)| {
        (one.can_follow && other.can_follow)
            || (one.own_form.is_some() && one.own_form == other.own_form)
    })
}

/// Whether two arms come by one format in one way, and so round in the same places.
pub(crate) fn round_alike(one: &ArmRecord, other: &ArmRecord) -> bool {
    let way = |arm: &ArmRecord| {
        let recording = arm.observed.recording.as_ref();
        (Format::chosen(arm), recording.map(|it| (it.autocasts, it.has_coarse_weights)))
    };
    way(one) == way(other)
}

/// Whether the verdict is known with no further run: the arms are equal, or cannot be judged.
pub fn is_settled(evidence: &Evidence) -> bool {
    let is_identical = evidence.baseline.is_some_and(|it| are_identical(it, evidence.candidate));
    let needs_samples = evidence.terms.require.contains(&Check::Activations);
    (is_identical && !needs_samples) || check_readable(evidence).is_err()
}

/// Whether the arms' gradients were read at different points, and agree far better where their
/// optimizers get them. One arm then clips by hand, and can be seen only after that.
pub fn clips_by_hand(baseline: &ArmRecord, candidate: &ArmRecord) -> bool {
    let (Some(one), Some(other)) = (recording(baseline), recording(candidate)) else {
        return false;
    };
    let mut as_read = 0.0;
    let mut as_used = 0.0;
    for (due, seen) in one.steps.iter().zip(&other.steps) {
        let norm = |arm: &ArmRecord| arm.measured.curve.at(due.step)?.1;
        let norms = norm(baseline).zip(norm(candidate)).zip(due.used_norm.zip(seen.used_norm));
        if let Some((read, used)) = norms.filter(|_| due.reads_early != seen.reads_early) {
            as_read += norm_gap(read.0, read.1);
            as_used += norm_gap(used.0, used.1);
        }
    }
    as_used < HAND_CLIP_SHARE * as_read
}

/// The steps at which an arm's loss scaler found gradients that were not finite, and made no update.
pub fn skipped_steps(arm: &ArmRecord) -> Vec<i64> {
    let scaled = recording(arm).into_iter().flat_map(|it| &it.steps).filter(|it| it.has_scaler);
    let has_no_norm = |step: &i64| matches!(arm.measured.curve.at(*step), Some((_, None)));
    scaled.map(|recorded| recorded.step).filter(has_no_norm).collect()
}

/// Fails unless the candidate trained for some steps, and still did at the end. A scaler would hide
/// gradients that are never finite.
pub(crate) fn check_trains(candidate: &ArmRecord) -> Result<(), JudgeError> {
    let skipped = skipped_steps(candidate);
    let steps = &candidate.measured.curve.steps;
    let ends_skipping = steps.iter().rev().take(2).all(|step| skipped.contains(step));
    let trained = steps.len() - skipped.len();
    if skipped.is_empty() || (trained >= LEAST_TRAINED_STEPS && !ends_skipping) {
        return Ok(());
    }
    Err(JudgeError::NothingToCompare(format!(
        "the candidate's loss scaler skipped {} of {}, for gradients that were not finite; compare \
         more steps, so that its scale can settle, or else look for a NaN",
        named_steps(&skipped),
        steps.len()
    )))
}

/// Settings that differ between the arms, and that the run may not have shown.
pub(crate) fn other_settings(baseline: &ArmRecord, candidate: &ArmRecord) -> Vec<String> {
    let (Some(due), Some(seen)) = (recording(baseline), recording(candidate)) else {
        return Vec::new();
    };
    let mut notes = Vec::new();
    let limit = |recording: &Recording| recording.steps.iter().find_map(|step| step.clip_norm);
    if let Some((due, seen)) = limit(due).zip(limit(seen)).filter(|(due, seen)| due != seen) {
        notes.push(format!("the candidate clips to a norm of {seen}, and the baseline to {due}"));
    }
    notes
}

/// The baseline's names for those of the candidate's weights that it names otherwise. They are
/// known by their starting values, and equal ones by their order.
pub fn renaming(baseline: &ArmRecord, candidate: &ArmRecord) -> BTreeMap<String, String> {
    let in_order = |arm: &ArmRecord, other: &ArmRecord| -> Vec<(String, String)> {
        let digests = &arm.measured.digests.weights;
        let names = recording(arm).into_iter().flat_map(|it| &it.tensors).map(|it| &it.name);
        let own = names.filter(|name| !other.measured.digests.weights.contains_key(*name));
        own.filter_map(|name| Some((name.clone(), digests.get(name)?.clone()))).collect()
    };
    let mut by_digest: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (name, digest) in in_order(baseline, candidate).into_iter().rev() {
        by_digest.entry(digest).or_default().push(name);
    }
    let unmatched = in_order(candidate, baseline).into_iter();
    unmatched
        .filter_map(|(name, digest)| Some((name, by_digest.get_mut(&digest)?.pop()?)))
        .collect()
}

/// Fails if the records are too short, or an attached arm's trained weights could not all be read.
pub(crate) fn check_readable(evidence: &Evidence) -> Result<(), JudgeError> {
    steps::check_length(evidence)?;
    let baseline = evidence.baseline.map(|arm| (Side::Baseline, arm));
    for (side, arm) in baseline.into_iter().chain([(Side::Candidate, evidence.candidate)]) {
        let Some(recording) = recording(arm) else { continue };
        let trained = recording.tensors.iter().filter(|tensor| tensor.is_trained);
        let unread = &recording.unread.weights;
        let names: Vec<String> =
            trained.map(|it| it.name.clone()).filter(|name| unread.contains_key(name)).collect();
        if let Some(first) = names.first() {
            return Err(unreadable(side, &names, &unread[first]));
        }
        // Copies that start unequal are a bug only if they are as large as the baseline's weights.
        let elements = |arm: &ArmRecord| -> Option<u64> {
            Some(arm.observed.recording.as_ref()?.tensors.iter().map(|it| it.elements).sum())
        };
        let is_whole =
            side == Side::Candidate && evidence.baseline.and_then(elements) == elements(arm);
        if !recording.unequal_at_start.is_empty() && !is_whole {
            let why = "its ranks start with different values, as shards that were cut by hand do; \
                       make them DTensors, or else give every rank the same weights";
            return Err(unreadable(side, &recording.unequal_at_start, why));
        }
    }
    Ok(())
}

fn unreadable(side: Side, names: &[String], why: &str) -> JudgeError {
    JudgeError::NothingToCompare(format!(
        "no check was run, because the {side}'s {} cannot be read: {why}",
        listed(names)
    ))
}

/// Fails if two attached arms have no weight in common, and so cannot be held to each other.
pub(crate) fn check_names(baseline: &ArmRecord, candidate: &ArmRecord) -> Result<(), JudgeError> {
    let [due, seen] = [baseline, candidate].map(|arm| &arm.measured.digests.weights);
    match (due.keys().next(), seen.keys().next()) {
        (Some(one), Some(other)) if !due.keys().any(|name| seen.contains_key(name)) => {
            Err(JudgeError::NothingToCompare(format!(
                "the arms' weights have neither names nor values in common, as {one} and {other} \
                 show; start both from one checkpoint"
            )))
        }
        _ => Ok(()),
    }
}

/// The gradients that either arm could not read, with the reasons.
pub(crate) fn unread_gradients<'a>(
    baseline: &'a ArmRecord,
    candidate: &'a ArmRecord,
) -> BTreeMap<&'a str, &'a str> {
    let recordings = [baseline, candidate].into_iter().filter_map(recording);
    let unread = recordings.flat_map(|recording| &recording.unread.gradients);
    unread.map(|(name, why)| (name.as_str(), why.as_str())).collect()
}
