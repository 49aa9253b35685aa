//! The candidate's updates against those that the baseline makes of the same weights and gradients.
//!
//! No rule of any optimizer is known here. With equal gradients and an equal history, two honest
//! ones agree to fp32 rounding, whatever the model computes in.

mod changes;
mod used;

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::record::ArmRecord;
use parity_schema::result::Check;
use parity_schema::words::{counted, listed};
use parity_spec::{SpecError, TensorSet};

use self::changes::{Change, Weights, compare};
use self::used::UsedGradients;
use super::settings::{self, other_rates};
use crate::attached;
use crate::case::Case;
use crate::coverage::{BLIND, Seen, widest};
use crate::findings::{Findings, Symptom};
use crate::format::Format;
use crate::noise::Shadowed;
use crate::tensors::{Distance, sort_backward};

/// An update, or a gradient's norm, may be off by this many times what the perturbation does to it.
const NOISE_FACTOR: f64 = 8.0;
/// An update that is held to this has no room for another rate.
const SHARP_BOUND: f64 = 1e-3;

pub(in crate::checks) fn check(
    case: &Case,
    shadow: &Shadowed,
    findings: &mut Findings,
) -> Result<(), SpecError> {
    let has_failed = check_trained(case, findings) | check_master_weights(case, findings);
    let mut weights = Weights::at_start(case.candidate)?;
    let mut seen = Seen::default();
    let mut missing = Vec::new();
    let mut blind = BTreeSet::new();
    let mut sharp_steps = Vec::new();
    let skipped = attached::skipped_steps(case.candidate);
    // Two clipping factors honestly differ, and an optimizer remembers that.
    let mut clip_gap = 0.0_f64;
    for update in &shadow.updates {
        let step = update.step;
        let Some(files) = case.candidate.updated.get(&step) else {
            missing.push(format!("the candidate's weights after step {step}"));
            break;
        };
        let after = TensorSet::open(files)?;
        let used = UsedGradients::of(case, update, &after);
        clip_gap = clip_gap.max(used.honest_gap);
        let mut changes = compare(case, update, &weights, &after, clip_gap)?;
        findings.differs |= changes.iter().any(|change| change.gap != 0.0);
        let bound = widest(changes.iter().filter_map(Change::bound));
        if let Some(bound) = bound.filter(|_| !skipped.contains(&step)) {
            seen.add(bound);
        }
        if bound.is_some_and(|bound| bound <= SHARP_BOUND) {
            sharp_steps.push(step);
        }
        let is_blind = |change: &&Change| change.bound().is_some_and(|bound| bound >= BLIND);
        blind.extend(changes.iter().filter(is_blind).map(|change| change.name.clone()));

        changes.retain(|change| !change.holds());
        sort_backward(&mut changes, None, |change| &change.name);
        used.report(case, step, findings);
        if !has_failed && used.outliers.is_empty() {
            report(case, step, &changes, findings);
        }
        if findings.has_failed(Check::Update) {
            break;
        }
        weights.advance_to(after);
    }
    check_rates(case, &sharp_steps, findings);

    let mut unseen = Vec::new();
    if !blind.is_empty() {
        let names = listed(&Vec::from_iter(blind));
        unseen.push(format!("{names}, whose change is no larger than its rounding"));
    }
    if !shadow.own_gradients.is_empty() {
        findings.note(format!(
            "the baseline could not take the candidate's gradients of {}, so their updates were \
             compared as changes from each arm's own; that sees only what is larger than the \
             optimizer makes of rounding",
            listed(&shadow.own_gradients)
        ));
    }
    let why_not = "the weights' bounds are as large as their change";
    findings.claim(Check::Update).saw(seen, why_not).missing(missing).unseen(unseen);
    Ok(())
}

/// Returns whether some weight is trained in one arm alone.
fn check_trained(case: &Case, findings: &mut Findings) -> bool {
    let states = |arm: &ArmRecord| -> BTreeMap<String, bool> {
        let tensors = arm.observed.recording.iter().flat_map(|recording| &recording.tensors);
        tensors.map(|tensor| (tensor.name.clone(), tensor.is_trained)).collect()
    };
    let mut has_failed = false;
    for (side, own, other) in case.arms_with_others() {
        let theirs = states(other);
        let is_frozen =
            |(name, is_trained): &(String, bool)| !is_trained && theirs.get(name) == Some(&true);
        let frozen: Vec<String> =
            states(own).into_iter().filter(is_frozen).map(|it| it.0).collect();
        if let Some(first) = frozen.first() {
            let message =
                format!("the {side} has frozen {}, which the other arm trains", listed(&frozen));
            findings.fail(Symptom::State, Some(1), Some(first), message);
            has_failed = true;
        }
    }
    has_failed
}

/// Returns whether the arms keep them in different formats.
fn check_master_weights(case: &Case, findings: &mut Findings) -> bool {
    let [seen, due] = case.arms().map(|(_, arm)| Format::seen(arm, |dtypes| &dtypes.weights));
    if seen != due {
        let message = format!(
            "the candidate updates its weights in {}, and the baseline in {}; the coarser loses \
             every change that is below its last digit",
            seen.name(),
            due.name()
        );
        findings.fail(Symptom::State, Some(1), None, message);
    }
    seen != due
}

/// Other rates are a finding, unless a sharp step has shown that they come to the same update.
fn check_rates(case: &Case, sharp_steps: &[i64], findings: &mut Findings) {
    if findings.has_failed(Check::Update) {
        return;
    }
    let steps = case.candidate.measured.curve.steps.iter();
    let parted = steps.filter_map(|&step| Some((step, other_rates(case, step)?))).next();
    if let Some((step, words)) = parted.filter(|(step, _)| !sharp_steps.contains(step)) {
        findings.fail(Symptom::Update, Some(step), None, format!("at step {step} {words}"));
    }
}

/// `outliers` are in backward order.
fn report(case: &Case, step: i64, outliers: &[Change], findings: &mut Findings) {
    let Some(first) = outliers.first() else { return };
    let all = |is_so: fn(&Change) -> bool| outliers.iter().all(is_so);
    let Distance { gap, scale, residual, baseline, candidate, .. } = first.distance;
    let factor = (residual < gap / 10.0).then_some(scale);
    let problem = if !candidate.norm.is_finite() {
        "is not finite".into()
    } else if all(|it| it.distance.candidate.norm == 0.0) {
        "is zero, so it is not updated".into()
    } else if baseline.norm == 0.0 {
        "should be zero, and is not".into()
    } else {
        let explained = first.allowed / baseline.norm;
        let size = format!("(a gap of {gap:.1e}, where rounding explains {explained:.1e})");
        if all(|it| it.is_rounded) {
            format!("leaves weights that are rounded to bf16 {size}")
        } else if factor.is_some() {
            format!("is {scale:.4} times the baseline's {size}")
        } else {
            format!("is off {size}")
        }
    };
    let mut message =
        format!("at step {step}, from the same gradients, the update of {} {problem}", first.name);
    for cause in settings::causes(case, step, factor) {
        message += &format!("; {cause}");
    }
    if outliers.len() > 1 {
        message += &format!("; {} are off in all", counted(outliers.len(), "tensor"));
    }
    findings.fail(Symptom::Update, Some(step), Some(&first.name), message);
}
