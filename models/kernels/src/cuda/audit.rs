//! Digests, perturbations and the audits of an update. Each warp leaves its own result in `out`.

use cubecl::prelude::*;

use super::layers::{WARP, lane, warp_row};
use crate::backend::MIX;

const FIRST_MIX: u64 = MIX[0];
const SECOND_MIX: u64 = MIX[1];
/// Where an fp32 value has bits that bf16 does not.
const BELOW_BF16: u32 = 0xffff;
const MAGNITUDE: u32 = 0x7fff_ffff;
/// The magnitude of a NaN is above this.
const INFINITY: u32 = 0x7f80_0000;

/// As [`crate::Positions`], where `skip` is less than `width`.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Columns {
    pub(super) first: u64,
    pub(super) skip: usize,
    pub(super) width: usize,
    pub(super) stride: u64,
}

#[cube]
fn position(columns: &Columns, at: usize) -> u64 {
    let index = columns.skip + at;
    let row = u64::cast_from(index / columns.width);
    columns.first + row * columns.stride + u64::cast_from(index % columns.width)
}

#[cube]
fn mix(x: u64) -> u64 {
    let once = (x ^ (x >> 30u64)) * FIRST_MIX;
    let twice = (once ^ (once >> 27u64)) * SECOND_MIX;
    twice ^ (twice >> 31u64)
}

#[cube(launch_unchecked)]
pub(super) fn digest(out: &mut Array<u64>, bits: &Array<u32>, columns: &Columns) {
    let mut sum = 0u64;
    for at in range_stepped(ABSOLUTE_POS, bits.len(), out.len() * WARP) {
        let own = bits[at];
        // A sum across ranks does not keep the sign of a zero.
        let own = select((own & MAGNITUDE) == 0u32, 0u32, own);
        let place = position(columns, at) + 1u64;
        let raised = place << 32u64;
        let rotated = raised | (place >> 32u64);
        sum += mix(rotated ^ u64::cast_from(own));
    }
    let sum = plane_sum(sum);
    if lane() == 0 {
        out[warp_row()] = sum;
    }
}

#[cube(launch_unchecked)]
pub(super) fn perturb(values: &mut Array<f32>, columns: &Columns, key: u64, up: f64, down: f64) {
    let at = ABSOLUTE_POS;
    if at < values.len() {
        let is_up = (mix(key + position(columns, at)) & 1u64) == 0u64;
        values[at] = f32::cast_from(f64::cast_from(values[at]) * select(is_up, up, down));
    }
}

#[cube]
fn leave_largest(out: &mut Array<u32>, own: u32) {
    let largest = plane_max(own);
    if lane() == 0 {
        out[warp_row()] = largest;
    }
}

/// Leaves 1 if an element is not its master's. It rounds by integers, as no cast does.
#[cube(launch_unchecked)]
pub(super) fn uncast<E: Float, C: Float>(
    out: &mut Array<u32>,
    cast: &Array<E>,
    master: &Array<C>,
    #[comptime] is_bf16: bool,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let mut differs = 0u32;
    for at in range_stepped(ABSOLUTE_POS, master.len(), out.len() * WARP) {
        let mut due = master[at];
        let bits = u32::reinterpret(f32::cast_from(due));
        if is_bf16 {
            let rounded = (bits + 0x7fffu32 + ((bits >> 16u32) & 1u32)) >> 16u32;
            due = C::cast_from(f32::reinterpret(rounded << 16u32));
        } else {
            due = C::cast_from(E::cast_from(due));
        }
        if C::cast_from(cast[at]) != due && (bits & MAGNITUDE) <= INFINITY {
            differs = 1u32;
        }
    }
    leave_largest(out, differs);
}

/// Leaves the rank of a `Fineness`.
#[cube(launch_unchecked)]
pub(super) fn fineness(out: &mut Array<u32>, bits: &Array<u32>) {
    let mut finest = 0u32;
    for at in range_stepped(ABSOLUTE_POS, bits.len(), out.len() * WARP) {
        let size = bits[at] & MAGNITUDE;
        let is_finer = (size & BELOW_BF16) != 0u32 || size > INFINITY;
        finest = u32::max(finest, u32::cast_from(size != 0u32) + u32::cast_from(is_finer));
    }
    leave_largest(out, finest);
}

/// As [`crate::UpdateAudit`].
#[derive(CubeLaunch, CubeType)]
pub(super) struct Rule {
    pub(super) clip: f64,
    pub(super) beta1: f64,
    pub(super) beta2: f64,
    pub(super) mean_correction: f64,
    pub(super) square_correction: f64,
    pub(super) lr: f64,
    pub(super) eps: f64,
    pub(super) decay: f64,
    pub(super) weight_error: f64,
    pub(super) change_error: f64,
    pub(super) mean_error: f64,
    pub(super) square_error: f64,
    pub(super) least_error: f64,
}

/// `worst`, unless `own` is larger. A NaN is not.
#[cube]
fn worse(worst: f64, own: f64) -> f64 {
    select(own > worst, own, worst)
}

/// Leaves the three [`crate::Residuals`].
#[cube(launch_unchecked)]
pub(super) fn residuals(
    out: &mut Array<f64>,
    gradients: &Array<f32>,
    weights: &Array<f32>,
    means: &Array<f32>,
    squares: &Array<f32>,
    new_weights: &Array<f32>,
    new_means: &Array<f32>,
    new_squares: &Array<f32>,
    rule: &Rule,
) {
    let mut of_weight = 0f64;
    let mut if_undecayed = 0f64;
    let mut of_moments = 0f64;
    for at in range_stepped(ABSOLUTE_POS, gradients.len(), out.len() / 3 * WARP) {
        let gradient = f64::cast_from(gradients[at]) * rule.clip;
        let weight = f64::cast_from(weights[at]);
        let mean = f64::cast_from(means[at]);
        let new_mean = f64::cast_from(new_means[at]);
        let new_square = f64::cast_from(new_squares[at]);

        let root = f64::sqrt(new_square / rule.square_correction);
        let change = rule.lr * new_mean / rule.mean_correction / (root + rule.eps);
        let allowed = rule.weight_error * f64::abs(weight) * f64::max(f64::abs(rule.decay), 1f64)
            + rule.change_error * f64::abs(change)
            + rule.least_error;
        let unchanged = f64::cast_from(new_weights[at]) + change;
        let decayed = f64::abs(unchanged - weight * rule.decay) / allowed;
        let undecayed = f64::abs(unchanged - weight) / allowed;
        of_weight = worse(of_weight, decayed);
        if_undecayed = worse(if_undecayed, select(undecayed < decayed, undecayed, decayed));

        let due = rule.beta1 * mean + (1f64 - rule.beta1) * gradient;
        let allowed = rule.mean_error * (f64::abs(mean) + f64::abs(gradient)) + rule.least_error;
        of_moments = worse(of_moments, f64::abs(new_mean - due) / allowed);
        let due =
            rule.beta2 * f64::cast_from(squares[at]) + (1f64 - rule.beta2) * gradient * gradient;
        let allowed = rule.square_error * due + rule.least_error;
        of_moments = worse(of_moments, f64::abs(new_square - due) / allowed);
    }
    let of_weight = plane_max(of_weight);
    let if_undecayed = plane_max(if_undecayed);
    let of_moments = plane_max(of_moments);
    if lane() == 0 {
        out[3 * warp_row()] = of_weight;
        out[3 * warp_row() + 1] = if_undecayed;
        out[3 * warp_row() + 2] = of_moments;
    }
}
