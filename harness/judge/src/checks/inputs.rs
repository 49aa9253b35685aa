//! Both arms started from the same weights, and saw the same batches.

use parity_schema::record::ArmRecord;
use parity_schema::result::Check;
use parity_schema::words::{counted, listed, named_steps};
use parity_spec::{SpecError, TensorSet};

use crate::attached;
use crate::case::{Case, Side};
use crate::coverage::Seen;
use crate::findings::{Findings, Symptom};
use crate::format::Format;
use crate::tensors::median;

/// Other batches leave a gradient at least this far from any multiple of the baseline's.
const OTHER_DATA_GAP: f64 = 0.1;

pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<(), SpecError> {
    let has_weights = check_weights(case, findings)?;
    let doubtful = check_batches(case, findings);
    claim(case, has_weights, &doubtful, findings);
    Ok(())
}

fn has_attached_arm(case: &Case) -> bool {
    case.arms().iter().any(|(_, arm)| attached::recording(arm).is_some())
}

/// Returns whether the arms have any in common.
fn check_weights(case: &Case, findings: &mut Findings) -> Result<bool, SpecError> {
    let baseline = &case.baseline.measured.digests.weights;
    let candidate = &case.candidate.measured.digests.weights;
    let common: Vec<&String> =
        baseline.keys().filter(|name| candidate.contains_key(*name)).collect();
    let differs = |name: &&String| baseline[*name] != candidate[*name];
    let differing: Vec<&String> = common.iter().copied().filter(differs).collect();
    let Some(first) = differing.first() else { return Ok(!common.is_empty()) };
    if let Some((side, format)) = rounded_start(case, &differing)? {
        let format = format.name();
        findings
            .note(format!("the {side} starts from the other arm's weights, rounded to {format}"));
        return Ok(true);
    }
    let mut message = format!(
        "the arms started from different weights: {} of {}, first {first}",
        counted(differing.len(), "tensor"),
        common.len()
    );
    if attached::recording(case.candidate).is_some() {
        message += "; --share-weights loads the baseline's into the candidate";
    }
    findings.fail(Symptom::Inputs, None, Some(first), message);
    Ok(true)
}

/// The arm whose starting weights are the other's in the format that it computes in, as when a
/// framework casts the model before it makes its master copy. Only a shadow run makes up for that.
fn rounded_start(case: &Case, names: &[&String]) -> Result<Option<(Side, Format)>, SpecError> {
    if case.shadow.is_none() || !has_attached_arm(case) {
        return Ok(None);
    }
    let start = |arm: &ArmRecord| {
        TensorSet::open(arm.measured.probes.get(&1).map_or(&[], |probe| &probe.weights))
    };
    'arms: for (side, own, other) in case.arms_with_others() {
        let format = Format::chosen(own);
        let (own, other) = (start(own)?, start(other)?);
        for name in names {
            if own.shape(name).is_none() || own.shape(name) != other.shape(name) {
                return Ok(None);
            }
            let rounded = other.read(name)?.values.into_iter().map(|value| format.round(value));
            if !rounded.eq(own.read(name)?.values) {
                continue 'arms;
            }
        }
        return Ok(Some((side, format)));
    }
    Ok(None)
}

/// Returns the steps whose digests differ, and may only show one batch in two forms.
fn check_batches(case: &Case, findings: &mut Findings) -> Vec<i64> {
    let baseline = &case.baseline.measured.digests.batches;
    let candidate = &case.candidate.measured.digests.batches;
    let differs =
        |(step, digest): &(&i64, &String)| candidate.get(step).is_some_and(|it| it != *digest);
    let differing: Vec<i64> = baseline.iter().filter(differs).map(|(&step, _)| step).collect();
    let is_sure = |step: &&i64| is_other_batch(case, **step, findings);
    let Some(&step) = differing.iter().find(is_sure) else { return differing };
    let mut message = format!("the arms saw different batches, first at step {step}");
    if let (Some([due, _]), Some([seen, _])) =
        (rows(case.baseline, step), rows(case.candidate, step))
        && due != seen
    {
        message += &format!(": {seen} distinct rows against the baseline's {due}");
    }
    findings.fail(Symptom::Inputs, Some(step), None, message);
    Vec::new()
}

