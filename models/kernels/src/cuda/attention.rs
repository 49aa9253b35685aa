//! Causal attention that never builds the matrix of scores. A thread owns one query, or one key,
//! and meets the other side in order, so there are no atomics and one order of summation.
//!
//! Blocks are laid out as `x` = sequence and head, `y` = a run of `THREADS` queries or keys.

use cubecl::prelude::*;

use super::accumulator::add_piece;

pub(super) const THREADS: usize = 64;
/// Rows of the other side that are staged in shared memory at a time.
const STAGE: usize = 16;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Sizes {
    pub(super) queries: usize,
    pub(super) keys: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) scale: f64,
    /// Whether `positions` goes on with the first key that each query of each sequence sees.
    #[cube(comptime)]
    pub(super) has_first_keys: bool,
}

/// The first key that a query sees. A query past the end stands for the last.
#[cube]
pub(super) fn first_seen(
    positions: &Array<i64>,
    sizes: &Sizes,
    sequence: usize,
    query: usize,
) -> usize {
    let mut first = 0usize;
    if sizes.has_first_keys {
        let own = usize::min(query, sizes.queries - 1);
        first = usize::cast_from(positions[(sequence + 1) * sizes.queries + own]);
    }
    first
}

/// One head of one sequence, in a matrix with a row for each token and head.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Head {
    first: usize,
    heads: usize,
    pub(super) tokens: usize,
}

#[cube]
pub(super) fn head(sequence: usize, index: usize, heads: usize, tokens: usize) -> Head {
    Head { first: sequence * tokens * heads + index, heads, tokens }
}

/// A token past the end stands for the last.
#[cube]
pub(super) fn row_of(head: &Head, token: usize) -> usize {
    head.first + usize::min(token, head.tokens - 1) * head.heads
}

/// Stages `count` rows of one head. Row `r` of the head starts at `(first + r * heads) * width`.
#[cube]
fn stage<E: Float, C: Float>(
    staged: &mut SharedMemory<C>,
    source: &Array<E>,
    first: usize,
    heads: usize,
    count: usize,
    #[comptime] width: usize,
) {
    for slot in range_stepped(UNIT_POS as usize, count * width, THREADS) {
        staged[slot] = C::cast_from(source[(first + slot / width * heads) * width + slot % width]);
    }
}

#[cube]
fn load<E: Float, C: Float>(source: &Array<E>, row: usize, #[comptime] width: usize) -> Array<C> {
    let mut values = Array::<C>::new(width);
    #[unroll]
    for col in 0..width {
        values[col] = C::cast_from(source[row * width + col]);
    }
    values
}

#[cube]
pub(super) fn zeros<C: Float>(#[comptime] width: usize) -> Array<C> {
    let mut values = Array::<C>::new(width);
    #[unroll]
    for col in 0..width {
        values[col] = C::from_int(0);
    }
    values
}

#[cube]
fn dot<C: Float>(
    own: &Array<C>,
    staged: &SharedMemory<C>,
    row: usize,
    #[comptime] width: usize,
) -> C {
    let mut sum = C::from_int(0);
    #[unroll]
    for col in 0..width {
        sum = fma(own[col], staged[row * width + col], sum);
    }
    sum
}

#[cube]
fn add_scaled<C: Float>(
    sums: &mut Array<C>,
    factor: C,
    staged: &SharedMemory<C>,
    row: usize,
    #[comptime] width: usize,
) {
    #[unroll]
    for col in 0..width {
        sums[col] = fma(factor, staged[row * width + col], sums[col]);
    }
}

#[cube]
fn store<E: Float, C: Float>(
    out: &mut Array<E>,
    row: usize,
    values: &Array<C>,
    divisor: C,
    #[comptime] width: usize,
) {
    #[unroll]
    for col in 0..width {
        out[row * width + col] = E::cast_from(values[col] / divisor);
    }
}

/// Where a thread that owns a query stands.
#[derive(CubeType)]
struct Query {
    owned: bool,
    /// Its row in a `[sequences * queries * heads, width]` matrix.
    row: usize,
    first_seen: usize,
    /// One past the last key that it sees, and that its block's last query sees.
    visible: usize,
    block_visible: usize,
    /// The row of its first key, counted likewise.
    first_key: usize,
}

