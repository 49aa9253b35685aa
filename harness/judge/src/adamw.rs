//! How far an update is from AdamW's, in units of what fp32 rounding can explain.
//!
//! The measure works on one shard, so that a rank can apply it where its tensors are, and put the
//! result in its record.

use parity_schema::optimizer::AdamWState;
use parity_schema::record::UpdateResidual;
use parity_schema::settings::AdamRule;

/// The largest relative error of one fp32 operation.
pub(crate) const FP32_ROUNDOFF: f64 = f32::EPSILON as f64 / 2.0;
/// Below this a device may flush a result to zero.
const UNDERFLOW: f64 = 1e-37;
/// A weight is rounded in its decay factor, in the product with it, and in the subtraction.
const WEIGHT_ROUNDINGS: f64 = 3.0;
/// Its change is rounded in the rate, both bias corrections, the root, `eps` and the quotients.
const CHANGE_ROUNDINGS: f64 = 12.0;
/// The running mean is rounded in clipping, in both of its factors and products, and in the sum.
const EXP_AVG_ROUNDINGS: f64 = 6.0;
/// The running square has those, and squaring doubles the error of clipping.
const EXP_AVG_SQ_ROUNDINGS: f64 = 10.0;

/// The error that the measure lets pass, relative to a weight and its change, or to a moment.
pub(crate) const AUDIT_SENSITIVITY: f64 = CHANGE_ROUNDINGS * FP32_ROUNDOFF;

/// One step of AdamW on consecutive elements of a parameter. All slices are equally long.
pub struct AdamWStep<'a> {
    /// What the step should do.
    pub rule: AdamRule,
    /// What clipping multiplies the gradient by.
    pub clip: f64,
    /// Before clipping.
    pub gradient: &'a [f32],
    /// The state that the step started from.
    pub before: AdamWState<&'a [f32]>,
    /// The state that it left.
    pub after: AdamWState<&'a [f32]>,
}

impl AdamWStep<'_> {
    /// The worst distances over its elements. Above 1, rounding does not explain them.
    pub fn residual(&self, tensor: &str) -> UpdateResidual {
        let rule = &self.rule;
        let mut worst = UpdateResidual { tensor: tensor.to_owned(), ..UpdateResidual::default() };
        for (index, &gradient) in self.gradient.iter().enumerate() {
            let gradient = f64::from(gradient) * self.clip;
            let before = self.before.map(|values| f64::from(values[index]));
            let after = self.after.map(|values| f64::from(values[index]));

            let change = rule.change([after.exp_avg, after.exp_avg_sq]);
            let roundings = WEIGHT_ROUNDINGS * before.weight.abs() * rule.decay.abs().max(1.0)
                + CHANGE_ROUNDINGS * change.abs();
            let decayed = residual(after.weight + change - before.weight * rule.decay, roundings);
            let undecayed = residual(after.weight + change - before.weight, roundings);

            let [due_exp_avg, due_exp_avg_sq] =
                rule.moments([before.exp_avg, before.exp_avg_sq], gradient);
            let roundings = EXP_AVG_ROUNDINGS * (before.exp_avg.abs() + gradient.abs());
            let exp_avg = residual(after.exp_avg - due_exp_avg, roundings);
            let roundings = EXP_AVG_SQ_ROUNDINGS * due_exp_avg_sq;
            let exp_avg_sq = residual(after.exp_avg_sq - due_exp_avg_sq, roundings);

            // `max` skips NaN: a run that is not finite is the loss check's to report.
            worst.weight = worst.weight.max(decayed);
            worst.weight_if_undecayed = worst.weight_if_undecayed.max(decayed.min(undecayed));
            worst.moments = worst.moments.max(exp_avg).max(exp_avg_sq);
        }
        worst
    }
}

/// `rounded` is the sum of the sizes of all the values that were rounded on the way.
fn residual(gap: f64, rounded: f64) -> f64 {
    gap.abs() / (FP32_ROUNDOFF * rounded + UNDERFLOW)
}
