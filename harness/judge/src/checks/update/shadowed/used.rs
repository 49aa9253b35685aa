//! The gradients that the candidate's optimizer got, against those that the shadow's got.

use parity_schema::words::listed;
use parity_spec::TensorSet;

use super::NOISE_FACTOR;
use crate::adamw::FP32_ROUNDOFF;
use crate::attached::recorded;
use crate::case::Case;
use crate::checks::update::norm_roundings;
use crate::findings::{Findings, Symptom};
use crate::format::Format;
use crate::layers::merged;
use crate::noise::{UpdateNoise, norm_gap};
use crate::tensors::{median, sort_backward};

/// What one clipping function adds to the norm, and another may not.
const CLIP_EPSILON: f64 = 1e-6;
/// A smaller norm is given no more room for that, or a limit of 0 would excuse anything.
const LEAST_CLIPPED_NORM: f64 = 1e-4;
/// A factor that is this near to the one that clipping takes out is taken for it.
const FACTOR_TOLERANCE: f64 = 1e-3;

/// What became of one step's gradients between where they were read and the optimizer.
pub(super) struct UsedGradients {
    /// Each name, with its norm in the candidate over its norm in the shadow.
    pub(super) outliers: Vec<(String, f64)>,
    compared: usize,
    /// The usual gap among those that hold.
    pub(super) honest_gap: f64,
}

impl UsedGradients {
    pub(super) fn of(case: &Case, update: &UpdateNoise, tensors: &TensorSet) -> Self {
        let own = recorded(case.candidate, update.step).cloned().unwrap_or_default();
        let [one, other] = case.arms().map(|(_, arm)| Format::seen(arm, |it| &it.gradients));
        // Clipping acts only on a norm that is above its limit.
        let norm = case.candidate.measured.curve.at(update.step).and_then(|(_, norm)| norm);
        let clipped_norm = |limit: f64| limit.max(norm.unwrap_or(0.0)).max(LEAST_CLIPPED_NORM);
        let tolerance = norm_roundings(tensors) * FP32_ROUNDOFF
            + 2.0 * one.max(other).row().epsilon
            + own.clip_norm.map_or(0.0, |limit| 2.0 * CLIP_EPSILON / clipped_norm(limit));
        let mut outliers = Vec::new();
        let mut honest = Vec::new();
        for (name, &seen) in &own.used_norms {
            let Some(&due) = update.used_norms.get(name) else { continue };
            let noise = update.used_errors.get(name).copied().unwrap_or(0.0);
            // The changes show those that only the candidate has, or that are not finite.
            match norm_gap(due, seen) {
                gap if gap <= tolerance + NOISE_FACTOR * noise => honest.push(gap),
                _ if (seen / due).is_finite() => outliers.push((name.clone(), seen / due)),
                _ => {}
            }
        }
        sort_backward(&mut outliers, None, |(name, _)| name);
        Self { compared: outliers.len() + honest.len(), outliers, honest_gap: median(honest) }
    }

    fn names(&self, is_meant: impl Fn(f64) -> bool) -> String {
        let meant = self.outliers.iter().filter(|(_, factor)| is_meant(*factor));
        let names = Vec::from_iter(meant.map(|(name, _)| name.clone()));
        if names.len() == self.compared { "every tensor".into() } else { listed(&merged(&names)) }
    }

    pub(super) fn report(&self, case: &Case, step: i64, findings: &mut Findings) {
        let limit = recorded(case.baseline, step).and_then(|recorded| recorded.clip_norm);
        let norm = case.candidate.measured.curve.at(step).and_then(|(_, norm)| norm);
        let unclipped = norm.zip(limit).map(|(norm, limit)| norm / limit).filter(|&it| it > 1.0);
        let is_unclipped =
            |factor| unclipped.is_some_and(|it| norm_gap(it, factor) < FACTOR_TOLERANCE);
        if let Some((first, factor)) = self.outliers.iter().find(|(_, it)| is_unclipped(*it)) {
            let message = format!(
                "at step {step} clipping misses {}: from the same gradients, the candidate's \
                 optimizer gets {factor:.4} times what the baseline's gets, which is all of them",
                self.names(is_unclipped)
            );
            return findings.fail(Symptom::Update, Some(step), Some(first), message);
        }
        let Some((first, factor)) = self.outliers.first() else { return };
        let which = self.names(|_| true);
        let message = format!(
            "at step {step}, from the same gradients, the candidate's optimizer gets {factor:.4} \
             times what the baseline's gets for {first}: clipping, or whatever follows it, differs \
             for {which}"
        );
        findings.fail(Symptom::Update, Some(step), Some(first), message);
    }
}
