//! A trainer's own rounding, where the reference's is too small for it.
//!
//! In fp32 the built-in engine rounds far less than PyTorch does on a real model, above all in the
//! sum over the vocabulary. That error hardly moves with the weights, so no perturbation shows it,
//! and the trainer's own step in fp64 does. An arm cannot vouch for itself, and so this widens a
//! bound only by a small factor.

use parity_schema::arm::Precision;
use parity_schema::judged::JudgedPair;
use parity_schema::record::Record;
use parity_schema::result::{Check, PairResult};
use parity_spec::SpecError;

use super::band::FACTOR;
use super::{Noise, Rounding};
use crate::Subject;
use crate::samples::Kind;

/// Far below what rounding to any coarser format would need.
const MOST_WIDENING: f64 = 4.0;
/// The gradients between modules decide no verdict, and are blamed from a part of their bounds on.
const MOST_BACKWARD_WIDENING: f64 = 16.0;

/// Whether a pair has failed so narrowly that [`Noise::with_own`] could make it pass.
pub fn is_near_miss(result: &PairResult) -> bool {
    let noisy = [Check::Gradients, Check::GradNorm, Check::Loss];
    let checks = || result.findings.iter().map(|finding| finding.check);
    // A finding of the activations may only say where the gradients part.
    let is_of_noise = checks().any(|check| noisy.contains(&check))
        && checks().all(|check| noisy.contains(&check) || check == Check::Activations);
    let curves = result.band.iter().flat_map(|it| [it.loss_used, it.grad_norm_used.unwrap_or(0.0)]);
    let tensors = result.gradients.iter().filter(|it| !it.passed).map(|it| it.gap / it.bound);
    let is_near = curves.chain(tensors).all(|used| used <= MOST_WIDENING);
    is_of_noise && is_near
}

/// Whether a trainer's own rounding could be why a pair fails, or could be named ahead of its bug.
pub fn needs_own_rounding(pair: &JudgedPair) -> bool {
    // It explains nothing in forward, where one step's gap counts only while the gradients fail.
    let mut forward = pair.activations.iter().filter(|site| site.kind != Kind::Gradient.name());
    if forward.any(|site| site.used > 1.0) {
        return false;
    }
    is_near_miss(pair) || pair.gradients.iter().any(|gradient| !gradient.passed)
}

impl Noise {
    /// Allows for how far a trainer's first step in fp32 is from the same step in fp64.
    pub fn with_own(mut self, fp32: &Record, fp64: &Record) -> Result<Self, SpecError> {
        let losses = fp32.curve.at(1).zip(fp64.curve.at(1));
        let loss_error = losses.map_or(0.0, |((own, _), (fine, _))| (own - fine).abs());
        if !loss_error.is_normal() {
            return Ok(self);
        }
        self.band = self.band.with_loss_width(FACTOR * loss_error, MOST_WIDENING);
        if let Some((own, fine)) = fp32.probes.get(&1).zip(fp64.probes.get(&1)) {
            let own = Rounding::against_finer(own, fine, Precision::Fp32)?;
            self.widen_gradients(&own);
        }
        Ok(self.with_note(&format!(
            "the trainer's own first step in fp64 was used to measure its rounding, which may \
             widen a bound of the verdict by up to {MOST_WIDENING} times"
        )))
    }

    fn widen_gradients(&mut self, own: &Rounding) {
        let mut usual = f64::INFINITY;
        for probe in self.probes.iter_mut().filter(|it| it.subject == Subject::Gradients) {
            let Some(rounding) = probe.rounding.take() else { continue };
            usual = usual.min(rounding.usual_bound());
            probe.rounding = Some(rounding.widened_to(own, MOST_WIDENING));
        }
        if let Some(sites) = &mut self.sites {
            sites.widen_backward((own.usual_bound() / usual).clamp(1.0, MOST_BACKWARD_WIDENING));
        }
    }
}
