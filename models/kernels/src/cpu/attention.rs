//! Causal attention, sixteen queries at a time. Each query has a vector lane to itself and meets
//! its keys in order, so its bits do not depend on which queries share its tile.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;

use super::accumulator::{Accumulator, Rounder};
use super::real::{Real, dot, read, slice, slice_mut, write};
use super::simd::{LANES, Lanes, padded, tasks_for, tile_of_columns, tile_of_rows, vectorised};
use crate::backend::Heads;
use crate::{Attention, MaskedAttention, Out, Tensor};

/// One sequence's columns of one head, inside a `[sequences * length, heads * width]` matrix.
#[derive(Clone, Copy)]
struct Head<'a, R> {
    values: &'a [R],
    stride: usize,
    width: usize,
}

impl<R: Real> Head<'_, R> {
    #[inline(always)]
    fn row(&self, row: usize) -> &[R] {
        &self.values[row * self.stride..][..self.width]
    }

    /// `[width]` vectors, with a row in each lane.
    #[inline(always)]
    fn in_lanes(&self, rows: Range<usize>, to: &mut [Lanes<R>]) {
        to.fill([R::ZERO; LANES]);
        for (lane, row) in rows.enumerate() {
            for (lanes, &value) in to.iter_mut().zip(self.row(row)) {
                lanes[lane % LANES] = value;
            }
        }
    }

    /// `[width / W][rows]` runs of `W` columns.
    #[inline(always)]
    fn in_runs<const W: usize>(&self, rows: Range<usize>, to: &mut Vec<[R; W]>) {
        to.clear();
        for first in (0..self.width).step_by(W) {
            for row in rows.clone() {
                to.push(padded(&self.row(row)[first..]));
            }
        }
    }

    /// `[rows / M][width]` runs of `M` rows.
    #[inline(always)]
    fn in_blocks<const M: usize>(&self, rows: usize) -> Vec<[R; M]> {
        let mut blocks = vec![[R::ZERO; M]; rows.div_ceil(M) * self.width];
        for row in 0..rows {
            for (block, &value) in blocks[row / M * self.width..].iter_mut().zip(self.row(row)) {
                block[row % M] = value;
            }
        }
        blocks
    }
}

struct Problem<'a, R: Real> {
    spec: &'a Attention,
    sizes: Heads,
    qkv: [Cow<'a, [R]>; 3],
    positions: &'a [i64],
    first_keys: Option<&'a [i64]>,
    scale: R,
    group: usize,
}

