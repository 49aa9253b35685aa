//! Casts, copies and sums of whole rows. A thread owns one element of the output, or one vector of
//! `N`, which only makes its loads wider.

use cubecl::prelude::*;
use half::bf16;

use super::accumulator::add_piece;

#[cube(launch_unchecked)]
pub(super) fn clear<E: Numeric, N: Size>(
    out: &mut Array<Vector<E, N>>,
    #[define(E)] _type: StorageType,
) {
    if ABSOLUTE_POS < out.len() {
        out[ABSOLUTE_POS] = Vector::<E, N>::cast_from(E::from_int(0));
    }
}

#[cube(launch_unchecked)]
pub(super) fn convert<I: Numeric, C: Float, O: Numeric, N: Size>(
    out: &mut Array<Vector<O, N>>,
    x: &Array<Vector<I, N>>,
    scale: f64,
    #[define(I, C, O)] _types: [StorageType; 3],
) {
    if ABSOLUTE_POS < out.len() {
        let values = x[ABSOLUTE_POS];
        let mut converted = Vector::<O, N>::empty();
        #[unroll]
        for i in 0..x.vector_size().comptime() {
            converted[i] = O::cast_from(C::cast_from(values[i]) * C::cast_from(scale));
        }
        out[ABSOLUTE_POS] = converted;
    }
}

#[cube(launch_unchecked)]
pub(super) fn round_to_bf16<N: Size>(values: &mut Array<Vector<f32, N>>) {
    if ABSOLUTE_POS < values.len() {
        let own = values[ABSOLUTE_POS];
        let mut rounded = Vector::<f32, N>::empty();
        #[unroll]
        for i in 0..values.vector_size().comptime() {
            rounded[i] = f32::cast_from(bf16::cast_from(own[i]));
        }
        values[ABSOLUTE_POS] = rounded;
    }
}

#[cube(launch_unchecked)]
pub(super) fn combine<E: Numeric, N: Size>(
    out: &mut Array<Vector<E, N>>,
    a: &Array<Vector<E, N>>,
    b: &Array<Vector<E, N>>,
    #[comptime] maximum: bool,
    #[define(E)] _type: StorageType,
) {
    if ABSOLUTE_POS < out.len() {
        let one = a[ABSOLUTE_POS];
        let other = b[ABSOLUTE_POS];
        let mut combined = Vector::<E, N>::empty();
        #[unroll]
        for i in 0..a.vector_size().comptime() {
            if maximum {
                combined[i] = select(one[i] > other[i], one[i], other[i]);
            } else {
                combined[i] = one[i] + other[i];
            }
        }
        out[ABSOLUTE_POS] = combined;
    }
}

/// Every size counts vectors.
#[cube(launch_unchecked)]
pub(super) fn copy_columns<E: Numeric, N: Size>(
    out: &mut Array<Vector<E, N>>,
    x: &Array<Vector<E, N>>,
    count: usize,
    width: usize,
    out_cols: usize,
    to: usize,
    x_cols: usize,
    source: usize,
    #[define(E)] _type: StorageType,
) {
    if ABSOLUTE_POS < count {
        let row = ABSOLUTE_POS / width;
        let col = ABSOLUTE_POS % width;
        out[row * out_cols + to + col] = x[row * x_cols + source + col];
    }
}

#[cube(launch_unchecked)]
pub(super) fn gather_rows<E: Numeric>(
    out: &mut Array<E>,
    x: &Array<E>,
    rows: &Array<i64>,
    width: usize,
    #[define(E)] _type: StorageType,
) {
    if ABSOLUTE_POS < out.len() {
        let row = rows[ABSOLUTE_POS / width];
        let mut value = E::from_int(0);
        if row >= 0 {
            value = x[usize::cast_from(row) * width + ABSOLUTE_POS % width];
        }
        out[ABSOLUTE_POS] = value;
    }
}

/// `groups` is the targets, then their starts, then the sources.
#[cube(launch_unchecked)]
pub(super) fn sum_rows<E: Float, C: Float, A: Numeric>(
    out: &mut Array<A>,
    x: &Array<E>,
    groups: &Array<i64>,
    overflow: &mut Array<i64>,
    targets: usize,
    width: usize,
    per_unit: f32,
    #[comptime] exact: bool,
    #[define(E, C, A)] _types: [StorageType; 3],
) {
    if ABSOLUTE_POS < targets * width {
        let group = ABSOLUTE_POS / width;
        let col = ABSOLUTE_POS % width;
        let at = usize::cast_from(groups[group]) * width + col;
        let mut sum = out[at];
        for source in
            usize::cast_from(groups[targets + group])..usize::cast_from(groups[targets + group + 1])
        {
            let row = usize::cast_from(groups[2 * targets + 1 + source]);
            sum = add_piece::<C, A>(
                sum,
                C::cast_from(x[row * width + col]),
                per_unit,
                overflow,
                exact,
            );
        }
        out[at] = sum;
    }
}

#[cube(launch_unchecked)]
pub(super) fn scale_rows<E: Float, C: Float, O: Float>(
    out: &mut Array<O>,
    x: &Array<E>,
    factors: &Array<C>,
    width: usize,
    #[define(E, C, O)] _types: [StorageType; 3],
) {
    if ABSOLUTE_POS < out.len() {
        out[ABSOLUTE_POS] =
            O::cast_from(C::cast_from(x[ABSOLUTE_POS]) * factors[ABSOLUTE_POS / width]);
    }
}