#[cube]
fn own_query(positions: &Array<i64>, sizes: &Sizes) -> Query {
    let sequence = CUBE_POS_X as usize / sizes.heads;
    let head = CUBE_POS_X as usize % sizes.heads;
    // The blocks with the most keys start first.
    let first = (sizes.queries.div_ceil(THREADS) - 1 - CUBE_POS_Y as usize) * THREADS;
    let query = usize::min(first + UNIT_POS as usize, sizes.queries - 1);
    Query {
        owned: first + (UNIT_POS as usize) < sizes.queries,
        row: (sequence * sizes.queries + query) * sizes.heads + head,
        first_seen: first_seen(positions, sizes, sequence, query),
        visible: usize::cast_from(positions[query]) + 1,
        block_visible: usize::cast_from(positions[usize::min(first + THREADS, sizes.queries) - 1])
            + 1,
        first_key: sequence * sizes.keys * sizes.kv_heads + head / (sizes.heads / sizes.kv_heads),
    }
}

#[cube(launch_unchecked)]
pub(super) fn forward<E: Float, C: Float>(
    output: &mut Array<E>,
    log_sums: &mut Array<C>,
    queries: &Array<E>,
    keys: &Array<E>,
    values: &Array<E>,
    positions: &Array<i64>,
    sizes: &Sizes,
    #[comptime] key_dim: usize,
    #[comptime] value_dim: usize,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let mut staged_keys = SharedMemory::<C>::new_aligned(STAGE * key_dim, 16usize);
    let mut staged_values = SharedMemory::<C>::new_aligned(STAGE * value_dim, 16usize);
    let own = own_query(positions, sizes);
    let query = load::<E, C>(queries, own.row, key_dim);
    let scale = C::cast_from(sizes.scale);
    let mut mixed = zeros::<C>(value_dim);
    let mut peak = C::new(-1e30);
    let mut total = C::from_int(0);

    for first in range_stepped(0, own.block_visible, STAGE) {
        let count = usize::min(own.block_visible - first, STAGE);
        let row = own.first_key + first * sizes.kv_heads;
        stage::<E, C>(&mut staged_keys, keys, row, sizes.kv_heads, count, key_dim);
        stage::<E, C>(&mut staged_values, values, row, sizes.kv_heads, count, value_dim);
        sync_cube();
        for key in 0..count {
            if first + key >= own.first_seen && first + key < own.visible {
                let score = dot::<C>(&query, &staged_keys, key, key_dim) * scale;
                if score > peak {
                    let shrink = C::exp(peak - score);
                    total *= shrink;
                    #[unroll]
                    for col in 0..value_dim {
                        mixed[col] *= shrink;
                    }
                    peak = score;
                }
                let chance = C::exp(score - peak);
                total += chance;
                add_scaled::<C>(&mut mixed, chance, &staged_values, key, value_dim);
            }
        }
        sync_cube();
    }
    if own.owned {
        store::<E, C>(output, own.row, &mixed, total, value_dim);
        log_sums[own.row] = peak + C::ln(total);
    }
}

/// `mean_slopes` is each query's dot product of its output and that output's gradient.
#[cube(launch_unchecked)]
pub(super) fn backward_queries<E: Float, C: Float>(
    query_grad: &mut Array<E>,
    queries: &Array<E>,
    keys: &Array<E>,
    values: &Array<E>,
    grad: &Array<E>,
    log_sums: &Array<C>,
    mean_slopes: &Array<C>,
    positions: &Array<i64>,
    sizes: &Sizes,
    #[comptime] key_dim: usize,
    #[comptime] value_dim: usize,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let mut staged_keys = SharedMemory::<C>::new_aligned(STAGE * key_dim, 16usize);
    let mut staged_values = SharedMemory::<C>::new_aligned(STAGE * value_dim, 16usize);
    let own = own_query(positions, sizes);
    let query = load::<E, C>(queries, own.row, key_dim);
    let upstream = load::<E, C>(grad, own.row, value_dim);
    let log_sum = log_sums[own.row];
    let mean_slope = mean_slopes[own.row];
    let scale = C::cast_from(sizes.scale);
    let mut sums = zeros::<C>(key_dim);

    for first in range_stepped(0, own.block_visible, STAGE) {
        let count = usize::min(own.block_visible - first, STAGE);
        let row = own.first_key + first * sizes.kv_heads;
        stage::<E, C>(&mut staged_keys, keys, row, sizes.kv_heads, count, key_dim);
        stage::<E, C>(&mut staged_values, values, row, sizes.kv_heads, count, value_dim);
        sync_cube();
        for key in 0..count {
            if first + key >= own.first_seen && first + key < own.visible {
                let chance = C::exp(dot::<C>(&query, &staged_keys, key, key_dim) * scale - log_sum);
                let slope = chance
                    * (dot::<C>(&upstream, &staged_values, key, value_dim) - mean_slope)
                    * scale;
                add_scaled::<C>(&mut sums, slope, &staged_keys, key, key_dim);
            }
        }
        sync_cube();
    }
    if own.owned {
        store::<E, C>(query_grad, own.row, &sums, C::from_int(1), key_dim);
    }
}