/// Whether the arms are known to have had different data at this step.
pub(super) fn is_other_batch(case: &Case, step: i64, findings: &Findings) -> bool {
    let [seen, due] = case.arms().map(|(_, arm)| arm.measured.digests.batches.get(&step));
    let differs = due.zip(seen).is_some_and(|(due, seen)| due != seen);
    differs && (!has_attached_arm(case) || is_other_data(case, step, findings))
}

fn rows(arm: &ArmRecord, step: i64) -> Option<[u64; 2]> {
    attached::recorded(arm, step).map(|recorded| recorded.rows)
}

/// An attached arm's rows are inferred from its model's arguments. Padding that no mask marks, or a
/// sequence that is cut over ranks, gives one batch another digest, and another size too.
fn is_other_data(case: &Case, step: i64, findings: &Findings) -> bool {
    let has_tokens = |arm: &ArmRecord| {
        let mut steps = arm.observed.run.iter().flat_map(|run| &run.steps);
        steps.any(|observed| observed.tokens.is_some())
    };
    if has_tokens(case.candidate) && rows(case.baseline, step) == rows(case.candidate, step) {
        return true;
    }
    let gaps = || findings.result.gradients.iter().filter(|gap| gap.step == step);
    let off_scale = gaps().map(|it| (it.gap.powi(2) - (it.scale - 1.0).powi(2)).max(0.0).sqrt());
    gaps().any(|gap| !gap.passed) && median(off_scale.collect()) > OTHER_DATA_GAP
}

fn claim(case: &Case, has_weights: bool, doubtful: &[i64], findings: &mut Findings) {
    let baseline = &case.baseline.measured;
    let candidate = &case.candidate.measured;
    let has_batch = |step: &i64| {
        baseline.digests.batches.contains_key(step) && candidate.digests.batches.contains_key(step)
    };
    let in_both = candidate.curve.steps.iter().filter(|&&step| baseline.curve.at(step).is_some());
    let (with_batch, without_batch): (Vec<i64>, Vec<i64>) = in_both.copied().partition(has_batch);
    let has_batches = !with_batch.is_empty();

    let mut seen = Seen::exactly(with_batch.len().max(usize::from(has_weights)));
    let mut missing = Vec::new();
    let mut unseen = Vec::new();
    if has_batches && !without_batch.is_empty() {
        missing.push(format!("the digest of a batch at {}", named_steps(&without_batch)));
    }
    for (side, own, other) in case.arms_with_others() {
        let own = &own.measured.digests.weights;
        let names = other.measured.digests.weights.keys();
        let lacked: Vec<String> = names.filter(|name| !own.contains_key(*name)).cloned().collect();
        if !has_weights || lacked.is_empty() {
            continue;
        }
        // One trainer may save a buffer or a tied weight that another does not.
        let is_due = case.table.is_some_and(|it| it.trained().any(|it| lacked.contains(&it.name)));
        let parts = if is_due { &mut missing } else { &mut unseen };
        parts.push(format!("the {side}'s starting weights of {}", listed(&lacked)));
        seen.sensitivity = f64::INFINITY;
    }
    if !doubtful.is_empty() {
        let steps = named_steps(doubtful);
        unseen
            .push(format!("the batches at {steps}, which the models are given in different forms"));
        seen.sensitivity = f64::INFINITY;
    }
    if has_weights != has_batches {
        seen.sensitivity = f64::INFINITY;
    }
    match (has_weights, has_batches) {
        (true, false) => unseen.push("the batches".into()),
        (false, true) => unseen.push("the starting weights".into()),
        _ => {}
    }
    let why_not = "the arms do not both have digests of their weights or batches";
    findings.claim(Check::Inputs).saw(seen, why_not).missing(missing).unseen(unseen);
}
