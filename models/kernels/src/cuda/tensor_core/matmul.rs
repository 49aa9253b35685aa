//! A block computes `TILE` x `TILE` of a product, and each of its warps 32 x 64.

use cubecl::prelude::*;
use half::bf16;

use super::{
    CHUNK, Chunk, Pair, SIDE, SUMS, THREADS, multiply_add, pitch, square, sum_col, sum_row, warp,
    zeros,
};
use crate::cuda::matmul::store;

pub(in crate::cuda) const TILE: usize = 128;
/// Terms staged in shared memory at a time.
pub(in crate::cuda) const STAGE: usize = 32;
/// The chunks of a stage that one thread carries.
const CARRIED: usize = TILE * STAGE / CHUNK / THREADS;
/// A warp's squares, down and across.
const DOWN: usize = 2;
const ACROSS: usize = 4;

/// The width of an operand's stage, whose rows are its lines or its terms.
const fn staged_width(by_lines: bool) -> usize {
    if by_lines { STAGE } else { TILE }
}

/// Reads this thread's chunks of a stage. `N` is 8 where rows are aligned, and else 1.
#[cube]
#[allow(clippy::too_many_arguments)]
fn fetch<N: Size>(
    carried: &mut Array<Chunk>,
    operand: &Array<Vector<bf16, N>>,
    stride: usize,
    first_line: usize,
    lines: usize,
    first_term: usize,
    terms: usize,
    #[comptime] by_lines: bool,
) {
    let across = comptime!(staged_width(by_lines) / CHUNK);
    let size = operand.vector_size().comptime();
    // In memory, the operand's rows are its lines or its terms, and its columns are the others.
    let (first_row, rows) = if by_lines { (first_line, lines) } else { (first_term, terms) };
    let (first_col, cols) = if by_lines { (first_term, terms) } else { (first_line, lines) };
    #[unroll]
    for round in 0..CARRIED {
        let slot = round * THREADS + UNIT_POS as usize;
        let row = first_row + slot / across;
        let col = first_col + slot % across * CHUNK;
        let mut chunk = Chunk::cast_from(0.0f32);
        #[unroll]
        for part in 0..comptime!(CHUNK / size) {
            if row < rows && col + part * size < cols {
                let loaded = operand[(row * stride + col) / size + part];
                #[unroll]
                for element in 0..size {
                    chunk[part * size + element] = loaded[element];
                }
            }
        }
        carried[round] = chunk;
    }
}

#[cube]
fn put(staged: &mut SharedMemory<Chunk>, carried: &Array<Chunk>, #[comptime] by_lines: bool) {
    let across = comptime!(staged_width(by_lines) / CHUNK);
    #[unroll]
    for round in 0..CARRIED {
        let slot = round * THREADS + UNIT_POS as usize;
        staged[slot / across * comptime!(across + 1) + slot % across] = carried[round];
    }
}

/// Block `z` sums terms `z * span ..` into the `z`-th `[rows, cols]` of `out`. The next stage is
/// fetched while this one is multiplied.
#[cube(launch_unchecked)]
pub(in crate::cuda) fn matmul<O: Numeric, N: Size>(
    out: &mut Array<O>,
    a: &Array<Vector<bf16, N>>,
    b: &Array<Vector<bf16, N>>,
    rows: usize,
    cols: usize,
    depth: usize,
    a_stride: usize,
    b_stride: usize,
    span: usize,
    add: u32,
    #[comptime] a_by_lines: bool,
    #[comptime] b_by_lines: bool,
    #[define(O)] _type: StorageType,
) {
    let mut a_staged = SharedMemory::<Chunk>::new_aligned(comptime!(TILE * pitch(STAGE)), 16usize);
    let mut b_staged = SharedMemory::<Chunk>::new_aligned(comptime!(TILE * pitch(STAGE)), 16usize);
    let first_row = CUBE_POS_X as usize * TILE;
    let first_col = CUBE_POS_Y as usize * TILE;
    let row = warp() / 2 * DOWN * SIDE;
    let col = warp() % 2 * ACROSS * SIDE;
    let start = CUBE_POS_Z as usize * span;
    let end = usize::min(start + span, depth);

    let mut sums = zeros(comptime!(DOWN * ACROSS * SUMS));
    let mut a_carried = Array::<Chunk>::new(CARRIED);
    let mut b_carried = Array::<Chunk>::new(CARRIED);
    fetch::<N>(&mut a_carried, a, a_stride, first_row, rows, start, end, a_by_lines);
    fetch::<N>(&mut b_carried, b, b_stride, first_col, cols, start, end, b_by_lines);
    for first in range_stepped(start, end, STAGE) {
        put(&mut a_staged, &a_carried, a_by_lines);
        put(&mut b_staged, &b_carried, b_by_lines);
        sync_cube();
        fetch::<N>(&mut a_carried, a, a_stride, first_row, rows, first + STAGE, end, a_by_lines);
        fetch::<N>(&mut b_carried, b, b_stride, first_col, cols, first + STAGE, end, b_by_lines);
        #[unroll]
        for term in 0..STAGE / SIDE {
            let mut left = Array::<Pair>::new(DOWN * 4);
            #[unroll]
            for i in 0..DOWN {
                let one = square(
                    &a_staged,
                    row + i * SIDE,
                    term * SIDE,
                    comptime!(staged_width(a_by_lines)),
                    a_by_lines,
                );
                #[unroll]
                for register in 0..4usize {
                    left[4 * i + register] = one[register];
                }
            }
            #[unroll]
            for j in 0..ACROSS {
                let right = square(
                    &b_staged,
                    col + j * SIDE,
                    term * SIDE,
                    comptime!(staged_width(b_by_lines)),
                    b_by_lines,
                );
                #[unroll]
                for i in 0..DOWN {
                    multiply_add(&mut sums, comptime!(i * ACROSS + j), &left, i, &right);
                }
            }
        }
        sync_cube();
    }

    #[unroll]
    for at in 0..DOWN * ACROSS * SUMS {
        let row =
            first_row + row + comptime!(at / SUMS / ACROSS * SIDE) + sum_row(comptime!(at % SUMS));
        let col =
            first_col + col + comptime!(at / SUMS % ACROSS * SIDE) + sum_col(comptime!(at % SUMS));
        if row < rows && col < cols {
            store::<f32, O>(out, (CUBE_POS_Z as usize * rows + row) * cols + col, sums[at], add);
        }
    }
}
