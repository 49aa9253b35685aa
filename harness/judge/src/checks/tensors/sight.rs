//! How much the bounds of the compared tensors let a check see.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use parity_schema::result::Check;
use parity_schema::words::{listed, named_steps};
use parity_spec::{SpecError, TensorSet};

use super::unread_words;
use crate::case::Case;
use crate::checks::probes::{Trained, due_steps, has_gradients};
use crate::coverage::{BLIND, Seen, widest};
use crate::findings::Findings;
use crate::tensors::Distance;
use crate::{Comparison, Standard, Subject};

/// What one comparison held each tensor to.
pub(super) struct Bounds<'a> {
    pub(super) comparison: &'a Comparison,
    /// Each name, with its relative bound.
    pub(super) tensors: Vec<(String, f64)>,
    pub(super) all_hold: bool,
}

fn blind_names(bounds: &[(String, f64)]) -> Vec<String> {
    bounds.iter().filter(|(_, bound)| *bound >= BLIND).map(|(name, _)| name.clone()).collect()
}

impl Bounds<'_> {
    /// Whether both arms name one file, which was then compared with itself.
    fn is_one_file(&self, case: &Case) -> bool {
        let Comparison { step, subject, baseline, .. } = self.comparison;
        let real = |files: &[PathBuf]| -> BTreeSet<PathBuf> {
            files.iter().filter_map(|file| file.canonicalize().ok()).collect()
        };
        let candidate = &case.candidate.measured.probes[step];
        !real(subject.files(baseline)).is_disjoint(&real(subject.files(candidate)))
    }

    fn lacked<'a>(&self, due: impl IntoIterator<Item = &'a String>) -> Vec<String> {
        let compared: BTreeSet<&String> = self.tensors.iter().map(|(name, _)| name).collect();
        due.into_iter().filter(|name| !compared.contains(name)).cloned().collect()
    }
}

pub(super) fn claim_gradients(
    case: &Case,
    trained: &Trained,
    compared: &[Bounds],
    findings: &mut Findings,
) {
    let mut seen = Seen::default();
    let mut missing = Vec::new();
    let mut unseen = Vec::new();
    let mut why_not = match case.standard {
        Standard::Tolerance { .. } => "a tolerance holds the loss alone",
        _ => "the arms do not both have gradients at any step",
    };
    for bounds in compared.iter().filter(|it| it.comparison.subject == Subject::Gradients) {
        let step = bounds.comparison.step;
        if bounds.is_one_file(case) {
            why_not = "both arms name the same file of gradients";
            missing.push(format!("a file of the candidate's own gradients at step {step}"));
            continue;
        }
        let lacked = bounds.lacked(&trained.recorded);
        if !lacked.is_empty() && bounds.all_hold {
            missing.push(format!("the gradients of {} at step {step}", listed(&lacked)));
        }
        let Some(widest) = widest(bounds.tensors.iter().map(|(_, bound)| *bound)) else {
            if !bounds.tensors.is_empty() {
                why_not = "most gradients have a bound of 100% or more";
                unseen.push(format!("step {step}, where {why_not}"));
            }
            continue;
        };
        let blind = blind_names(&bounds.tensors);
        if !blind.is_empty() {
            unseen.push(format!("{} at step {step}, with a bound of 100% or more", listed(&blind)));
        }
        let is_whole = lacked.is_empty() && trained.unrecorded.is_empty();
        seen.add(if is_whole { widest } else { f64::INFINITY });
    }
    if seen.steps > 0 && !trained.unrecorded.is_empty() {
        unseen
            .push(format!("{}, which neither arm has a gradient of", listed(&trained.unrecorded)));
    }

    if let Some(why) = unread_words(case) {
        findings.claim(Check::Gradients).not_run(&why);
        findings.note(why);
        return;
    }
    if case.shadow.is_some() {
        findings.claim(Check::Gradients).saw(seen, why_not).missing(missing).unseen(unseen);
        return;
    }
    let due = due_steps(case);
    if !trained.recorded.is_empty() && !matches!(case.standard, Standard::Tolerance { .. }) {
        missing.extend(missing_probes(case, &due));
    }
    let mut claim = findings.claim_of(Check::Gradients, due.len());
    claim.saw(seen, why_not).missing(missing).unseen(unseen);
}

/// For each arm, the steps that were due and that it has no gradients of.
fn missing_probes(case: &Case, due: &BTreeSet<i64>) -> Vec<String> {
    let is_compared = |step: i64| {
        case.comparisons.iter().any(|it| it.step == step && it.subject == Subject::Gradients)
    };
    let mut missing = Vec::new();
    for (side, arm) in case.arms() {
        let is_lacked = |&step: &i64| !is_compared(step) && !has_gradients(arm, step);
        let lacked: Vec<i64> = due.iter().copied().filter(is_lacked).collect();
        if !lacked.is_empty() {
            missing.push(format!("the {side}'s gradients at {}", named_steps(&lacked)));
        }
    }
    missing
}

/// What comparing the arms' later weights shows of the updates that made them.
#[derive(Default)]
pub(in crate::checks) struct WeightsSeen {
    /// By the step of the update: the bound, as a share of how far the weights have moved.
    pub(in crate::checks) updates: BTreeMap<i64, f64>,
    /// Whether some were compared, against bounds as large as their change.
    pub(in crate::checks) has_blind_steps: bool,
    /// What was due and is not there, in words.
    pub(in crate::checks) missing: Vec<String>,
}

impl WeightsSeen {
    pub(super) fn of(
        case: &Case,
        trained: Trained,
        compared: &[Bounds],
    ) -> Result<Self, SpecError> {
        let weights = || compared.iter().filter(|it| it.comparison.subject == Subject::Weights);
        let mut due = trained.recorded;
        due.extend(weights().flat_map(|it| &it.tensors).map(|(name, _)| name.clone()));
        let mut seen = Self::default();
        for bounds in weights().filter(|it| it.comparison.step > 1 && !it.is_one_file(case)) {
            let step = bounds.comparison.step;
            let lacked = bounds.lacked(&due);
            if !lacked.is_empty() && bounds.all_hold {
                seen.missing.push(format!("the weights of {} at step {step}", listed(&lacked)));
            }
            match widest(as_shares_of_change(case, bounds)?) {
                Some(widest) => {
                    let bound = if lacked.is_empty() { widest } else { f64::INFINITY };
                    seen.updates.insert(step - 1, bound);
                }
                None => seen.has_blind_steps = true,
            }
        }
        Ok(seen)
    }
}

/// A bound of 1% of a weight is blind to updates that have moved it by less.
fn as_shares_of_change(case: &Case, bounds: &Bounds) -> Result<Vec<f64>, SpecError> {
    if bounds.comparison.rounding.is_none() {
        return Ok(bounds.tensors.iter().map(|(_, bound)| *bound).collect());
    }
    let mut probes = case.baseline.measured.probes.values();
    let earliest = probes.find(|probe| !probe.weights.is_empty());
    let then = TensorSet::open(earliest.map_or(&[], |probe| &probe.weights))?;
    let now = TensorSet::open(&bounds.comparison.baseline.weights)?;
    let mut shares = Vec::new();
    for (name, bound) in &bounds.tensors {
        match Distance::of(name, &now, &then)? {
            // A frozen weight has no update to see.
            Some(change) if change.gap == 0.0 => {}
            Some(change) => shares.push(bound / change.gap),
            None => shares.push(f64::INFINITY),
        }
    }
    Ok(shares)
}
