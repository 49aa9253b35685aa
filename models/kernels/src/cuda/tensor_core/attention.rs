//! Causal attention for heads whose widths are multiples of 16. A warp owns 16 queries, or 16
//! keys, and meets the other side in order, `STAGE` at a time, so there are no atomics.
//!
//! Blocks are laid out as `x` = sequence and head, `y` = a run of `OWNED` queries or keys.

use cubecl::prelude::*;
use half::bf16;

use super::{
    CHUNK, Chunk, Pair, SIDE, SUMS, THREADS, multiply_add, pitch, square, sum_col, sum_row, warp,
    zeros,
};
use crate::cuda::attention::{Head, Sizes, first_seen, head, row_of};

pub(in crate::cuda) const OWNED: usize = 128;
/// Wider heads do not fit in registers.
pub(in crate::cuda) const MAX_WIDTH: usize = 128;
const STAGE: usize = 64;
/// A lane's share of 16 x `STAGE` scores.
const SCORES: usize = STAGE / SIDE * SUMS;
const MASKED: f32 = -1e30;

#[cube]
fn shared(#[comptime] width: usize) -> SharedMemory<Chunk> {
    SharedMemory::<Chunk>::new_aligned(comptime!(STAGE * pitch(width)), 16usize)
}

/// The chunks of a stage that one thread carries.
const fn carried(width: usize) -> usize {
    (STAGE * width / CHUNK).div_ceil(THREADS)
}

/// Reads this thread's chunks of a stage. The next is fetched while this one is multiplied.
#[cube]
fn fetch(
    chunks: &mut Array<Chunk>,
    source: &Array<Chunk>,
    head: &Head,
    first: usize,
    #[comptime] width: usize,
) {
    let across = comptime!(width / CHUNK);
    #[unroll]
    for round in 0..comptime!(carried(width)) {
        let slot = round * THREADS + UNIT_POS as usize;
        chunks[round] = source[row_of(head, first + slot / across) * across + slot % across];
    }
}

#[cube]
fn put(staged: &mut SharedMemory<Chunk>, chunks: &Array<Chunk>, #[comptime] width: usize) {
    let across = comptime!(width / CHUNK);
    #[unroll]
    for round in 0..comptime!(carried(width)) {
        let slot = round * THREADS + UNIT_POS as usize;
        if slot < comptime!(STAGE * across) {
            staged[slot / across * comptime!(across + 1) + slot % across] = chunks[round];
        }
    }
}

/// The 16 tokens from `first`, as left operands.
#[cube]
fn own(source: &Array<Pair>, head: &Head, first: usize, #[comptime] width: usize) -> Array<Pair> {
    let mut squares = Array::<Pair>::new(comptime!(width / 4));
    #[unroll]
    for at in 0..comptime!(width / 4) {
        let value = comptime!(at % 4 * 2);
        let col = comptime!(at / 4 * SIDE) + sum_col(value);
        squares[at] = source[(row_of(head, first + sum_row(value)) * width + col) / 2];
    }
    squares
}

/// The dot product of each owned token with each staged one.
#[cube]
fn dots(owned: &Array<Pair>, staged: &SharedMemory<Chunk>, #[comptime] width: usize) -> Array<f32> {
    let mut sums = zeros(SCORES);
    #[unroll]
    for to in 0..STAGE / SIDE {
        #[unroll]
        for from in 0..comptime!(width / SIDE) {
            multiply_add(
                &mut sums,
                to,
                owned,
                from,
                &square(staged, to * SIDE, from * SIDE, width, true),
            );
        }
    }
    sums
}

/// Adds the staged tokens to `sums`, each times its weight, which is rounded to bf16.
#[cube]
fn mix(
    sums: &mut Array<f32>,
    weights: &Array<f32>,
    staged: &SharedMemory<Chunk>,
    #[comptime] width: usize,
) {
    let mut rounded = Array::<Pair>::new(SCORES / 2);
    #[unroll]
    for at in 0..SCORES / 2 {
        let mut two = Pair::empty();
        two[0] = bf16::cast_from(weights[2 * at]);
        two[1] = bf16::cast_from(weights[2 * at + 1]);
        rounded[at] = two;
    }
    #[unroll]
    for from in 0..STAGE / SIDE {
        #[unroll]
        for to in 0..comptime!(width / SIDE) {
            multiply_add(
                sums,
                to,
                &rounded,
                from,
                &square(staged, to * SIDE, from * SIDE, width, false),
            );
        }
    }
}