impl<'a, R: Real> Problem<'a, R> {
    fn new(qkv: [&'a Tensor; 3], spec: &'a MaskedAttention) -> Self {
        let positions = slice(&spec.positions);
        let group = spec.heads / spec.kv_heads;
        Self {
            spec,
            sizes: spec.sizes(qkv),
            qkv: qkv.map(read),
            positions,
            first_keys: spec.first_keys.as_ref().map(slice),
            scale: R::of(spec.scale),
            group,
        }
    }

    /// Runs `task(sequence, kv_head)` for each, in that order.
    fn tasks<T: Send>(&self, task: impl Fn(usize, usize) -> T + Sync) -> Vec<T> {
        let Attention { sequences, heads, kv_heads, .. } = *self.spec;
        let run = |index| {
            vectorised(
                #[inline(always)]
                || task(index / kv_heads, index % kv_heads),
            )
        };
        let work =
            sequences * heads * self.sizes.queries * self.sizes.keys * (self.sizes.key_dim + LANES);
        match tasks_for(work) {
            1 => (0..sequences * kv_heads).map(run).collect(),
            _ => (0..sequences * kv_heads).into_par_iter().map(run).collect(),
        }
    }

    fn head<'v>(
        &self,
        values: &'v [R],
        sequence: usize,
        head: usize,
        heads: usize,
        width: usize,
    ) -> Head<'v, R> {
        let start = sequence * (values.len() / self.spec.sequences) + head * width;
        Head { values: &values[start..], stride: heads * width, width }
    }

    fn query_head<'v>(
        &self,
        values: &'v [R],
        sequence: usize,
        head: usize,
        width: usize,
    ) -> Head<'v, R> {
        self.head(values, sequence, head, self.spec.heads, width)
    }

    fn keys_and_values(&self, sequence: usize, kv_head: usize) -> [Head<'_, R>; 2] {
        [(1, self.sizes.key_dim), (2, self.sizes.value_dim)].map(|(which, width)| {
            self.head(&self.qkv[which], sequence, kv_head, self.spec.kv_heads, width)
        })
    }

    /// The number of keys that any of these queries sees.
    fn visible(&self, queries: &Range<usize>) -> usize {
        self.positions[queries.end - 1] as usize + 1
    }

    /// Sets each query's lane to minus infinity for the keys that it does not see.
    #[inline(always)]
    fn mask(&self, sequence: usize, queries: Range<usize>, by_key: &mut [Lanes<R>]) {
        let value = R::of(f64::NEG_INFINITY);
        if let Some(first_keys) = self.first_keys {
            let own = &first_keys[sequence * self.sizes.queries..][queries.clone()];
            for (lane, &first) in own.iter().enumerate() {
                by_key[..first as usize].iter_mut().for_each(|lanes| lanes[lane % LANES] = value);
            }
        }
        let mut last = [i32::MAX; LANES];
        for (last, &position) in last.iter_mut().zip(&self.positions[queries]) {
            *last = position as i32;
        }
        for (key, lanes) in by_key.iter_mut().enumerate().skip(last[0] as usize + 1) {
            for lane in 0..LANES {
                lanes[lane] = if key as i32 > last[lane] { value } else { lanes[lane] };
            }
        }
    }

    /// Copies each task's `[length, width]` result into its columns of `out`.
    fn scatter<T: Copy>(
        &self,
        out: &mut [T],
        results: impl Iterator<Item = Vec<T>>,
        length: usize,
    ) {
        let kv_heads = self.spec.kv_heads;
        for (task, result) in results.enumerate() {
            let width = result.len() / length;
            for (row, values) in (task / kv_heads * length..).zip(result.chunks(width)) {
                out[(row * kv_heads + task % kv_heads) * width..][..width].copy_from_slice(values);
            }
        }
    }
}

/// `by_key[key][lane] = <keys[key], queries[lane]>`, for whole blocks of keys.
#[inline(always)]
fn dots<R: Real, const M: usize>(blocks: &[[R; M]], queries: &[Lanes<R>], by_key: &mut [Lanes<R>]) {
    for (tile, block) in
        by_key.as_chunks_mut::<M>().0.iter_mut().zip(blocks.chunks_exact(queries.len()))
    {
        *tile = tile_of_columns(block, queries);
    }
}

/// `by_column[column][lane] = sum over keys of weights[key][lane] * values[key][column]`.
#[inline(always)]
fn mix<R: Real, const M: usize>(
    runs: &[[R; M]],
    keys: usize,
    weights: &[Lanes<R>],
    by_column: &mut [Lanes<R>],
) {
    for (tile, run) in by_column.as_chunks_mut::<M>().0.iter_mut().zip(runs.chunks_exact(keys)) {
        *tile = tile_of_columns(run, weights);
    }
}

fn tiles(length: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(size).map(move |start| start..(start + size).min(length))
}

