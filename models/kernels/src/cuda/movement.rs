//! Casts, copies and sums of whole rows. A thread owns one element of the output.

use cubecl::prelude::*;

use super::accumulator::add_piece;

#[cube(launch_unchecked)]
pub(super) fn clear<E: Numeric>(out: &mut Array<E>, #[define(E)] _type: StorageType) {
    if ABSOLUTE_POS < out.len() {
        out[ABSOLUTE_POS] = E::from_int(0);
    }
}

#[cube(launch_unchecked)]
pub(super) fn convert<I: Numeric, C: Float, O: Numeric>(
    out: &mut Array<O>,
    x: &Array<I>,
    scale: f64,
    #[define(I, C, O)] _types: [StorageType; 3],
) {
    if ABSOLUTE_POS < out.len() {
        out[ABSOLUTE_POS] = O::cast_from(C::cast_from(x[ABSOLUTE_POS]) * C::cast_from(scale));
    }
}

#[cube(launch_unchecked)]
pub(super) fn combine<E: Numeric>(
    out: &mut Array<E>,
    a: &Array<E>,
    b: &Array<E>,
    #[comptime] maximum: bool,
    #[define(E)] _type: StorageType,
) {
    if ABSOLUTE_POS < out.len() {
        let a = a[ABSOLUTE_POS];
        let b = b[ABSOLUTE_POS];
        if maximum {
            out[ABSOLUTE_POS] = select(a > b, a, b);
        } else {
            out[ABSOLUTE_POS] = a + b;
        }
    }
}

#[cube(launch_unchecked)]
pub(super) fn copy_columns<E: Numeric>(
    out: &mut Array<E>,
    x: &Array<E>,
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