#[cube]
fn store<O: Float>(
    out: &mut Array<O>,
    sums: &Array<f32>,
    head: &Head,
    first: usize,
    #[comptime] width: usize,
) {
    #[unroll]
    for at in 0..comptime!(width / 2) {
        let token = first + sum_row(comptime!(at % SUMS));
        if token < head.tokens {
            out[row_of(head, token) * width + column(at)] = O::cast_from(sums[at]);
        }
    }
}

/// The column of a lane's value in a row of squares.
#[cube]
fn column(#[comptime] at: usize) -> usize {
    comptime!(at / SUMS * SIDE) + sum_col(comptime!(at % SUMS))
}

/// Which of a lane's two rows a value is in.
const fn half_of(at: usize) -> usize {
    at % 4 / 2
}

/// Where a warp that owns queries stands.
#[derive(CubeType)]
struct Queries {
    own: Head,
    other: Head,
    first: usize,
    /// The first and the last key that each of the lane's two queries sees.
    earliest: Array<usize>,
    last: Array<usize>,
    /// The last that any in the block sees.
    block_last: usize,
}

#[cube]
fn sees(at: &Queries, #[comptime] half: usize, key: usize) -> bool {
    key >= at.earliest[half] && key <= at.last[half]
}

#[cube]
fn own_queries(positions: &Array<i64>, sizes: &Sizes) -> Queries {
    let sequence = CUBE_POS_X as usize / sizes.heads;
    let index = CUBE_POS_X as usize % sizes.heads;
    // The blocks with the most keys start first.
    let block = (sizes.queries.div_ceil(OWNED) - 1 - CUBE_POS_Y as usize) * OWNED;
    let first = block + warp() * SIDE;
    let mut earliest = Array::<usize>::new(2usize);
    let mut last = Array::<usize>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        let query = usize::min(first + sum_row(comptime!(2 * half)), sizes.queries - 1);
        earliest[half] = first_seen(positions, sizes, sequence, query);
        last[half] = usize::cast_from(positions[query]);
    }
    Queries {
        own: head(sequence, index, sizes.heads, sizes.queries),
        other: head(sequence, index / (sizes.heads / sizes.kv_heads), sizes.kv_heads, sizes.keys),
        first,
        earliest,
        last,
        block_last: usize::cast_from(positions[usize::min(block + OWNED, sizes.queries) - 1]),
    }
}

#[cube(launch_unchecked, fast_math = FastMath::all())]
pub(in crate::cuda) fn forward(
    output: &mut Array<bf16>,
    log_sums: &mut Array<f32>,
    queries: &Array<Pair>,
    keys: &Array<Chunk>,
    values: &Array<Chunk>,
    positions: &Array<i64>,
    sizes: &Sizes,
    #[comptime] key_dim: usize,
    #[comptime] value_dim: usize,
) {
    let mut staged_keys = shared(key_dim);
    let mut staged_values = shared(value_dim);
    let at = own_queries(positions, sizes);
    let query = own(queries, &at.own, at.first, key_dim);
    let scale = f32::cast_from(sizes.scale);
    let mut mixed = zeros(comptime!(value_dim / 2));
    let mut totals = zeros(2usize);
    let mut peaks = Array::<f32>::new(2usize);
    peaks[0] = MASKED;
    peaks[1] = MASKED;

    let mut next_keys = Array::<Chunk>::new(comptime!(carried(key_dim)));
    let mut next_values = Array::<Chunk>::new(comptime!(carried(value_dim)));
    fetch(&mut next_keys, keys, &at.other, 0, key_dim);
    fetch(&mut next_values, values, &at.other, 0, value_dim);
    // Stages before a query's first key add weights of 1, which its first real peak shrinks to 0.
    for first in range_stepped(0, at.block_last + 1, STAGE) {
        put(&mut staged_keys, &next_keys, key_dim);
        put(&mut staged_values, &next_values, value_dim);
        sync_cube();
        fetch(&mut next_keys, keys, &at.other, first + STAGE, key_dim);
        fetch(&mut next_values, values, &at.other, first + STAGE, value_dim);
        let mut scores = dots(&query, &staged_keys, key_dim);
        #[unroll]
        for half in 0..2usize {
            let mut peak = peaks[half];
            #[unroll]
            for i in 0..SCORES {
                if comptime!(half_of(i) == half) {
                    let is_seen = sees(&at, half, first + column(i));
                    scores[i] = select(is_seen, scores[i] * scale, MASKED);
                    peak = f32::max(peak, scores[i]);
                }
            }
            peak = f32::max(peak, plane_shuffle_xor(peak, 1u32));
            peak = f32::max(peak, plane_shuffle_xor(peak, 2u32));
            // A stage that is all masked must change no bit, as cp decides how many a query meets.
            let shrink = select(peak == peaks[half], 1.0f32, f32::exp(peaks[half] - peak));
            peaks[half] = peak;
            totals[half] *= shrink;
            #[unroll]
            for i in 0..SCORES {
                if comptime!(half_of(i) == half) {
                    scores[i] = f32::exp(scores[i] - peak);
                    totals[half] += scores[i];
                }
            }
            #[unroll]
            for i in 0..comptime!(value_dim / 2) {
                if comptime!(half_of(i) == half) {
                    mixed[i] *= shrink;
                }
            }
        }
        mix(&mut mixed, &scores, &staged_values, value_dim);
        sync_cube();
    }

    #[unroll]
    for half in 0..2usize {
        totals[half] += plane_shuffle_xor(totals[half], 1u32);
        totals[half] += plane_shuffle_xor(totals[half], 2u32);
        let token = at.first + sum_row(comptime!(2 * half));
        if token < sizes.queries && sum_col(0usize) == 0 {
            log_sums[row_of(&at.own, token)] = peaks[half] + f32::ln(totals[half]);
        }
    }
    #[unroll]
    for i in 0..comptime!(value_dim / 2) {
        mixed[i] /= totals[comptime!(half_of(i))];
    }
    store::<bf16>(output, &mixed, &at.own, at.first, value_dim);
}

