//! bf16 products on tensor cores, summed in fp32. A warp multiplies 16 x 16 squares, and an
//! element's terms are always added in the same order, wherever in a matrix it lies.
//!
//! A square of sums is 8 values in each lane. Value `i` is at [`sum_row`] and [`sum_col`].

pub(super) mod attention;
pub(super) mod matmul;

use cubecl::cmma::{MatrixIdent, MmaDefinition};
use cubecl::prelude::*;
use half::bf16;

use super::layers::WARP;

pub(super) const THREADS: usize = 256;
/// The side of a square.
pub(super) const SIDE: usize = 16;
/// The values of a square of sums that one lane holds.
const SUMS: usize = 8;
/// The elements of a [`Chunk`].
pub(super) const CHUNK: usize = 8;

/// What a register holds.
type Pair = Vector<bf16, Const<2>>;
/// What one load moves.
type Chunk = Vector<bf16, Const<8>>;

#[cube]
fn warp() -> usize {
    UNIT_POS as usize / WARP
}

#[cube]
fn sum_row(#[comptime] value: usize) -> usize {
    UNIT_POS as usize % WARP / 4 + comptime!(value % 4 / 2 * 8)
}

#[cube]
fn sum_col(#[comptime] value: usize) -> usize {
    UNIT_POS as usize % 4 * 2 + comptime!(value / 4 * 8 + value % 2)
}

#[cube]
fn zeros(#[comptime] length: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(length);
    #[unroll]
    for at in 0..length {
        values[at] = 0.0f32;
    }
    values
}

/// The chunks in a staged row. A spare one keeps rows off each other's memory banks.
const fn pitch(width: usize) -> usize {
    width / CHUNK + 1
}

/// One operand's square of 16 lines by 16 terms, from a staged matrix `width` wide whose rows are
/// lines if `by_lines`, and terms if not.
#[cube]
fn square(
    staged: &SharedMemory<Chunk>,
    line: usize,
    term: usize,
    #[comptime] width: usize,
    #[comptime] by_lines: bool,
) -> Array<Pair> {
    let lane = UNIT_POS as usize % WARP;
    let line = line + lane / 8 % 2 * 8;
    let term = term + lane / 16 * 8;
    let at = if by_lines {
        (line + lane % 8) * comptime!(pitch(width)) + term / CHUNK
    } else {
        (term + lane % 8) * comptime!(pitch(width)) + line / CHUNK
    };
    let mma = MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize);
    mma.load_matrix::<Chunk, Const<2>>(
        &staged.slice(at, at + 1),
        MatrixIdent::A,
        4usize,
        comptime!(!by_lines),
    )
}

/// Adds square `from` of `left`, times `right`, to square `to` of `sums`.
#[cube]
fn multiply_add(
    sums: &mut Array<f32>,
    #[comptime] to: usize,
    left: &Array<Pair>,
    #[comptime] from: usize,
    right: &Array<Pair>,
) {
    let mma = MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize);
    let mut a = Array::<Pair>::new(4usize);
    #[unroll]
    for register in 0..4usize {
        a[register] = left[from * 4 + register];
    }
    #[unroll]
    for half in 0..2usize {
        let mut b = Array::<Pair>::new(2usize);
        let mut c = Array::<Vector<f32, Const<2>>>::new(2usize);
        #[unroll]
        for register in 0..2usize {
            b[register] = right[2 * register + half];
            let mut two = Vector::<f32, Const<2>>::empty();
            two[0] = sums[to * SUMS + 4 * half + 2 * register];
            two[1] = sums[to * SUMS + 4 * half + 2 * register + 1];
            c[register] = two;
        }
        let d = mma.execute(&a, &b, &c);
        #[unroll]
        for register in 0..2usize {
            let two = d[register];
            sums[to * SUMS + 4 * half + 2 * register] = two[0];
            sums[to * SUMS + 4 * half + 2 * register + 1] = two[1];
        }
    }
}