pub(super) fn forward<R: Real, const M: usize>(
    outs: [Out; 2],
    qkv: [&Tensor; 3],
    spec: &MaskedAttention,
) {
    let problem = Problem::<R>::new(qkv, spec);
    let Heads { queries: length, keys, key_dim, value_dim } = problem.sizes;
    let group = problem.group;
    let results = problem.tasks(
        #[inline(always)]
        |sequence, kv_head| {
            let [key_head, value_head] = problem.keys_and_values(sequence, kv_head);
            let key_blocks = key_head.in_blocks::<M>(keys);
            let mut value_runs = Vec::new();
            value_head.in_runs::<M>(0..keys, &mut value_runs);
            let lanes = |count: usize| vec![[R::ZERO; LANES]; count];
            let mut query = lanes(key_dim);
            let mut scores = lanes(keys.next_multiple_of(M));
            let mut mixed = lanes(value_dim.next_multiple_of(M));
            let mut output = vec![R::ZERO; length * group * value_dim];
            let mut log_sums = vec![R::ZERO; length * group];

            for member in 0..group {
                let query_head = problem.query_head(
                    &problem.qkv[0],
                    sequence,
                    kv_head * group + member,
                    key_dim,
                );
                for queries in tiles(length, LANES) {
                    let visible = problem.visible(&queries);
                    query_head.in_lanes(queries.clone(), &mut query);
                    dots(&key_blocks, &query, &mut scores[..visible.next_multiple_of(M)]);
                    let scores = &mut scores[..visible];
                    problem.mask(sequence, queries.clone(), scores);

                    let mut peak = scores[0];
                    for lanes in &*scores {
                        for lane in 0..LANES {
                            peak[lane] =
                                if lanes[lane] > peak[lane] { lanes[lane] } else { peak[lane] };
                        }
                    }
                    let mut total = [R::ZERO; LANES];
                    for lanes in &mut *scores {
                        for lane in 0..LANES {
                            lanes[lane] = ((lanes[lane] - peak[lane]) * problem.scale).exp();
                            total[lane] += lanes[lane];
                        }
                    }
                    mix(&value_runs, keys, scores, &mut mixed);
                    for lanes in &mut mixed {
                        for lane in 0..LANES {
                            lanes[lane] = lanes[lane] / total[lane];
                        }
                    }
                    for (lane, row) in queries.enumerate() {
                        let at = row * group + member;
                        log_sums[at] =
                            R::of((peak[lane] * problem.scale).wide() + total[lane].wide().ln());
                        for (out, lanes) in
                            output[at * value_dim..][..value_dim].iter_mut().zip(&mixed)
                        {
                            *out = lanes[lane % LANES];
                        }
                    }
                }
            }
            (output, log_sums)
        },
    );
    let (outputs, log_sums): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    write(outs, |[output, sums]| {
        problem.scatter(output, outputs.into_iter(), length);
        problem.scatter(sums, log_sums.into_iter(), length);
    });
}

/// Adds one piece, `weights[key][..queries] . rows`, to each key's gradient.
#[inline(always)]
fn add_by_key<R: Real, A: Accumulator<R>, const M: usize>(
    sums: &mut [Lanes<A>],
    weights: &[Lanes<R>],
    runs: &[Lanes<R>],
    queries: usize,
    rounder: &mut Rounder,
) {
    let keys = sums.len() / (runs.len() / queries);
    for (sums, run) in sums.chunks_exact_mut(keys).zip(runs.chunks_exact(queries)) {
        for (sums, block) in sums.as_chunks_mut::<M>().0.iter_mut().zip(weights.as_chunks::<M>().0)
        {
            let mut rows = [&block[0][..]; M];
            for row in 0..M {
                rows[row] = &block[row];
            }
            let tile = tile_of_rows(rows, run);
            for (sum, &piece) in sums.as_flattened_mut().iter_mut().zip(tile.as_flattened()) {
                sum.add_watched(piece, rounder);
            }
        }
    }
}

