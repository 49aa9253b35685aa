//! Casts, copies and sums of whole rows.

use std::sync::atomic::{AtomicBool, Ordering};

use half::f16;

use super::accumulator::{Accumulator, Rounder};
use super::real::{Real, bytes, dot, narrow, read, slice, slice_mut, widen, write};
use super::simd::{ELEMENT_WORK, over_rows};
use crate::backend::RowGroups;
use crate::{DType, NO_ROW, Out, Reduce, Tensor};

/// `out[i] = map(a[i], b[i])`.
fn zip_map<I: bytemuck::Pod + Sync, O: bytemuck::Pod + Send>(
    out: Out,
    [a, b]: [&Tensor; 2],
    map: impl Fn(I, I) -> O + Sync,
) {
    let a = slice::<I>(a);
    let b = slice::<I>(b);
    over_rows(
        [slice_mut(out)],
        a.len(),
        a.len() * ELEMENT_WORK / 4,
        #[inline(always)]
        |first, [out]| {
            for ((out, &a), &b) in out.iter_mut().zip(&a[first..]).zip(&b[first..]) {
                *out = map(a, b);
            }
        },
    );
}

pub(super) fn convert(out: Out, x: &Tensor, scale: f64) {
    fn to<I: bytemuck::Pod + Sync>(out: Out, x: &Tensor, value: impl Fn(I) -> f64 + Sync) {
        match out.dtype {
            DType::Bf16 => zip_map(out, [x, x], |x, _| narrow(value(x) as f32)),
            DType::F16 => zip_map(out, [x, x], |x, _| f16::from_f32(value(x) as f32)),
            DType::F32 => zip_map(out, [x, x], |x, _| value(x) as f32),
            DType::F64 => zip_map(out, [x, x], |x, _| value(x)),
            DType::I64 | DType::Grid { .. } => zip_map(out, [x, x], |x, _| value(x) as i64),
        }
    }
    let scale = scale * x.dtype().unit() / out.dtype.unit();
    match x.dtype() {
        DType::Bf16 => to(out, x, |bits| f64::from(widen(bits)) * scale),
        DType::F16 => to(out, x, |half: f16| f64::from(half.to_f32()) * scale),
        DType::F32 => to(out, x, |value: f32| f64::from(value) * scale),
        DType::F64 => to(out, x, |value: f64| value * scale),
        DType::I64 | DType::Grid { .. } => to(out, x, |units: i64| units as f64 * scale),
    }
}

pub(super) fn round_to_bf16(out: Out) {
    let len = out.len();
    over_rows(
        [slice_mut::<f32>(out)],
        len,
        len * ELEMENT_WORK / 4,
        #[inline(always)]
        |_, [values]| values.iter_mut().for_each(|value| *value = widen(narrow(*value))),
    );
}

pub(super) fn combine(out: Out, parts: [&Tensor; 2], reduce: Reduce) {
    match (out.dtype, reduce) {
        (_, Reduce::Max) => zip_map(out, parts, i64::max),
        (DType::Bf16, _) => zip_map(out, parts, |a, b| narrow(widen(a) + widen(b))),
        (DType::F16, _) => zip_map(out, parts, |a: f16, b| a + b),
        (DType::F32, _) => zip_map(out, parts, |a: f32, b| a + b),
        (DType::F64, _) => zip_map(out, parts, |a: f64, b| a + b),
        (DType::I64 | DType::Grid { .. }, _) => zip_map(out, parts, i64::wrapping_add),
    }
}

pub(super) fn copy_columns(out: Out, to: usize, x: &Tensor, from: usize, width: usize) {
    let size = x.dtype().size();
    let out_cols = out.shape[1];
    let rows = slice_mut::<u8>(out).chunks_mut(out_cols * size);
    for (out, row) in rows.zip(bytes(x).chunks(x.cols() * size)) {
        let source = &row[from * size..][..width * size];
        over_rows(
            [&mut out[to * size..][..source.len()]],
            source.len(),
            width * ELEMENT_WORK / 8,
            #[inline(always)]
            |first, [out]| out.copy_from_slice(&source[first..][..out.len()]),
        );
    }
}

pub(super) fn gather_rows(out: Out, x: &Tensor, rows: &[i64]) {
    let width = x.cols() * x.dtype().size();
    let source = bytes(x);
    for (out, &row) in slice_mut::<u8>(out).chunks_mut(width).zip(rows) {
        match row {
            NO_ROW => out.fill(0),
            _ => out.copy_from_slice(&source[row as usize * width..][..width]),
        }
    }
}

pub(super) fn sum_rows<R: Real, A: Accumulator<R>, const M: usize>(
    out: Out,
    x: &Tensor,
    groups: &RowGroups,
    overflow: &AtomicBool,
) {
    let width = x.cols();
    let values = read::<R>(x);
    let mut rounder = Rounder::new(out.dtype);
    let sums = slice_mut::<A>(out);
    for (&target, bounds) in groups.targets.iter().zip(groups.starts.windows(2)) {
        let sums = &mut sums[target as usize * width..][..width];
        for &source in &groups.sources[bounds[0] as usize..bounds[1] as usize] {
            for (sum, &value) in sums.iter_mut().zip(&values[source as usize * width..]) {
                sum.add_watched(value, &mut rounder);
            }
        }
    }
    overflow.fetch_or(rounder.overflowed(), Ordering::Relaxed);
}

pub(super) fn scale_rows<R: Real>(out: Out, x: &Tensor, factors: &Tensor) {
    let values = read::<R>(x);
    let width = x.cols();
    write([out], |[out]: [&mut [R]; 1]| {
        for ((out, row), &factor) in
            out.chunks_mut(width).zip(values.chunks(width)).zip(slice::<R>(factors))
        {
            for (out, &value) in out.iter_mut().zip(row) {
                *out = value * factor;
            }
        }
    });
}

pub(super) fn row_dots<R: Real>(out: Out, a: &Tensor, b: &Tensor) {
    let width = a.cols();
    let [left, right] = [a, b].map(read::<R>);
    over_rows(
        [slice_mut::<R>(out)],
        a.rows(),
        a.len() * ELEMENT_WORK,
        #[inline(always)]
        |first, [out]| {
            for (row, out) in (first..).zip(out) {
                *out = dot(&left[row * width..][..width], &right[row * width..][..width]);
            }
        },
    );
}
