//! Whole gradients, and recorded weights, tensor by tensor.

mod lasting;
mod norms;
mod report;
mod sight;

use std::collections::BTreeSet;

use parity_schema::record::ArmRecord;
use parity_schema::result::TensorGap;
use parity_schema::words::listed;
use parity_spec::{SpecError, TensorSet};

use self::lasting::Slopes;
use self::report::{MOST_FINDINGS, Topic, report};
pub(super) use self::sight::WeightsSeen;
use self::sight::{Bounds, claim_gradients};
use super::probes::Trained;
use crate::case::Case;
use crate::findings::{Findings, Symptom};
use crate::noise::TensorBound;
use crate::tensors::{Distance, for_each, global_norm, sort_backward};
use crate::{Comparison, Standard, Subject, attached};

/// A bound of a slope above this, with its noise, would miss a scale that is off by 25%.
const WIDE_SLOPE: f64 = 0.2;

/// A tensor against its bound, which it is mostly outside of.
#[derive(Clone)]
pub(super) struct Outlier<'a> {
    pub(super) name: &'a str,
    pub(super) shape: Vec<usize>,
    pub(super) distance: Distance,
    pub(super) bound: TensorBound,
    pub(super) is_gradient: bool,
    /// Whether it is a weight that is still as it was at the start.
    pub(super) is_unmoved: bool,
}

/// Returns what was seen of the weights, which is the update's to claim.
pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<WeightsSeen, SpecError> {
    check_ops(case, findings);
    let mut compared = Vec::new();
    let mut slopes = Slopes::default();
    for comparison in case.comparisons {
        if is_told_by_digests(case, comparison, findings) {
            continue;
        }
        let Some(bounds) = compare(case, comparison, &mut slopes, findings)? else { continue };
        let all_hold = bounds.all_hold;
        compared.push(bounds);
        // Once two arms have parted, what follows from their own weights says nothing new.
        if !all_hold {
            break;
        }
    }
    if compared.iter().all(|bounds| bounds.all_hold) {
        slopes.check(case, findings);
        norms::check(case, findings);
    }
    let trained = Trained::of(case)?;
    claim_gradients(case, &trained, &compared, findings);
    WeightsSeen::of(case, trained, &compared)
}

/// Says which gradients an arm could not read, if there are any.
pub(super) fn unread_words(case: &Case) -> Option<String> {
    let unread = attached::unread_gradients(case.baseline, case.candidate);
    let why = unread.values().next()?;
    let names: Vec<String> = unread.keys().map(|&name| name.to_owned()).collect();
    Some(format!("the gradient of {} cannot be read: {why}", listed(&names)))
}

fn check_ops(case: &Case, findings: &mut Findings) {
    let Some(step) = case.candidate.observed.ops_step else { return };
    let due = &case.baseline.measured.digests.ops;
    let seen = &case.candidate.measured.digests.ops;
    if let Some(((op, _), _)) = due.iter().zip(seen).find(|(due, seen)| due != seen) {
        let message = format!("the bits first part at step {step}, in {op}");
        findings.fail(Symptom::Gradients, Some(step), None, message);
    }
}

/// Where equal bits are due and the pair has failed, digests of the weights after every step have
/// already shown when those parted. Their later values would only hide the gradients.
fn is_told_by_digests(case: &Case, comparison: &Comparison, findings: &Findings) -> bool {
    let has_digest = |arm: &ArmRecord| {
        arm.measured.digests.updated.contains_key(&comparison.step.saturating_sub(1))
    };
    comparison.subject == Subject::Weights
        && matches!(case.standard, Standard::Bitwise)
        && findings.has_failure()
        && has_digest(case.baseline)
        && has_digest(case.candidate)
}

