//! Cross-entropy, the gradient norm's sums, and AdamW. Vectors of `N` only make loads wider: a
//! maximum and a sum of integers have no order.

use cubecl::prelude::*;

use super::layers::{WARP, lane, warp_row};
use crate::backend::{LIMB, LOGIT_LIMIT};
use crate::{LOSS_GRID_BITS, NOT_FINITE};

const PER_LOSS_UNIT: f32 = (1u64 << LOSS_GRID_BITS) as f32;
/// Above this, a gradient counts as not finite.
pub(super) const LARGEST: f32 = 1e38;

/// `width` counts vectors, here and below.
#[cube(launch_unchecked)]
pub(super) fn logit_shifts<E: Float, N: Size>(
    out: &mut Array<i64>,
    logits: &Array<Vector<E, N>>,
    width: usize,
    #[define(E)] _type: StorageType,
) {
    let row = warp_row();
    if row < out.len() {
        let mut highest = f32::new(-LOGIT_LIMIT);
        for col in range_stepped(lane(), width, WARP) {
            let values = logits[row * width + col];
            #[unroll]
            for i in 0..logits.vector_size().comptime() {
                let value = f32::cast_from(values[i]);
                highest =
                    f32::max(highest, select(f32::abs(value) < LOGIT_LIMIT, value, LOGIT_LIMIT));
            }
        }
        let highest = plane_max(highest);
        if lane() == 0 {
            out[row] =
                select(highest < LOGIT_LIMIT, i64::cast_from(f32::ceil(highest)), NOT_FINITE);
        }
    }
}

#[cube(launch_unchecked)]
pub(super) fn softmax_sums<E: Float, C: Float, N: Size>(
    out: &mut Array<i64>,
    logits: &Array<Vector<E, N>>,
    shifts: &Array<i64>,
    targets: &Array<i64>,
    width: usize,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let row = warp_row();
    let size = logits.vector_size().comptime();
    if row < shifts.len() {
        let shift = C::cast_from(shifts[row]);
        let mut partial = 0i64;
        for col in range_stepped(lane(), width, WARP) {
            let values = logits[row * width + col];
            #[unroll]
            for i in 0..size {
                let chance = C::exp(C::cast_from(values[i]) - shift);
                partial += i64::cast_from(C::round(chance * C::cast_from(PER_LOSS_UNIT)));
            }
        }
        let sum = plane_sum(partial);
        if lane() == 0 {
            let target = targets[row];
            let mut below = 0i64;
            if target >= 0 && target < i64::cast_from(width * size) {
                let column = usize::cast_from(target);
                let values = logits[row * width + column / size];
                let mut logit = C::from_int(0);
                #[unroll]
                for i in 0..size {
                    logit = select(column % size == i, C::cast_from(values[i]), logit);
                }
                below = i64::cast_from(f64::round(
                    (f64::cast_from(logit) - f64::cast_from(shift)) * f64::cast_from(PER_LOSS_UNIT),
                ));
            }
            let finite = shifts[row] != NOT_FINITE;
            out[2 * row] = select(finite, sum, 0i64);
            out[2 * row + 1] = select(finite, below, 0i64);
        }
    }
}

#[cube(launch_unchecked)]
pub(super) fn cross_entropy_backward<E: Float, C: Float, N: Size>(
    out: &mut Array<Vector<E, N>>,
    logits: &Array<Vector<E, N>>,
    shifts: &Array<i64>,
    sums: &Array<i64>,
    targets: &Array<i64>,
    width: usize,
    scale: f64,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let row = warp_row();
    let size = logits.vector_size().comptime();
    if row < shifts.len() {
        let shift = C::cast_from(shifts[row]);
        let target = targets[row];
        let factor =
            C::cast_from(scale * f64::cast_from(PER_LOSS_UNIT) / f64::cast_from(sums[2 * row]));
        for col in range_stepped(lane(), width, WARP) {
            let values = logits[row * width + col];
            let mut slopes = Vector::<E, N>::empty();
            #[unroll]
            for i in 0..size {
                let chance = C::exp(C::cast_from(values[i]) - shift) * factor;
                let is_target = i64::cast_from(col * size + i) == target;
                let slope = chance - select(is_target, C::cast_from(scale), C::from_int(0));
                slopes[i] = E::cast_from(select(target >= 0, slope, C::from_int(0)));
            }
            out[row * width + col] = slopes;
        }
    }
}

/// Each warp leaves one result in `out`.
#[cube(launch_unchecked)]
pub(super) fn max_abs<C: Float, N: Size>(
    out: &mut Array<f32>,
    x: &Array<Vector<C, N>>,
    #[define(C)] _type: StorageType,
) {
    let mut widest = 0f32;
    for at in range_stepped(ABSOLUTE_POS, x.len(), out.len() * WARP) {
        let values = x[at];
        #[unroll]
        for i in 0..x.vector_size().comptime() {
            let size = f32::abs(f32::cast_from(values[i]));
            widest = f32::max(widest, select(size < LARGEST, size, LARGEST));
        }
    }
    let widest = plane_max(widest);
    if lane() == 0 {
        out[warp_row()] = widest;
    }
}

/// Each warp leaves two limbs in `out`.
#[cube(launch_unchecked)]
pub(super) fn square_sum<C: Float, N: Size>(
    out: &mut Array<i64>,
    x: &Array<Vector<C, N>>,
    scale: f64,
    #[define(C)] _type: StorageType,
) {
    let mut high = 0i64;
    let mut low = 0i64;
    for at in range_stepped(ABSOLUTE_POS, x.len(), out.len() / 2 * WARP) {
        let values = x[at];
        #[unroll]
        for i in 0..x.vector_size().comptime() {
            let value = f64::cast_from(values[i]) * scale;
            let square = value * value * LIMB;
            high += i64::cast_from(f64::round(square));
            low += i64::cast_from(f64::round((square - f64::round(square)) * LIMB));
        }
    }
    let high = plane_sum(high);
    let low = plane_sum(low);
    if lane() == 0 {
        out[2 * warp_row()] = high;
        out[2 * warp_row() + 1] = low;
    }
}

/// `rates` are `AdamW::coefficients`.
#[cube(launch_unchecked)]
pub(super) fn adamw<C: Float>(
    weights: &mut Array<C>,
    means: &mut Array<C>,
    squares: &mut Array<C>,
    grad: &Array<C>,
    rates: &Array<C>,
    #[define(C)] _type: StorageType,
) {
    let at = ABSOLUTE_POS;
    if at < grad.len() {
        let grad = grad[at] * rates[0];
        let mean = means[at] + rates[1] * (grad - means[at]);
        let square = rates[2] * squares[at] + rates[3] * grad * grad;
        means[at] = mean;
        squares[at] = square;
        weights[at] =
            weights[at] * rates[4] - rates[5] * (mean / (C::sqrt(square) * rates[6] + rates[7]));
    }
}
