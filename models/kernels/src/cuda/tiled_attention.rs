//! Attention's backward in fp32, for heads whose widths are multiples of 64. It has the sums of
//! `attention` in the same order, and so its bits. Each thread has a patch of a tile in place of a
//! whole row, and so reads far less shared memory for each product.
//!
//! Blocks are laid out as `x` = sequence and head, `y` = a run of `TILE` queries or keys.

use cubecl::prelude::*;

use super::attention::{Head, Sizes, first_seen, head, row_of, zeros};
use super::matmul::FLOAT_PIECE;

/// A block owns so many tokens, and meets the other side so many at a time.
pub(super) const TILE: usize = 64;
pub(super) const THREADS: usize = 128;
/// The threads that share a patch's rows.
const ACROSS: usize = 16;
const ROWS: usize = TILE / (THREADS / ACROSS);
/// A patch's columns, and the floats in one load.
const QUAD: usize = TILE / ACROSS;
const PATCH: usize = ROWS * QUAD;

/// Spare columns keep staged rows off each other's memory banks.
const fn pitch(width: usize) -> usize {
    width + QUAD
}

/// What either kernel needs.
pub(super) const fn shared_bytes(key_dim: usize, value_dim: usize) -> usize {
    TILE * (2 * pitch(key_dim) + 2 * pitch(value_dim) + pitch(TILE)) * size_of::<f32>()
}

/// The owned token of a patch's row.
#[cube]
fn patch_row(#[comptime] row: usize) -> usize {
    UNIT_POS as usize / ACROSS * ROWS + row
}

/// The staged token of its column.
#[cube]
fn patch_col(#[comptime] col: usize) -> usize {
    UNIT_POS as usize % ACROSS + comptime!(col * ACROSS)
}

/// Where in a head this thread's sum `at` of one row is.
#[cube]
fn channel(#[comptime] at: usize) -> usize {
    UNIT_POS as usize % ACROSS * QUAD + comptime!(at / QUAD * TILE + at % QUAD)
}

#[cube]
fn shared(#[comptime] width: usize) -> SharedMemory<f32> {
    SharedMemory::<f32>::new_aligned(comptime!(TILE * pitch(width)), 16usize)
}

#[cube]
fn stage(
    staged: &mut SharedMemory<f32>,
    source: &Array<Vector<f32, Const<4>>>,
    head: &Head,
    first: usize,
    #[comptime] width: usize,
) {
    let across = comptime!(width / QUAD);
    #[unroll]
    for round in 0..comptime!(TILE * width / QUAD / THREADS) {
        let slot = round * THREADS + UNIT_POS as usize;
        let quad = source[row_of(head, first + slot / across) * across + slot % across];
        #[unroll]
        for i in 0..QUAD {
            staged[slot / across * comptime!(pitch(width)) + slot % across * QUAD + i] = quad[i];
        }
    }
}

/// This thread's patch of the dot products of each owned token with each staged one.
#[cube]
fn dots(
    owned: &SharedMemory<f32>,
    staged: &SharedMemory<f32>,
    #[comptime] width: usize,
) -> Array<f32> {
    let pitch = comptime!(pitch(width));
    let mut sums = zeros::<f32>(PATCH);
    for quad in 0..comptime!(width / QUAD) {
        #[unroll]
        for row in 0..ROWS {
            #[unroll]
            for col in 0..QUAD {
                #[unroll]
                for i in 0..QUAD {
                    let left = owned[patch_row(row) * pitch + quad * QUAD + i];
                    let right = staged[patch_col(col) * pitch + quad * QUAD + i];
                    sums[row * QUAD + col] = fma(left, right, sums[row * QUAD + col]);
                }
            }
        }
    }
    sums
}