#[cube]
fn flush<C: Float, A: Numeric>(
    out: &mut Array<A>,
    row: usize,
    piece: &mut Array<C>,
    per_unit: f32,
    overflow: &mut Array<i64>,
    #[comptime] exact: bool,
    #[comptime] width: usize,
) {
    #[unroll]
    for col in 0..width {
        out[row * width + col] =
            add_piece::<C, A>(out[row * width + col], piece[col], per_unit, overflow, exact);
        piece[col] = C::from_int(0);
    }
}

#[cube(launch_unchecked)]
pub(super) fn backward_keys<E: Float, C: Float, A: Numeric>(
    key_grad: &mut Array<A>,
    value_grad: &mut Array<A>,
    queries: &Array<E>,
    keys: &Array<E>,
    values: &Array<E>,
    grad: &Array<E>,
    log_sums: &Array<C>,
    mean_slopes: &Array<C>,
    positions: &Array<i64>,
    overflow: &mut Array<i64>,
    sizes: &Sizes,
    piece: usize,
    per_unit: f32,
    #[comptime] exact: bool,
    #[comptime] key_dim: usize,
    #[comptime] value_dim: usize,
    #[define(E, C, A)] _types: [StorageType; 3],
) {
    let mut staged_queries = SharedMemory::<C>::new_aligned(STAGE * key_dim, 16usize);
    let mut staged_grads = SharedMemory::<C>::new_aligned(STAGE * value_dim, 16usize);
    let sequence = CUBE_POS_X as usize / sizes.kv_heads;
    let kv_head = CUBE_POS_X as usize % sizes.kv_heads;
    let first_key = CUBE_POS_Y as usize * THREADS;
    let key = first_key + UNIT_POS as usize;
    let row = (sequence * sizes.keys + usize::min(key, sizes.keys - 1)) * sizes.kv_heads + kv_head;
    let own_key = load::<E, C>(keys, row, key_dim);
    let own_value = load::<E, C>(values, row, value_dim);
    let group = sizes.heads / sizes.kv_heads;
    let scale = C::cast_from(sizes.scale);
    let mut key_piece = zeros::<C>(key_dim);
    let mut value_piece = zeros::<C>(value_dim);

    for head in kv_head * group..(kv_head + 1) * group {
        for start in range_stepped(0, sizes.queries, piece) {
            let end = usize::min(start + piece, sizes.queries);
            for first in range_stepped(start, end, STAGE) {
                let count = usize::min(end - first, STAGE);
                if usize::cast_from(positions[first + count - 1]) >= first_key {
                    let first_row = (sequence * sizes.queries + first) * sizes.heads + head;
                    stage::<E, C>(
                        &mut staged_queries,
                        queries,
                        first_row,
                        sizes.heads,
                        count,
                        key_dim,
                    );
                    stage::<E, C>(
                        &mut staged_grads,
                        grad,
                        first_row,
                        sizes.heads,
                        count,
                        value_dim,
                    );
                    sync_cube();
                    for query in 0..count {
                        let earliest = first_seen(positions, sizes, sequence, first + query);
                        if key >= earliest && key <= usize::cast_from(positions[first + query]) {
                            let at = first_row + query * sizes.heads;
                            let chance = C::exp(
                                dot::<C>(&own_key, &staged_queries, query, key_dim) * scale
                                    - log_sums[at],
                            );
                            let slope = chance
                                * (dot::<C>(&own_value, &staged_grads, query, value_dim)
                                    - mean_slopes[at])
                                * scale;
                            add_scaled::<C>(&mut key_piece, slope, &staged_queries, query, key_dim);
                            add_scaled::<C>(
                                &mut value_piece,
                                chance,
                                &staged_grads,
                                query,
                                value_dim,
                            );
                        }
                    }
                    sync_cube();
                }
            }
            if key <= usize::cast_from(positions[end - 1]) {
                flush::<C, A>(key_grad, row, &mut key_piece, per_unit, overflow, exact, key_dim);
                flush::<C, A>(
                    value_grad,
                    row,
                    &mut value_piece,
                    per_unit,
                    overflow,
                    exact,
                    value_dim,
                );
            }
        }
    }
}
