//! Cross-entropy, the gradient norm's sums, and AdamW.

use super::accumulator::Rounder;
use super::real::{Real, read, slice, slice_mut, write};
use super::simd::{ELEMENT_WORK, over_pieces, over_rows};
use crate::backend::{LIMB, LOGIT_LIMIT};
use crate::{AdamW, DType, LOSS_GRID_BITS, NOT_FINITE, Out, Tensor};

const LOSS_GRID: DType = DType::Grid { bits: LOSS_GRID_BITS as u8 };

pub(super) fn logit_shifts<R: Real>(out: Out, logits: &Tensor) {
    let width = logits.cols();
    let values = read::<R>(logits);
    over_rows(
        [slice_mut::<i64>(out)],
        logits.rows(),
        logits.len() * ELEMENT_WORK,
        #[inline(always)]
        |first, [out]| {
            for (out, row) in out.iter_mut().zip(values[first * width..].chunks(width)) {
                // Ordered as integers, the bits of floats have a maximum that vectorises.
                let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
                let mut highest = i32::MIN;
                let mut widest = 0;
                for value in row {
                    let bits = (value.wide() as f32).to_bits() as i32;
                    highest = highest.max(flip(bits));
                    widest = widest.max(bits & i32::MAX);
                }
                let in_range = f32::from_bits(widest as u32) < LOGIT_LIMIT;
                *out = if in_range {
                    f32::from_bits(flip(highest) as u32).ceil() as i64
                } else {
                    NOT_FINITE
                };
            }
        },
    );
}

pub(super) fn softmax_sums<R: Real>(out: Out, logits: &Tensor, shifts: &Tensor, targets: &Tensor) {
    let width = logits.cols();
    let values = read::<R>(logits);
    let grid = Rounder::new(LOSS_GRID);
    let shifts = slice::<i64>(shifts);
    let targets = slice::<i64>(targets);
    over_rows(
        [slice_mut::<i64>(out)],
        logits.rows(),
        logits.len() * ELEMENT_WORK,
        #[inline(always)]
        |first, [out]| {
            for (row, out) in (first..).zip(out.as_chunks_mut().0) {
                let values = &values[row * width..][..width];
                let shift = shifts[row] as f64;
                let mut sum = 0i64;
                for &value in values {
                    sum = sum.wrapping_add(grid.units((value - R::of(shift)).exp().wide()));
                }
                let target =
                    usize::try_from(targets[row]).ok().and_then(|target| values.get(target));
                let target = target.map_or(0.0, |value| (value.wide() - shift) / LOSS_GRID.unit());
                *out = if shifts[row] == NOT_FINITE {
                    [0; 2]
                } else {
                    [sum, target.round_ties_even() as i64]
                };
            }
        },
    );
}

pub(super) fn cross_entropy_backward<R: Real>(
    out: Out,
    logits: &Tensor,
    stats: [&Tensor; 3],
    scale: f64,
) {
    let width = logits.cols();
    let values = read::<R>(logits);
    let [shifts, sums, targets] = stats.map(slice::<i64>);
    write([out], |outs: [&mut [R]; 1]| {
        over_rows(
            outs,
            logits.rows(),
            logits.len() * ELEMENT_WORK,
            #[inline(always)]
            |first, [out]| {
                for (row, out) in (first..).zip(out.chunks_mut(width)) {
                    let Ok(target) = usize::try_from(targets[row]) else {
                        out.fill(R::ZERO);
                        continue;
                    };
                    // A row that is not finite has a sum of zero, and so a gradient of NaN.
                    let factor = R::of(scale / (sums[2 * row] as f64 * LOSS_GRID.unit()));
                    let shift = R::of(shifts[row] as f64);
                    for (out, &value) in out.iter_mut().zip(&values[row * width..]) {
                        *out = (value - shift).exp() * factor;
                    }
                    if let Some(out) = out.get_mut(target) {
                        *out = *out - R::of(scale);
                    }
                }
            },
        );
    });
}

pub(super) fn max_abs<R: Real>(tensor: &Tensor) -> f64 {
    let values = slice::<R>(tensor);
    let pieces = over_pieces(
        values.len(),
        #[inline(always)]
        |piece| {
            let mut widest = 0;
            for value in &values[piece] {
                widest = widest.max((value.wide() as f32).abs().to_bits());
            }
            widest
        },
    );
    let widest = pieces.into_iter().max().unwrap_or(0);
    f32::from_bits(widest.min(f32::INFINITY.to_bits())).into()
}

pub(super) fn square_sum<R: Real>(tensor: &Tensor, scale: f64) -> [i64; 2] {
    let whole = Rounder::new(DType::I64);
    let scale = scale * LIMB.sqrt();
    let values = slice::<R>(tensor);
    let pieces = over_pieces(
        values.len(),
        #[inline(always)]
        |piece| {
            let mut high = 0;
            let mut low = 0;
            for value in &values[piece] {
                let square = (value.wide() * scale) * (value.wide() * scale);
                high += whole.units(square);
                low += whole.units((square - square.round_ties_even()) * LIMB);
            }
            [high, low]
        },
    );
    [0, 1].map(|limb| pieces.iter().map(|limbs| limbs[limb]).sum())
}

pub(super) fn adamw<R: Real>(state: [Out; 3], grad: &Tensor, step: &AdamW) {
    let [clip, rate1, beta2, rate2, decay, step_size, unbias, eps] = step.coefficients().map(R::of);
    let grad = slice::<R>(grad);
    over_rows(
        state.map(slice_mut::<R>),
        grad.len(),
        grad.len() * ELEMENT_WORK,
        #[inline(always)]
        |first, [weights, means, squares]| {
            for (((weight, mean), square), &grad) in
                weights.iter_mut().zip(means).zip(squares).zip(&grad[first..])
            {
                let grad = grad * clip;
                *mean += rate1 * (grad - *mean);
                *square = beta2 * *square + rate2 * grad * grad;
                *weight = *weight * decay - step_size * (*mean / (square.root() * unbias + eps));
            }
        },
    );
}