/// Adds the staged tokens to `sums` in order, each times its weight in the block's `patch`es.
#[cube]
fn mix(
    sums: &mut Array<f32>,
    patch: &Array<f32>,
    weights: &mut SharedMemory<f32>,
    staged: &SharedMemory<f32>,
    #[comptime] width: usize,
) {
    let each = comptime!(width / ACROSS);
    #[unroll]
    for at in 0..PATCH {
        let row = patch_row(comptime!(at / QUAD));
        weights[row * comptime!(pitch(TILE)) + patch_col(comptime!(at % QUAD))] = patch[at];
    }
    sync_cube();
    for quad in 0..TILE / QUAD {
        #[unroll]
        for row in 0..ROWS {
            #[unroll]
            for i in 0..QUAD {
                let token = quad * QUAD + i;
                let weight = weights[patch_row(row) * comptime!(pitch(TILE)) + token];
                #[unroll]
                for at in 0..each {
                    let value = staged[token * comptime!(pitch(width)) + channel(at)];
                    sums[row * each + at] = fma(weight, value, sums[row * each + at]);
                }
            }
        }
    }
    sync_cube();
}

/// Moves `sums` to the owned tokens' rows of `out`, and adds them to what is there if `adds`.
#[cube]
fn flush(
    out: &mut Array<f32>,
    sums: &mut Array<f32>,
    head: &Head,
    first: usize,
    #[comptime] adds: bool,
    #[comptime] width: usize,
) {
    let each = comptime!(width / ACROSS);
    #[unroll]
    for row in 0..ROWS {
        let token = first + patch_row(row);
        #[unroll]
        for at in 0..each {
            let place = row_of(head, token) * width + channel(at);
            if token < head.tokens {
                if adds {
                    out[place] += sums[row * each + at];
                } else {
                    out[place] = sums[row * each + at];
                }
            }
            sums[row * each + at] = 0.0f32;
        }
    }
}

/// `mean_slopes` is each query's dot product of its output and that output's gradient.
#[cube(launch_unchecked)]
pub(super) fn backward_queries(
    query_grad: &mut Array<f32>,
    queries: &Array<Vector<f32, Const<4>>>,
    keys: &Array<Vector<f32, Const<4>>>,
    values: &Array<Vector<f32, Const<4>>>,
    grad: &Array<Vector<f32, Const<4>>>,
    log_sums: &Array<f32>,
    mean_slopes: &Array<f32>,
    positions: &Array<i64>,
    sizes: &Sizes,
    #[comptime] key_dim: usize,
    #[comptime] value_dim: usize,
) {
    let mut owned_queries = shared(key_dim);
    let mut owned_grads = shared(value_dim);
    let mut staged_keys = shared(key_dim);
    let mut staged_values = shared(value_dim);
    let mut weights = shared(TILE);
    let sequence = CUBE_POS_X as usize / sizes.heads;
    let index = CUBE_POS_X as usize % sizes.heads;
    let own = head(sequence, index, sizes.heads, sizes.queries);
    let other = head(sequence, index / (sizes.heads / sizes.kv_heads), sizes.kv_heads, sizes.keys);
    // The blocks with the most keys start first.
    let block = (sizes.queries.div_ceil(TILE) - 1 - CUBE_POS_Y as usize) * TILE;
    let block_last = usize::cast_from(positions[usize::min(block + TILE, sizes.queries) - 1]);
    let scale = f32::cast_from(sizes.scale);
    let mut sums = zeros::<f32>(comptime!(ROWS * key_dim / ACROSS));
    stage(&mut owned_queries, queries, &own, block, key_dim);
    stage(&mut owned_grads, grad, &own, block, value_dim);

    for first in range_stepped(0, block_last + 1, TILE) {
        stage(&mut staged_keys, keys, &other, first, key_dim);
        stage(&mut staged_values, values, &other, first, value_dim);
        sync_cube();
        let scores = dots(&owned_queries, &staged_keys, key_dim);
        let mut slopes = dots(&owned_grads, &staged_values, value_dim);
        #[unroll]
        for row in 0..ROWS {
            let query = usize::min(block + patch_row(row), sizes.queries - 1);
            let earliest = first_seen(positions, sizes, sequence, query);
            let last = usize::cast_from(positions[query]);
            let log_sum = log_sums[row_of(&own, query)];
            let mean_slope = mean_slopes[row_of(&own, query)];
            #[unroll]
            for col in 0..QUAD {
                let at = comptime!(row * QUAD + col);
                let chance = f32::exp(scores[at] * scale - log_sum);
                let slope = chance * (slopes[at] - mean_slope) * scale;
                let key = first + patch_col(col);
                slopes[at] = select(key >= earliest && key <= last, slope, 0.0f32);
            }
        }
        mix(&mut sums, &slopes, &mut weights, &staged_keys, key_dim);
    }
    flush(query_grad, &mut sums, &own, block, false, key_dim);
}

