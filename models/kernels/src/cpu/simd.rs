//! Spreading a loop over vector lanes and cores without changing its result.

use std::ops::Range;

use rayon::prelude::*;

use super::real::Real;
use super::wide;

pub(super) const LANES: usize = 16;
/// Below this many multiply-adds, waking another core costs more than it saves.
const PARALLEL_WORK: usize = 1 << 22;
/// What a memory-bound pass over one element costs, in multiply-adds.
pub(super) const ELEMENT_WORK: usize = 32;

pub(super) type Lanes<R> = [R; LANES];

/// Compiles `body`, which must be `#[inline(always)]`, for the widest vectors on this processor.
#[multiversion::multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl",
    "x86_64+avx2+fma"
))]
pub(super) fn vectorised<T, F: FnOnce() -> T>(body: F) -> T {
    body()
}

/// The number of tasks worth making of `work` multiply-adds.
pub(super) fn tasks_for(work: usize) -> usize {
    if work < PARALLEL_WORK {
        1
    } else {
        rayon::current_num_threads().min(2 * work / PARALLEL_WORK)
    }
}

/// Runs `body(first_row, parts)` on runs of whole rows of the outputs, which have `rows` each.
pub(super) fn over_rows<T: Send, const N: usize>(
    outs: [&mut [T]; N],
    rows: usize,
    work: usize,
    body: impl Fn(usize, [&mut [T]; N]) + Sync,
) {
    let run = rows.div_ceil(tasks_for(work));
    if run == rows {
        return vectorised(
            #[inline(always)]
            || body(0, outs),
        );
    }
    let mut chunks = outs.map(|out| {
        let width = out.len() / rows;
        out.chunks_mut(run * width)
    });
    let runs: Vec<_> = (0..rows)
        .step_by(run)
        .map(|first| (first, chunks.each_mut().map(|it| it.next().unwrap_or_default())))
        .collect();
    runs.into_par_iter().for_each(|(first, parts)| {
        vectorised(
            #[inline(always)]
            || body(first, parts),
        )
    });
}

/// Every core clears some of a long vector.
pub(super) fn zeros<T: bytemuck::Pod + Send>(len: usize) -> Vec<T> {
    match tasks_for(len * ELEMENT_WORK / 8) {
        1 => bytemuck::zeroed_vec(len),
        tasks => (0..len).into_par_iter().with_min_len(len / tasks).map(|_| T::zeroed()).collect(),
    }
}

/// What `body` makes of each piece of `0..len`, in order. Every core takes some.
pub(super) fn over_pieces<T: Send>(len: usize, body: impl Fn(Range<usize>) -> T + Sync) -> Vec<T> {
    let size = PARALLEL_WORK / ELEMENT_WORK;
    let run = |index: usize| {
        vectorised(
            #[inline(always)]
            || body(index * size..len.min((index + 1) * size)),
        )
    };
    if len <= size {
        vec![run(0)]
    } else {
        (0..len.div_ceil(size)).into_par_iter().map(run).collect()
    }
}

/// `out[i][j] = sum over k of a[k][i] * b[k][j]`, each a chain of fused multiply-adds in order.
#[inline(always)]
pub(super) fn tile_of_columns<R: Real, const M: usize, const W: usize>(
    a: &[[R; M]],
    b: &[[R; W]],
) -> [[R; W]; M] {
    let b = &b[..b.len().min(a.len())];
    let terms = &a[..b.len()];
    if let Some(tile) = wide::tile(move |k, row| terms[k][row], b) {
        return tile;
    }
    let mut tile = [[R::ZERO; W]; M];
    for (a, b) in a.iter().zip(b) {
        for row in 0..M {
            for lane in 0..W {
                tile[row][lane] = a[row].fma(b[lane], tile[row][lane]);
            }
        }
    }
    tile
}

/// The same sums as [`tile_of_columns`], from `a[i][k]`.
#[inline(always)]
pub(super) fn tile_of_rows<R: Real, const M: usize, const W: usize>(
    mut a: [&[R]; M],
    b: &[[R; W]],
) -> [[R; W]; M] {
    for row in &mut a {
        *row = &row[..b.len()];
    }
    let length = b.len();
    if let Some(tile) = wide::tile(move |k, row| a[row][..length][k], b) {
        return tile;
    }
    let mut tile = [[R::ZERO; W]; M];
    for (k, b) in b.iter().enumerate() {
        for row in 0..M {
            for lane in 0..W {
                tile[row][lane] = a[row][k].fma(b[lane], tile[row][lane]);
            }
        }
    }
    tile
}

/// Copies up to `W` elements, and fills the rest with zeros.
#[inline(always)]
pub(super) fn padded<R: Real, const W: usize>(values: &[R]) -> [R; W] {
    values.first_chunk().copied().unwrap_or_else(|| {
        let mut lanes = [R::ZERO; W];
        lanes[..values.len()].copy_from_slice(values);
        lanes
    })
}
