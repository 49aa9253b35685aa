//! The steps and the tensors whose gradients were due, so that none is skipped in silence.

use std::collections::BTreeSet;

use parity_schema::record::ArmRecord;
use parity_spec::{SpecError, TensorSet};

use crate::Subject;
use crate::case::Case;
use crate::skips::is_skipped;
use crate::tensors::Distance;

fn gradient_steps(arm: &ArmRecord) -> impl Iterator<Item = i64> {
    let probes = arm.measured.probes.iter();
    probes.filter(|(_, probe)| !probe.gradients.is_empty()).map(|(&step, _)| step)
}

pub(super) fn has_gradients(arm: &ArmRecord, step: i64) -> bool {
    gradient_steps(arm).any(|own| own == step)
}

/// Those that were asked for or that either arm has, less any that one arm was never to keep.
pub(super) fn due_steps(case: &Case) -> BTreeSet<i64> {
    let mut steps = BTreeSet::new();
    if let Some(asked) = case.asked_steps.filter(|asked| asked.has_probes) {
        steps.insert(asked.steps as i64);
        steps.extend(asked.is_from_start.then_some(1));
    }
    for (_, arm) in case.arms() {
        steps.extend(gradient_steps(arm));
        steps.extend(arm.observed.probe_steps.iter().flatten());
    }
    for (_, arm) in case.arms() {
        let resume = arm.declared.and_then(|declared| declared.resume);
        let is_kept = |step: &i64| match &arm.observed.probe_steps {
            Some(kept) => kept.contains(step),
            // A resumed run may have nothing from before its resume.
            None => resume.is_none_or(|resume| *step > resume.step as i64),
        };
        steps.retain(|step| is_kept(step) && !is_skipped(arm, *step));
    }
    let compared = case.comparisons.iter().filter(|it| it.subject == Subject::Gradients);
    steps.extend(compared.map(|comparison| comparison.step));
    steps
}

/// The tensors that have a gradient.
pub(super) struct Trained {
    /// By the arms' own records, at any step.
    pub(super) recorded: BTreeSet<String>,
    /// By the model, or because their weights move. They may be frozen, or be buffers.
    pub(super) unrecorded: Vec<String>,
}

impl Trained {
    pub(super) fn of(case: &Case) -> Result<Self, SpecError> {
        let mut recorded = BTreeSet::new();
        for probe in case.arms().iter().flat_map(|(_, arm)| arm.measured.probes.values()) {
            recorded.extend(TensorSet::open(&probe.gradients)?.names().map(String::from));
            let audited = probe.audit.iter().flat_map(|audit| &audit.updates);
            recorded.extend(audited.map(|residual| residual.tensor.clone()));
        }
        let names = case.table.iter().flat_map(|table| table.trained()).map(|it| it.name.clone());
        let (known, mut unrecorded): (Vec<_>, Vec<_>) = names.partition(|it| recorded.contains(it));
        // Two trainers may name every tensor otherwise than the checkpoint does.
        if known.len() < recorded.len() {
            unrecorded = moving_weights(case.candidate, |name| !recorded.contains(name))?;
        }
        Ok(Self { recorded, unrecorded })
    }
}

/// Of the weights that are `is_asked` about, those that change between an arm's probes.
fn moving_weights(
    arm: &ArmRecord,
    is_asked: impl Fn(&str) -> bool,
) -> Result<Vec<String>, SpecError> {
    let mut probes = arm.measured.probes.values().filter(|probe| !probe.weights.is_empty());
    let (Some(first), Some(last)) = (probes.next(), probes.next_back()) else {
        return Ok(Vec::new());
    };
    let first = TensorSet::open(&first.weights)?;
    let last = TensorSet::open(&last.weights)?;
    let mut moving = Vec::new();
    for name in first.names().filter(|name| is_asked(name)) {
        if Distance::of(name, &first, &last)?.is_some_and(|distance| distance.gap != 0.0) {
            moving.push(name.to_owned());
        }
    }
    Ok(moving)
}
