//! Matrix products in true fp32, which burn's own would do in TF32.
//!
//! An element's terms are summed in order, a piece at a time, and the pieces in order. Sharing
//! the pieces among more blocks, as a long sum into a small matrix needs, gives the same bits.

use cubecl::prelude::*;

use super::accumulator::add_piece;

/// A block of `THREADS` threads computes a square this wide, `PATCH` by `PATCH` to a thread.
pub(super) const TILE: usize = 64;
pub(super) const THREADS: usize = 256;
const PATCH: usize = 4;
/// Terms staged in shared memory at a time.
const STAGE: usize = 16;
/// Spare columns keep staged rows off each other's memory banks.
const PITCH: usize = TILE + 4;
/// The piece of a float sum: a multiple of `STAGE`.
pub(super) const FLOAT_PIECE: usize = 512;

/// Stages `[STAGE, TILE]` of an operand whose element is at `line * line_step + term * term_step`.
#[cube]
#[allow(clippy::too_many_arguments)]
fn stage<E: Float, C: Float>(
    staged: &mut SharedMemory<C>,
    operand: &Array<E>,
    first_line: usize,
    lines: usize,
    line_step: usize,
    first_term: usize,
    terms: usize,
    term_step: usize,
) {
    #[unroll]
    for round in 0..TILE * STAGE / THREADS {
        let slot = round * THREADS + UNIT_POS as usize;
        // Neighbouring threads read neighbouring memory.
        let line = select(term_step == 1, slot / STAGE, slot % TILE);
        let term = select(term_step == 1, slot % STAGE, slot / TILE);
        let mut value = C::from_int(0);
        if first_line + line < lines && first_term + term < terms {
            value = C::cast_from(
                operand[(first_line + line) * line_step + (first_term + term) * term_step],
            );
        }
        staged[term * PITCH + line] = value;
    }
}

/// Block `z` sums terms `z * span ..` into the `z`-th `[rows, cols]` of `out`.
#[cube(launch_unchecked)]
pub(super) fn matmul<E: Float, C: Float, A: Numeric, O: Numeric>(
    out: &mut Array<O>,
    a: &Array<E>,
    b: &Array<E>,
    overflow: &mut Array<i64>,
    rows: usize,
    cols: usize,
    depth: usize,
    a_line_step: usize,
    a_term_step: usize,
    b_line_step: usize,
    b_term_step: usize,
    span: usize,
    piece: usize,
    add: u32,
    per_unit: f32,
    #[comptime] exact: bool,
    #[define(E, C, A, O)] _types: [StorageType; 4],
) {
    let mut a_staged = SharedMemory::<C>::new_aligned(STAGE * PITCH, 16usize);
    let mut b_staged = SharedMemory::<C>::new_aligned(STAGE * PITCH, 16usize);
    let first_row = CUBE_POS_X as usize * TILE;
    let first_col = CUBE_POS_Y as usize * TILE;
    let row = UNIT_POS as usize / (TILE / PATCH) * PATCH;
    let col = UNIT_POS as usize % (TILE / PATCH) * PATCH;
    let start = CUBE_POS_Z as usize * span;
    let end = usize::min(start + span, depth);

    let mut pieces = Array::<C>::new(PATCH * PATCH);
    let mut sums = Array::<A>::new(PATCH * PATCH);
    #[unroll]
    for at in 0..PATCH * PATCH {
        pieces[at] = C::from_int(0);
        sums[at] = A::from_int(0);
    }

    for first in range_stepped(start, end, piece) {
        let last = usize::min(first + piece, end);
        for first_term in range_stepped(first, last, STAGE) {
            stage::<E, C>(
                &mut a_staged,
                a,
                first_row,
                rows,
                a_line_step,
                first_term,
                last,
                a_term_step,
            );
            stage::<E, C>(
                &mut b_staged,
                b,
                first_col,
                cols,
                b_line_step,
                first_term,
                last,
                b_term_step,
            );
            sync_cube();
            #[unroll]
            for term in 0..STAGE {
                #[unroll]
                for i in 0..PATCH {
                    #[unroll]
                    for j in 0..PATCH {
                        let left = a_staged[term * PITCH + row + i];
                        let right = b_staged[term * PITCH + col + j];
                        pieces[i * PATCH + j] = fma(left, right, pieces[i * PATCH + j]);
                    }
                }
            }
            sync_cube();
        }
        #[unroll]
        for at in 0..PATCH * PATCH {
            sums[at] = add_piece::<C, A>(sums[at], pieces[at], per_unit, overflow, exact);
            pieces[at] = C::from_int(0);
        }
    }

    #[unroll]
    for i in 0..PATCH {
        #[unroll]
        for j in 0..PATCH {
            if first_row + row + i < rows && first_col + col + j < cols {
                let at =
                    (CUBE_POS_Z as usize * rows + first_row + row + i) * cols + first_col + col + j;
                store::<A, O>(out, at, sums[i * PATCH + j], add);
            }
        }
    }
}

#[cube]
pub(super) fn store<A: Numeric, O: Numeric>(out: &mut Array<O>, at: usize, sum: A, add: u32) {
    let mut total = sum;
    if add == 1 {
        total += A::cast_from(out[at]);
    }
    out[at] = O::cast_from(total);
}

/// Adds up, in order, the matrices that the blocks along `z` left in `parts`.
#[cube(launch_unchecked)]
pub(super) fn fold<A: Numeric, O: Numeric>(
    out: &mut Array<O>,
    parts: &Array<A>,
    add: u32,
    #[define(A, O)] _types: [StorageType; 2],
) {
    if ABSOLUTE_POS < out.len() {
        let mut sum = A::from_int(0);
        for at in range_stepped(ABSOLUTE_POS, parts.len(), out.len()) {
            sum += parts[at];
        }
        store::<A, O>(out, ABSOLUTE_POS, sum, add);
    }
}