/// `mean_slopes` is each query's dot product of its output and that output's gradient.
#[cube(launch_unchecked, fast_math = FastMath::all())]
pub(in crate::cuda) fn backward_queries(
    query_grad: &mut Array<bf16>,
    queries: &Array<Pair>,
    keys: &Array<Chunk>,
    values: &Array<Chunk>,
    grad: &Array<Pair>,
    log_sums: &Array<f32>,
    mean_slopes: &Array<f32>,
    positions: &Array<i64>,
    sizes: &Sizes,
    #[comptime] key_dim: usize,
    #[comptime] value_dim: usize,
) {
    let mut staged_keys = shared(key_dim);
    let mut staged_values = shared(value_dim);
    let at = own_queries(positions, sizes);
    let scale = f32::cast_from(sizes.scale);
    let query = own(queries, &at.own, at.first, key_dim);
    let upstream = own(grad, &at.own, at.first, value_dim);
    let mut log_sum = zeros(2usize);
    let mut mean_slope = zeros(2usize);
    #[unroll]
    for half in 0..2usize {
        let row = row_of(&at.own, at.first + sum_row(comptime!(2 * half)));
        log_sum[half] = log_sums[row];
        mean_slope[half] = mean_slopes[row];
    }
    let mut sums = zeros(comptime!(key_dim / 2));

    let mut next_keys = Array::<Chunk>::new(comptime!(carried(key_dim)));
    let mut next_values = Array::<Chunk>::new(comptime!(carried(value_dim)));
    fetch(&mut next_keys, keys, &at.other, 0, key_dim);
    fetch(&mut next_values, values, &at.other, 0, value_dim);
    for first in range_stepped(0, at.block_last + 1, STAGE) {
        put(&mut staged_keys, &next_keys, key_dim);
        put(&mut staged_values, &next_values, value_dim);
        sync_cube();
        fetch(&mut next_keys, keys, &at.other, first + STAGE, key_dim);
        fetch(&mut next_values, values, &at.other, first + STAGE, value_dim);
        let scores = dots(&query, &staged_keys, key_dim);
        let mut slopes = dots(&upstream, &staged_values, value_dim);
        #[unroll]
        for i in 0..SCORES {
            let half = comptime!(half_of(i));
            let slope = f32::exp(scores[i] * scale - log_sum[half])
                * (slopes[i] - mean_slope[half])
                * scale;
            slopes[i] = select(sees(&at, half, first + column(i)), slope, 0.0f32);
        }
        mix(&mut sums, &slopes, &staged_keys, key_dim);
        sync_cube();
    }
    store::<bf16>(query_grad, &sums, &at.own, at.first, key_dim);
}