#[cube(launch_unchecked)]
pub(super) fn backward_keys(
    key_grad: &mut Array<f32>,
    value_grad: &mut Array<f32>,
    queries: &Array<Vector<f32, Const<4>>>,
    keys: &Array<Vector<f32, Const<4>>>,
    values: &Array<Vector<f32, Const<4>>>,
    grad: &Array<Vector<f32, Const<4>>>,
    log_sums: &Array<f32>,
    mean_slopes: &Array<f32>,
    positions: &Array<i64>,
    sizes: &Sizes,
    #[comptime] key_dim: usize,
    #[comptime] value_dim: usize,
) {
    let mut owned_keys = shared(key_dim);
    let mut owned_values = shared(value_dim);
    let mut staged_queries = shared(key_dim);
    let mut staged_grads = shared(value_dim);
    let mut weights = shared(TILE);
    let sequence = CUBE_POS_X as usize / sizes.kv_heads;
    let index = CUBE_POS_X as usize % sizes.kv_heads;
    let own = head(sequence, index, sizes.kv_heads, sizes.keys);
    let block = CUBE_POS_Y as usize * TILE;
    let group = sizes.heads / sizes.kv_heads;
    let scale = f32::cast_from(sizes.scale);
    let mut key_piece = zeros::<f32>(comptime!(ROWS * key_dim / ACROSS));
    let mut value_piece = zeros::<f32>(comptime!(ROWS * value_dim / ACROSS));
    stage(&mut owned_keys, keys, &own, block, key_dim);
    stage(&mut owned_values, values, &own, block, value_dim);

    for member in index * group..(index + 1) * group {
        let other = head(sequence, member, sizes.heads, sizes.queries);
        for first in range_stepped(0, sizes.queries, TILE) {
            let end = usize::min(first + TILE, sizes.queries);
            if usize::cast_from(positions[end - 1]) >= block {
                stage(&mut staged_queries, queries, &other, first, key_dim);
                stage(&mut staged_grads, grad, &other, first, value_dim);
                sync_cube();
                let mut chances = dots(&owned_keys, &staged_queries, key_dim);
                let mut slopes = dots(&owned_values, &staged_grads, value_dim);
                #[unroll]
                for col in 0..QUAD {
                    let query = first + patch_col(col);
                    let earliest = first_seen(positions, sizes, sequence, query);
                    let last = usize::cast_from(positions[usize::min(query, end - 1)]);
                    let log_sum = log_sums[row_of(&other, query)];
                    let mean_slope = mean_slopes[row_of(&other, query)];
                    #[unroll]
                    for row in 0..ROWS {
                        let at = comptime!(row * QUAD + col);
                        let key = block + patch_row(row);
                        let is_seen = query < end && key >= earliest && key <= last;
                        let chance = f32::exp(chances[at] * scale - log_sum);
                        let slope = chance * (slopes[at] - mean_slope) * scale;
                        chances[at] = select(is_seen, chance, 0.0f32);
                        slopes[at] = select(is_seen, slope, 0.0f32);
                    }
                }
                mix(&mut key_piece, &slopes, &mut weights, &staged_queries, key_dim);
                mix(&mut value_piece, &chances, &mut weights, &staged_grads, value_dim);
                if end.is_multiple_of(FLOAT_PIECE) || end == sizes.queries {
                    flush(key_grad, &mut key_piece, &own, block, true, key_dim);
                    flush(value_grad, &mut value_piece, &own, block, true, value_dim);
                }
            }
        }
    }
}
