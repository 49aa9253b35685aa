//! What the shadow runs say of the loss and the gradient norm.

use parity_schema::record::Curve;

use super::Runs;
use crate::attached;
use crate::format::Format;
use crate::noise::band::FACTOR as CURVE_FACTOR;
use crate::noise::{Band, ProbeNoise, Rounding, Width, norm_gap};

/// Losses that are this many times apart are not the same quantity, as a sum and a mean are not.
const OTHER_SCALE: f64 = 1.5;

impl Runs<'_> {
    /// A norm of only some of the gradients is left out.
    pub(super) fn curve(&self) -> Curve {
        let mut curve = self.shadow.measured.curve.clone();
        if !attached::unread_gradients(self.baseline, self.candidate).is_empty() {
            curve.grad_norm.clear();
        }
        curve
    }

    /// Past the kept steps the shadow runs free, and drift widens the band.
    pub(super) fn band(&self) -> Band {
        let plain = &self.shadow.measured.curve;
        let moved: Vec<&Curve> = self.perturbed.iter().map(|run| &run.measured.curve).collect();
        let kept = self.kept_steps();
        let row = self.format.row();
        let mut loss_noise = 0.0_f64;
        let mut norm_noise = row.norm_floor;
        for (&step, curve) in kept.iter().flat_map(|step| moved.iter().map(move |it| (step, it))) {
            let Some(((loss, norm), (other_loss, other_norm))) = plain.at(step).zip(curve.at(step))
            else {
                continue;
            };
            let finite = |gap: f64| if gap.is_finite() { gap } else { 0.0 };
            loss_noise = loss_noise.max(finite((loss - other_loss).abs()));
            let gap = norm.zip(other_norm).map_or(0.0, |(one, other)| norm_gap(one, other));
            norm_noise = norm_noise.max(finite(gap));
        }
        let stored = [self.baseline, self.candidate].map(|arm| Format::seen(arm, |it| &it.loss));
        let last_digits = 2.0 * stored[0].max(stored[1]).row().epsilon;
        let floor = last_digits.max(CURVE_FACTOR * row.loss_floor);

        let free = Band::measure(plain, &moved, self.format.precision());
        let width = |(&step, loss): (&i64, &f64)| {
            let drift = free.at(step).filter(|_| step > kept.len() as i64).unwrap_or_default();
            let loss = (CURVE_FACTOR * loss_noise).max(floor * loss.abs()).max(drift.loss);
            let norm = (CURVE_FACTOR * norm_noise).max(drift.grad_norm.unwrap_or(0.0));
            (step, Width { loss, grad_norm: Some(norm) })
        };
        Band::of_widths(plain.steps.iter().zip(&plain.loss).map(width))
    }

    /// An attached arm's loss is whatever it calls backward on, which two frameworks may scale or
    /// add to differently. `holding` has the bounds, if every gradient is within them.
    pub(super) fn has_like_losses(&self, holding: Option<&Vec<ProbeNoise>>) -> bool {
        if [self.baseline, self.candidate].iter().all(|arm| attached::recording(arm).is_none()) {
            return true;
        }
        let gap = |step: i64| {
            let (due, _) = self.shadow.measured.curve.at(step)?;
            Some(norm_gap(due, self.candidate.measured.curve.at(step)?.0))
        };
        let least = self.kept_steps().into_iter().filter_map(gap).fold(f64::INFINITY, f64::min);
        // A loss that was truly off by more would have moved the gradients out of their bounds.
        let roundings = holding.into_iter().flatten().filter_map(|probe| probe.rounding.as_ref());
        let ruled_out = roundings.map(Rounding::usual_bound).reduce(f64::max);
        !least.is_finite() || least < ruled_out.unwrap_or(f64::INFINITY).min(OTHER_SCALE - 1.0)
    }
}