pub(super) fn backward<R: Real, A: Accumulator<R>, const M: usize>(
    [query_out, key_out, value_out]: [Out; 3],
    qkv: [&Tensor; 3],
    saved: [&Tensor; 3],
    spec: &MaskedAttention,
    piece: usize,
    overflow: &AtomicBool,
) {
    let problem = Problem::<R>::new(qkv, spec);
    let Heads { queries: length, keys, key_dim, value_dim } = problem.sizes;
    let group = problem.group;
    let [output, log_sums, grad] = saved.map(read::<R>);
    // On a grid, no tile of queries may cross a multiple of `piece`.
    let queries_per_tile = if A::EXACT {
        (1..=LANES).rev().find(|&size| piece.is_multiple_of(size)).unwrap_or(LANES)
    } else {
        LANES
    };
    let padded_keys = keys.next_multiple_of(M);
    let dtype = key_out.dtype;

    let results = problem.tasks(
        #[inline(always)]
        |sequence, kv_head| {
            let [key_head, value_head] = problem.keys_and_values(sequence, kv_head);
            let key_blocks = key_head.in_blocks::<M>(keys);
            let value_blocks = value_head.in_blocks::<M>(keys);
            let mut key_runs = Vec::new();
            let mut runs = Vec::new();
            let mut rounder = Rounder::new(dtype);
            key_head.in_runs::<M>(0..keys, &mut key_runs);
            let lanes = |count: usize| vec![[R::ZERO; LANES]; count];
            let mut query = lanes(key_dim);
            let mut upstream = lanes(value_dim);
            let mut chances = lanes(padded_keys);
            let mut slopes = lanes(padded_keys);
            let mut mixed = lanes(key_dim.next_multiple_of(M));
            let mut query_grad = vec![R::ZERO; length * group * key_dim];
            let [mut key_sums, mut value_sums] = [key_dim, value_dim]
                .map(|width| vec![[A::zeroed(); LANES]; width.div_ceil(LANES) * padded_keys]);

            for member in 0..group {
                let head = |values, width| {
                    problem.query_head(values, sequence, kv_head * group + member, width)
                };
                let query_head = head(&problem.qkv[0], key_dim);
                let grad_head = head(&grad, value_dim);
                let output_head = head(&output, value_dim);
                let log_sum_head = head(&log_sums, 1);
                for queries in tiles(length, queries_per_tile) {
                    let visible = problem.visible(&queries).next_multiple_of(M);
                    let chances = &mut chances[..visible];
                    let slopes = &mut slopes[..visible];
                    query_head.in_lanes(queries.clone(), &mut query);
                    grad_head.in_lanes(queries.clone(), &mut upstream);
                    dots(&key_blocks, &query, chances);
                    dots(&value_blocks, &upstream, slopes);
                    problem.mask(sequence, queries.clone(), chances);

                    let mut log_sum = [R::ZERO; LANES];
                    let mut mean_slope = [R::ZERO; LANES];
                    for (lane, row) in queries.clone().enumerate() {
                        log_sum[lane] = log_sum_head.row(row)[0];
                        mean_slope[lane] = dot(grad_head.row(row), output_head.row(row));
                    }
                    for (chances, slopes) in chances.iter_mut().zip(&mut *slopes) {
                        for lane in 0..LANES {
                            chances[lane] = chances[lane].fma(problem.scale, -log_sum[lane]).exp();
                            slopes[lane] =
                                chances[lane] * (slopes[lane] - mean_slope[lane]) * problem.scale;
                        }
                    }

                    mix(&key_runs, keys, slopes, &mut mixed);
                    for (lane, row) in queries.clone().enumerate() {
                        for (out, lanes) in query_grad[(row * group + member) * key_dim..]
                            [..key_dim]
                            .iter_mut()
                            .zip(&mixed)
                        {
                            *out = lanes[lane % LANES];
                        }
                    }
                    query_head.in_runs(queries.clone(), &mut runs);
                    add_by_key::<R, A, M>(
                        &mut key_sums,
                        slopes,
                        &runs,
                        queries.len(),
                        &mut rounder,
                    );
                    grad_head.in_runs(queries.clone(), &mut runs);
                    add_by_key::<R, A, M>(
                        &mut value_sums,
                        chances,
                        &runs,
                        queries.len(),
                        &mut rounder,
                    );
                }
            }
            if rounder.overflowed() {
                overflow.store(true, Ordering::Relaxed);
            }
            let by_row = |sums: Vec<Lanes<A>>, width: usize| {
                let mut rows = Vec::with_capacity(keys * width);
                for key in 0..keys {
                    for columns in tiles(width, LANES) {
                        rows.extend_from_slice(
                            &sums[columns.start / LANES * padded_keys + key][..columns.len()],
                        );
                    }
                }
                rows
            };
            (query_grad, (by_row(key_sums, key_dim), by_row(value_sums, value_dim)))
        },
    );
    let (query_grads, (key_grads, value_grads)): (Vec<_>, (Vec<_>, Vec<_>)) =
        results.into_iter().unzip();
    write([query_out], |[out]| problem.scatter(out, query_grads.into_iter(), length));
    problem.scatter(slice_mut(key_out), key_grads.into_iter(), keys);
    problem.scatter(slice_mut(value_out), value_grads.into_iter(), keys);
}
