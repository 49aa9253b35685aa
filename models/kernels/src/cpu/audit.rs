//! Digests, perturbations and the audits of an update.

use half::{bf16, f16};
use rayon::prelude::*;

use super::real::{Real, slice, slice_mut};
use super::simd::{over_pieces, vectorised};
use crate::backend::{Fineness, MIX, PIECE};
use crate::{DType, Out, Positions, Residuals, Tensor, UpdateAudit};

/// Residuals are kept in this many parts, which a processor works on side by side.
const LANES: usize = 8;

#[inline(always)]
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(MIX[0]);
    x = (x ^ (x >> 27)).wrapping_mul(MIX[1]);
    x ^ (x >> 31)
}

pub(super) fn digest(shard: &Tensor, at: Positions) -> u64 {
    let values = slice::<f32>(shard);
    let sums = over_pieces(
        values.len(),
        #[inline(always)]
        |piece| {
            let mut sum = 0u64;
            let mut done = piece.start;
            for run in at.runs(piece) {
                for (index, value) in values[done..][..run.len()].iter().enumerate() {
                    // A sum across ranks does not keep the sign of a zero.
                    let bits = (value + 0.0).to_bits();
                    let position = (run.start + index) as u64 + 1;
                    sum = sum.wrapping_add(mix(position.rotate_left(32) ^ u64::from(bits)));
                }
                done += run.len();
            }
            sum
        },
    );
    sums.into_iter().fold(0, u64::wrapping_add)
}

pub(super) fn perturb(out: Out, at: Positions, key: u64, relative: f64) {
    slice_mut::<f32>(out).par_chunks_mut(PIECE).enumerate().for_each(|(index, mut values)| {
        vectorised(
            #[inline(always)]
            || {
                for run in at.runs(index * PIECE..index * PIECE + values.len()) {
                    let in_run = values.split_off_mut(..run.len()).unwrap_or_default();
                    for (value, position) in in_run.iter_mut().zip(run) {
                        let is_up = mix(key.wrapping_add(position as u64)) & 1 == 0;
                        let factor = if is_up { 1.0 + relative } else { 1.0 - relative };
                        *value = (f64::from(*value) * factor) as f32;
                    }
                }
            },
        );
    });
}

pub(super) fn is_cast<R: Real>(cast: &Tensor, master: &Tensor) -> bool {
    let master = slice::<R>(master);
    let is_equal = |due: f64, seen: f64| due == seen || due.is_nan();
    let pieces = over_pieces(
        master.len(),
        #[inline(always)]
        |piece| {
            let mut are_equal = true;
            let master = master[piece.clone()].iter().map(|value| value.wide());
            if cast.dtype() == DType::Bf16 {
                for (due, seen) in master.zip(&slice::<bf16>(cast)[piece]) {
                    let due = bf16::from_f32(due as f32);
                    are_equal &= is_equal(due.to_f32().into(), seen.to_f32().into());
                }
            } else if cast.dtype() == DType::F16 {
                for (due, seen) in master.zip(&slice::<f16>(cast)[piece]) {
                    are_equal &= is_equal(f16::from_f32(due as f32).to_f64(), seen.to_f64());
                }
            } else {
                for (due, seen) in master.zip(&slice::<R>(cast)[piece]) {
                    are_equal &= is_equal(due, seen.wide());
                }
            }
            are_equal
        },
    );
    pieces.into_iter().all(|are_equal| are_equal)
}

pub(super) fn fineness(x: &Tensor) -> Fineness {
    let values = slice::<f32>(x);
    let ranks = over_pieces(
        values.len(),
        #[inline(always)]
        |piece| {
            let mut finest = 0;
            for value in &values[piece] {
                let is_finer = value.to_bits() & 0xffff != 0 || value.is_nan();
                finest = finest.max(u32::from(*value != 0.0) + u32::from(is_finer));
            }
            finest
        },
    );
    Fineness::ranked(ranks.into_iter().max().unwrap_or(0))
}

/// One element's gradient, and its weight and moments before the step and after it.
type Element = [f32; 7];

impl UpdateAudit {
    #[inline(always)]
    fn of_element(&self, element: Element) -> Residuals {
        let gradient = f64::from(element[0]) * self.clip;
        let [weight, mean, square] = [element[1] as f64, element[2] as f64, element[3] as f64];
        let [new_weight, new_mean, new_square] =
            [element[4] as f64, element[5] as f64, element[6] as f64];
        let residual = |gap: f64, allowed: f64| gap.abs() / (allowed + self.least_error);

        let root = (new_square / self.corrections[1]).sqrt();
        let change = self.lr * new_mean / self.corrections[0] / (root + self.eps);
        let allowed = self.weight_error * weight.abs() * self.decay.abs().max(1.0)
            + self.change_error * change.abs();
        let decayed = residual(new_weight + change - weight * self.decay, allowed);
        let undecayed = residual(new_weight + change - weight, allowed);

        let [beta1, beta2] = self.betas;
        let due_mean = beta1 * mean + (1.0 - beta1) * gradient;
        let due_square = beta2 * square + (1.0 - beta2) * gradient * gradient;
        let of_mean =
            residual(new_mean - due_mean, self.mean_error * (mean.abs() + gradient.abs()));
        let of_square = residual(new_square - due_square, self.square_error * due_square);
        Residuals {
            weight: decayed,
            weight_if_undecayed: decayed.min(undecayed),
            moments: of_mean.max(of_square),
        }
    }
}

pub(super) fn residuals(
    audit: &UpdateAudit,
    gradient: &Tensor,
    [before, after]: &[[Tensor; 3]; 2],
) -> Residuals {
    let tensors = [gradient, &before[0], &before[1], &before[2], &after[0], &after[1], &after[2]];
    let columns = tensors.map(slice::<f32>);
    let pieces = over_pieces(
        gradient.len(),
        #[inline(always)]
        |piece| {
            let parts = columns.map(|column| column[piece.clone()].as_chunks::<LANES>());
            let mut weight = [0.0f64; LANES];
            let mut weight_if_undecayed = [0.0f64; LANES];
            let mut moments = [0.0f64; LANES];
            for chunk in 0..piece.len() / LANES {
                let mut lanes = [[0.0; LANES]; 7];
                for (lanes, (chunks, _)) in lanes.iter_mut().zip(&parts) {
                    *lanes = chunks[chunk];
                }
                for lane in 0..LANES {
                    let mut element = [0.0; 7];
                    for (value, lanes) in element.iter_mut().zip(&lanes) {
                        *value = lanes[lane];
                    }
                    let own = audit.of_element(element);
                    weight[lane] = weight[lane].max(own.weight);
                    weight_if_undecayed[lane] =
                        weight_if_undecayed[lane].max(own.weight_if_undecayed);
                    moments[lane] = moments[lane].max(own.moments);
                }
            }
            let in_lanes = (0..LANES).map(|lane| Residuals {
                weight: weight[lane],
                weight_if_undecayed: weight_if_undecayed[lane],
                moments: moments[lane],
            });
            let rest = (0..piece.len() % LANES)
                .map(|at| audit.of_element(parts.map(|(_, rest)| rest[at])));
            in_lanes.chain(rest).fold(Residuals::default(), Residuals::max)
        },
    );
    pieces.into_iter().fold(Residuals::default(), Residuals::max)
}