/// `None` if the candidate has no such probe.
fn compare<'a>(
    case: &Case,
    comparison: &'a Comparison,
    slopes: &mut Slopes,
    findings: &mut Findings,
) -> Result<Option<Bounds<'a>>, SpecError> {
    let Comparison { step, subject, .. } = *comparison;
    let Some(probe) = case.candidate.measured.probes.get(&step) else { return Ok(None) };
    let baseline = TensorSet::open(subject.files(&comparison.baseline))?;
    let candidate = TensorSet::open(subject.files(probe))?;
    let names: BTreeSet<&str> = baseline.names().chain(candidate.names()).collect();
    let unread = attached::unread_gradients(case.baseline, case.candidate);
    let is_read = |name: &&str| subject != Subject::Gradients || !unread.contains_key(name);
    let mut names: Vec<&str> = names.into_iter().filter(is_read).collect();
    sort_backward(&mut names, case.table, |name| name);
    let topic = Topic::of(comparison);
    let mut rounding = comparison.rounding.clone();
    if let Some(unmeasured) = rounding.as_mut().filter(|it| it.is_zero())
        && subject == Subject::Gradients
    {
        unmeasured.set_global_norm(global_norm(&baseline)?);
    }

    let mut tensors = Vec::new();
    let mut held = Vec::new();
    let mut unmatched = Vec::new();
    let known = case.shadow.filter(|_| subject == Subject::Gradients);
    let known = known.and_then(|shadow| shadow.distances.get(&step));
    let distance = |name: &str| match known {
        Some(known) => Ok(known.get(name).copied()),
        None => Distance::of(name, &baseline, &candidate),
    };
    let distances = for_each(names, distance)?;
    let matched = distances.iter().filter_map(|(name, it)| Some((*name, it.as_ref()?)));
    let rounding = rounding.map(|rounding| rounding.between(matched));
    for (name, distance) in distances {
        let Some(distance) = distance else {
            unmatched.push(name);
            continue;
        };
        let bound = match &rounding {
            Some(rounding) => rounding.hold(name, &distance),
            None => TensorBound::equal_bits(&distance),
        };
        tensors.push((name.to_owned(), if bound.is_true_zero { 0.0 } else { bound.bound }));
        findings.differs |= distance.gap != 0.0;
        let is_gradient = subject == Subject::Gradients;
        if is_gradient {
            add_row(step, name, &distance, bound, findings);
        }
        let is_unmoved =
            !bound.holds && !is_gradient && step > 1 && has_not_moved(case, name, &candidate)?;
        let shape = baseline.shape(name).unwrap_or_default().to_vec();
        held.push(Outlier { name, shape, distance, bound, is_gradient, is_unmoved });
    }

    for &name in unmatched.iter().take(MOST_FINDINGS) {
        let problem = match (baseline.shape(name), candidate.shape(name)) {
            (Some(due), Some(seen)) => {
                format!("has shape {seen:?} in the candidate, and {due:?} in the baseline")
            }
            (Some(_), None) => "is missing from the candidate".into(),
            (None, _) => "is missing from the baseline".into(),
        };
        topic.fail(name, &problem, findings);
    }
    let whole = rounding.as_ref().and_then(|it| it.hold_whole(held.iter().map(|it| &it.distance)));
    if let Some(rounding) = rounding.as_ref().filter(|_| subject == Subject::Gradients) {
        slopes.add(&held, whole, rounding);
    }
    let all_hold = report(case, held, whole, &topic, findings) && unmatched.is_empty();
    Ok(Some(Bounds { comparison, tensors, all_hold }))
}

fn add_row(
    step: i64,
    name: &str,
    distance: &Distance,
    bound: TensorBound,
    findings: &mut Findings,
) {
    let Distance { gap, scale, .. } = *distance;
    let TensorBound { bound, slope, holds, .. } = bound;
    let row = TensorGap { step, tensor: name.into(), gap, bound, scale, passed: holds };
    findings.result.gradients.push(row);
    if slope.is_finite() && slope > WIDE_SLOPE {
        findings.note(
            "some gradients are so noisy that a scale error of 25% would pass; fp32 would see more"
                .into(),
        );
    }
}

/// Whether the candidate's weight in `now` is the one that it started with.
fn has_not_moved(case: &Case, name: &str, now: &TensorSet) -> Result<bool, SpecError> {
    let first = case.candidate.measured.probes.get(&1);
    let start = TensorSet::open(first.map_or(&[], |probe| &probe.weights))?;
    Ok(Distance::of(name, &start, now)?.is_some_and(|distance| distance.gap == 0.0))
}
