//! Matrix products. An element's terms are summed in order, in blocks of a fixed length, so its
//! bits depend on nothing but its own row and column.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::accumulator::{Accumulator, Rounder};
use super::real::{Real, read, slice_mut, write};
use super::simd::{LANES, Lanes, over_rows, padded, tile_of_columns, tile_of_rows};
use crate::{DType, Operand, Out};

/// A block of `b` this long and this wide stays in the second-level cache.
const BLOCK: usize = 256;

pub(super) fn matmul<R: Real, A: Accumulator<R>, const M: usize>(
    out: Out,
    a: Operand,
    b: Operand,
    piece: usize,
    overflow: &AtomicBool,
) {
    let [rows, depth] = a.shape();
    let cols = b.shape()[1];
    let rounder = Rounder::new(out.dtype);
    let a_values = read::<R>(a.tensor);
    let b_values = read::<R>(b.tensor);
    let product = Product {
        a: Matrix { values: &a_values, stride: a.tensor.cols(), along_depth: !a.transposed },
        b: Matrix { values: &b_values, stride: b.tensor.cols(), along_depth: b.transposed },
        depth,
        cols,
        piece: if A::EXACT { piece } else { BLOCK },
    };
    let add_to = |sums: &mut [A]| {
        over_rows(
            [sums],
            rows,
            rows * depth * cols,
            #[inline(always)]
            |first, [sums]| {
                if product.add_to::<A, M>(sums, first, rounder).overflowed() {
                    overflow.store(true, Ordering::Relaxed);
                }
            },
        );
    };
    if out.dtype == DType::Bf16 {
        write::<R, 1>([out], |[sums]| add_to(bytemuck::cast_slice_mut(sums)));
    } else {
        add_to(slice_mut(out));
    }
}

struct Matrix<'a, R> {
    values: &'a [R],
    stride: usize,
    /// Whether consecutive terms of a sum are neighbours in memory.
    along_depth: bool,
}

impl<R: Real> Matrix<'_, R> {
    /// Lays up to `W` rows of `a`, or columns of `b`, side by side for each term.
    #[inline(always)]
    fn pack<const W: usize>(&self, panel: &mut [[R; W]], lines: Range<usize>, first_term: usize) {
        if !self.along_depth {
            for (term, lanes) in (first_term..).zip(panel) {
                *lanes = padded(&self.values[term * self.stride..][lines.clone()]);
            }
            return;
        }
        let sources: [&[R]; W] = self.lines(lines, first_term..first_term + panel.len());
        for (term, lanes) in panel.iter_mut().enumerate() {
            for lane in 0..W {
                lanes[lane] = sources[lane][term];
            }
        }
    }

    /// Past the end of `lines` the last one repeats, and its sums are thrown away.
    #[inline(always)]
    fn lines<const W: usize>(&self, lines: Range<usize>, terms: Range<usize>) -> [&[R]; W] {
        let mut slices = [&self.values[..0]; W];
        for (line, slice) in (lines.start..).zip(&mut slices) {
            *slice =
                &self.values[line.min(lines.end - 1) * self.stride + terms.start..][..terms.len()];
        }
        slices
    }
}

struct Product<'a, R> {
    a: Matrix<'a, R>,
    b: Matrix<'a, R>,
    depth: usize,
    cols: usize,
    piece: usize,
}

#[inline(always)]
fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..(start + size).min(end))
}

impl<R: Real> Product<'_, R> {
    /// Adds the rows of the product from `first` on to `sums`.
    #[inline(always)]
    fn add_to<A: Accumulator<R>, const M: usize>(
        &self,
        sums: &mut [A],
        first: usize,
        mut rounder: Rounder,
    ) -> Rounder {
        let block = (self.piece * (BLOCK / self.piece).max(1)).min(self.depth);
        let mut panels = vec![[R::ZERO; LANES]; block * self.cols.min(BLOCK).div_ceil(LANES)];
        let mut packed = vec![[R::ZERO; M]; block];
        for terms in blocks(0..self.depth, block) {
            for band in blocks(0..self.cols, BLOCK) {
                for (cols, panel) in blocks(band.clone(), LANES).zip(panels.chunks_mut(terms.len()))
                {
                    self.b.pack(panel, cols, terms.start);
                }
                for rows in blocks(first..first + sums.len() / self.cols, M) {
                    if !self.a.along_depth {
                        self.a.pack(&mut packed[..terms.len()], rows.clone(), terms.start);
                    }
                    for (cols, panel) in blocks(band.clone(), LANES).zip(panels.chunks(terms.len()))
                    {
                        let tile = self.tile::<A, M>(
                            rows.clone(),
                            terms.start,
                            &packed,
                            panel,
                            &mut rounder,
                        );
                        for (row, lanes) in rows.clone().zip(&tile) {
                            add_lanes(
                                &mut sums[(row - first) * self.cols..][cols.clone()],
                                lanes,
                                &mut rounder,
                            );
                        }
                    }
                }
            }
        }
        rounder
    }

    #[inline(always)]
    fn tile<A: Accumulator<R>, const M: usize>(
        &self,
        rows: Range<usize>,
        first_term: usize,
        packed: &[[R; M]],
        panel: &[Lanes<R>],
        rounder: &mut Rounder,
    ) -> [Lanes<A>; M] {
        let mut sums = [[A::zeroed(); LANES]; M];
        let mut start = 0;
        while start < panel.len() {
            let end = (start + self.piece).min(panel.len());
            let piece = if self.a.along_depth {
                tile_of_rows(
                    self.a.lines(rows.clone(), first_term + start..first_term + end),
                    &panel[start..end],
                )
            } else {
                tile_of_columns(&packed[start..end], &panel[start..end])
            };
            for (sum, &piece) in sums.as_flattened_mut().iter_mut().zip(piece.as_flattened()) {
                sum.add_piece(piece, rounder);
            }
            start = end;
        }
        sums
    }
}

#[inline(always)]
fn add_lanes<R, A: Accumulator<R>>(sums: &mut [A], lanes: &Lanes<A>, rounder: &mut Rounder) {
    // A loop of known length becomes straight vector code.
    if let Some(sums) = sums.first_chunk_mut::<LANES>() {
        for lane in 0..LANES {
            sums[lane].add_sum(lanes[lane], rounder);
        }
    } else {
        for (sum, &lane) in sums.iter_mut().zip(lanes) {
            sum.add_sum(lane, rounder);
        }
    }
}