#[cube(launch_unchecked, fast_math = FastMath::all())]
pub(in crate::cuda) fn backward_keys(
    key_grad: &mut Array<f32>,
    value_grad: &mut Array<f32>,
    queries: &Array<Chunk>,
    keys: &Array<Pair>,
    values: &Array<Pair>,
    grad: &Array<Chunk>,
    log_sums: &Array<f32>,
    mean_slopes: &Array<f32>,
    positions: &Array<i64>,
    sizes: &Sizes,
    #[comptime] key_dim: usize,
    #[comptime] value_dim: usize,
) {
    let mut staged_queries = shared(key_dim);
    let mut staged_grads = shared(value_dim);
    let mut log_sum = SharedMemory::<f32>::new_aligned(STAGE, 16usize);
    let mut mean_slope = SharedMemory::<f32>::new_aligned(STAGE, 16usize);
    let mut earliest = SharedMemory::<usize>::new_aligned(STAGE, 16usize);
    let mut visible = SharedMemory::<usize>::new_aligned(STAGE, 16usize);
    let sequence = CUBE_POS_X as usize / sizes.kv_heads;
    let index = CUBE_POS_X as usize % sizes.kv_heads;
    let own_head = head(sequence, index, sizes.kv_heads, sizes.keys);
    let block = CUBE_POS_Y as usize * OWNED;
    let first_key = block + warp() * SIDE;
    let group = sizes.heads / sizes.kv_heads;
    let scale = f32::cast_from(sizes.scale);
    let key = own(keys, &own_head, first_key, key_dim);
    let value = own(values, &own_head, first_key, value_dim);
    let mut key_sums = zeros(comptime!(key_dim / 2));
    let mut value_sums = zeros(comptime!(value_dim / 2));

    // Positions rise, so the queries that see none of the block's keys come first.
    let mut start = 0usize;
    for first in range_stepped(0, sizes.queries, STAGE) {
        if usize::cast_from(positions[usize::min(first + STAGE, sizes.queries) - 1]) < block {
            start = first + STAGE;
        }
    }
    let slot = UNIT_POS as usize % STAGE;
    let mut next_queries = Array::<Chunk>::new(comptime!(carried(key_dim)));
    let mut next_grads = Array::<Chunk>::new(comptime!(carried(value_dim)));

    for member in index * group..(index + 1) * group {
        let other = head(sequence, member, sizes.heads, sizes.queries);
        fetch(&mut next_queries, queries, &other, start, key_dim);
        fetch(&mut next_grads, grad, &other, start, value_dim);
        let mut next_log_sum = log_sums[row_of(&other, start + slot)];
        let mut next_mean_slope = mean_slopes[row_of(&other, start + slot)];
        let mut next_position = positions[usize::min(start + slot, sizes.queries - 1)];
        for first in range_stepped(start, sizes.queries, STAGE) {
            put(&mut staged_queries, &next_queries, key_dim);
            put(&mut staged_grads, &next_grads, value_dim);
            if (UNIT_POS as usize) < STAGE {
                log_sum[slot] = next_log_sum;
                mean_slope[slot] = next_mean_slope;
                let seen = usize::cast_from(next_position) + 1;
                visible[slot] = select(first + slot < sizes.queries, seen, 0usize);
                if sizes.has_first_keys {
                    earliest[slot] = first_seen(positions, sizes, sequence, first + slot);
                }
            }
            sync_cube();
            let next = first + STAGE;
            fetch(&mut next_queries, queries, &other, next, key_dim);
            fetch(&mut next_grads, grad, &other, next, value_dim);
            next_log_sum = log_sums[row_of(&other, next + slot)];
            next_mean_slope = mean_slopes[row_of(&other, next + slot)];
            next_position = positions[usize::min(next + slot, sizes.queries - 1)];

            let mut chances = dots(&key, &staged_queries, key_dim);
            let mut slopes = dots(&value, &staged_grads, value_dim);
            #[unroll]
            for i in 0..SCORES {
                let own_key = first_key + sum_row(comptime!(i % SUMS));
                let mut is_seen = own_key < visible[column(i)];
                if sizes.has_first_keys {
                    is_seen = is_seen && own_key >= earliest[column(i)];
                }
                chances[i] =
                    select(is_seen, f32::exp(chances[i] * scale - log_sum[column(i)]), 0.0f32);
                slopes[i] = chances[i] * (slopes[i] - mean_slope[column(i)]) * scale;
            }
            mix(&mut value_sums, &chances, &staged_grads, value_dim);
            mix(&mut key_sums, &slopes, &staged_queries, key_dim);
            sync_cube();
        }
    }
    store::<f32>(key_grad, &key_sums, &own_head, first_key, key_dim);
    store::<f32>(value_grad, &value_sums, &own_head, first_key, value_dim);
}
