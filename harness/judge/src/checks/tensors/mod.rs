//! Whole gradients, and recorded weights, tensor by tensor.

mod sight;

use std::collections::BTreeSet;

use parity_schema::record::ArmRecord;
use parity_schema::result::TensorGap;
use parity_schema::words::{counted, listed};
use parity_spec::{SpecError, TensorSet};

pub(super) use self::sight::WeightsSeen;
use self::sight::{Bounds, claim_gradients};
use super::causes;
use super::probes::Trained;
use crate::case::Case;
use crate::findings::{Findings, Symptom};
use crate::noise::TensorBound;
use crate::tensors::{Distance, for_each, global_norm, sort_backward};
use crate::{Comparison, Standard, Subject, attached};

/// One wrong gradient spoils all that backward meets after it, and the first few say where.
const MOST_FINDINGS: usize = 8;
/// A bound above this would miss most wrong scales.
const WIDE_BOUND: f64 = 0.25;

/// A tensor that is outside its bound.
pub(super) struct Outlier<'a> {
    pub(super) name: &'a str,
    pub(super) distance: Distance,
    pub(super) bound: f64,
}

/// Returns what was seen of the weights, which is the update's to claim.
pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<WeightsSeen, SpecError> {
    check_ops(case, findings);
    let mut compared = Vec::new();
    for comparison in case.comparisons {
        if is_told_by_digests(case, comparison, findings) {
            continue;
        }
        let Some(bounds) = compare(case, comparison, findings)? else { continue };
        let all_hold = bounds.all_hold;
        compared.push(bounds);
        // Once two arms have parted, what follows from their own weights says nothing new.
        if !all_hold {
            break;
        }
    }
    let trained = Trained::of(case)?;
    claim_gradients(case, &trained, &compared, findings);
    let is_wide = |tensor: &TensorGap| tensor.bound.is_finite() && tensor.bound > WIDE_BOUND;
    if findings.result.gradients.iter().any(is_wide) {
        findings.note(
            "some gradients are so noisy that a scale error of 25% would pass; fp32 would see more"
                .into(),
        );
    }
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
    let mut outliers = Vec::new();
    let mut unmatched = Vec::new();
    let mut nonzero = 0;
    let known = case.shadow.filter(|_| subject == Subject::Gradients);
    let known = known.and_then(|shadow| shadow.distances.get(&step));
    let distance = |name: &str| match known {
        Some(known) => Ok(known.get(name).copied()),
        None => Distance::of(name, &baseline, &candidate),
    };
    for (name, distance) in for_each(names, distance)? {
        let Some(distance) = distance else {
            unmatched.push(name);
            continue;
        };
        let TensorBound { bound, holds, is_true_zero } = match &rounding {
            Some(rounding) => rounding.hold(name, &distance),
            None => TensorBound { bound: 0.0, holds: distance.gap == 0.0, is_true_zero: false },
        };
        tensors.push((name.to_owned(), if is_true_zero { 0.0 } else { bound }));
        let Distance { gap, scale, .. } = distance;
        findings.differs |= gap != 0.0;
        nonzero += usize::from(distance.baseline.norm != 0.0);
        if subject == Subject::Gradients {
            let row = TensorGap { step, tensor: name.into(), gap, bound, scale, passed: holds };
            findings.result.gradients.push(row);
        }
        if !holds {
            outliers.push(Outlier { name, distance, bound });
        }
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
    let all_are_off = outliers.len() == nonzero && nonzero > 1;
    match causes::shared(&outliers) {
        Some(cause) if all_are_off => {
            let message = format!("at step {step} every {} {cause}", topic.noun);
            findings.fail(topic.symptom, Some(step), Some(outliers[0].name), message);
        }
        _ => report_each(&outliers, &topic, findings),
    }
    let all_hold = outliers.is_empty() && unmatched.is_empty();
    Ok(Some(Bounds { comparison, tensors, all_hold }))
}

fn report_each(outliers: &[Outlier], topic: &Topic, findings: &mut Findings) {
    for (index, outlier) in outliers.iter().enumerate().take(MOST_FINDINGS) {
        let mut problem = causes::describe(outlier);
        if index == 0 && outliers.len() > 1 {
            let all = counted(outliers.len(), "tensor");
            problem += &format!("; it is the first in backward order of {all} that are off");
        }
        if index + 1 == MOST_FINDINGS && outliers.len() > MOST_FINDINGS {
            let rest: Vec<String> =
                outliers[MOST_FINDINGS..].iter().map(|it| it.name.to_owned()).collect();
            problem += &format!("; also off: {}", listed(&rest));
        }
        topic.fail(outlier.name, &problem, findings);
    }
}

/// What the findings of one comparison are about.
struct Topic {
    step: i64,
    symptom: Symptom,
    noun: &'static str,
}

impl Topic {
    fn of(comparison: &Comparison) -> Self {
        let step = comparison.step;
        match comparison.subject {
            Subject::Gradients => Self { step, symptom: Symptom::Gradients, noun: "gradient" },
            Subject::Weights if step <= 1 => {
                Self { step, symptom: Symptom::Inputs, noun: "starting weight" }
            }
            Subject::Weights => Self { step, symptom: Symptom::State, noun: "weight" },
        }
    }

    fn fail(&self, tensor: &str, problem: &str, findings: &mut Findings) {
        let Self { step, symptom, noun } = *self;
        let message = format!("at step {step} the {noun} of {tensor} {problem}");
        findings.fail(symptom, Some(step), Some(tensor), message);
    }
}
