//! Matrix products. An element's terms are summed in order, in blocks of a fixed length, so its
//! bits depend on nothing but its own row and column.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;

use super::accumulator::{Accumulator, Rounder};
use super::real::{Real, read, slice_mut, write};
use super::simd::{padded, tasks_for, tile_of_columns, tile_of_rows, vectorised};
use super::wide;
use crate::{Operand, Out};

/// A block of `b` this long and this wide stays in the second-level cache.
const BLOCK: usize = 256;

/// In tiles of `M` rows and `W` columns, which change no bit.
pub(super) fn matmul<R: Real, A: Accumulator<R>, const M: usize, const W: usize>(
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
        piece: if A::EXACT { piece } else { BLOCK },
    };
    let add_part = |part: Part<A>| {
        let rounder = vectorised(
            #[inline(always)]
            || product.add_to::<A, M, W>(part, rounder),
        );
        if rounder.overflowed() {
            overflow.store(true, Ordering::Relaxed);
        }
    };
    let add_to = |sums: &mut [A]| match Part::split(sums, cols, tasks_for(rows * depth * cols), W) {
        parts if parts.len() == 1 => parts.into_iter().for_each(add_part),
        parts => parts.into_par_iter().for_each(add_part),
    };
    if out.dtype.is_half() {
        write::<R, 1>([out], |[sums]| add_to(bytemuck::cast_slice_mut(sums)));
    } else {
        add_to(slice_mut(out));
    }
}

/// The rectangle of a product that one core adds to.
struct Part<'a, A> {
    first_row: usize,
    cols: Range<usize>,
    rows: Vec<&'a mut [A]>,
}

impl<'a, A> Part<'a, A> {
    /// Cuts the longer side, since each part reads all of the other side's factor.
    fn split(sums: &'a mut [A], cols: usize, parts: usize, granule: usize) -> Vec<Self> {
        let rows = sums.len() / cols;
        let [height, width] = match rows >= cols {
            true => [rows.div_ceil(parts), cols],
            false => [rows, cols.div_ceil(parts).next_multiple_of(granule)],
        };
        let mut all = Vec::new();
        for (index, band) in sums.chunks_mut(height * cols).enumerate() {
            let first = all.len();
            let empty = |cols| Self { first_row: index * height, cols, rows: Vec::new() };
            all.extend(blocks(0..cols, width).map(empty));
            for row in band.chunks_mut(cols) {
                all[first..]
                    .iter_mut()
                    .zip(row.chunks_mut(width))
                    .for_each(|(it, row)| it.rows.push(row));
            }
        }
        all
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
        let done = wide::transpose(&sources, panel);
        for (term, lanes) in panel.iter_mut().enumerate().skip(done) {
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
    piece: usize,
}

#[inline(always)]
fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..(start + size).min(end))
}

impl<R: Real> Product<'_, R> {
    #[inline(always)]
    fn add_to<A: Accumulator<R>, const M: usize, const W: usize>(
        &self,
        mut part: Part<A>,
        mut rounder: Rounder,
    ) -> Rounder {
        let block = (self.piece * (BLOCK / self.piece).max(1)).min(self.depth);
        let count = block * part.cols.len().min(BLOCK).div_ceil(W);
        // A load that straddles two lines of the cache takes twice as long.
        let mut buffer = vec![R::ZERO; count * W + wide::BYTES];
        let skipped = buffer.as_ptr().align_offset(wide::BYTES).min(wide::BYTES);
        let (panels, _) = buffer[skipped..].as_chunks_mut::<W>();
        let mut packed = vec![[R::ZERO; M]; block];
        for terms in blocks(0..self.depth, block) {
            for band in blocks(part.cols.clone(), BLOCK) {
                for (cols, panel) in blocks(band.clone(), W).zip(panels.chunks_mut(terms.len())) {
                    self.b.pack(panel, cols, terms.start);
                }
                for (first, sums) in (part.first_row..).step_by(M).zip(part.rows.chunks_mut(M)) {
                    let rows = first..first + sums.len();
                    if !self.a.along_depth {
                        self.a.pack(&mut packed[..terms.len()], rows.clone(), terms.start);
                    }
                    for (cols, panel) in blocks(band.clone(), W).zip(panels.chunks(terms.len())) {
                        let tile = self.tile::<A, M, W>(
                            rows.clone(),
                            terms.start,
                            &packed,
                            panel,
                            &mut rounder,
                        );
                        for (row, lanes) in sums.iter_mut().zip(&tile) {
                            let row = &mut row[cols.start - part.cols.start..][..cols.len()];
                            add_lanes(row, lanes, &mut rounder);
                        }
                    }
                }
            }
        }
        rounder
    }

    #[inline(always)]
    fn tile<A: Accumulator<R>, const M: usize, const W: usize>(
        &self,
        rows: Range<usize>,
        first_term: usize,
        packed: &[[R; M]],
        panel: &[[R; W]],
        rounder: &mut Rounder,
    ) -> [[A; W]; M] {
        let mut sums = [[A::zeroed(); W]; M];
        let mut start = 0;
        // A float sum has one piece in a block, and can stay in registers if that is known.
        while start < panel.len() {
            let end = if A::EXACT { (start + self.piece).min(panel.len()) } else { panel.len() };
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
fn add_lanes<R, A: Accumulator<R>, const W: usize>(
    sums: &mut [A],
    lanes: &[A; W],
    rounder: &mut Rounder,
) {
    // A loop of known length becomes straight vector code.
    if let Some(sums) = sums.first_chunk_mut::<W>() {
        for lane in 0..W {
            sums[lane].add_sum(lanes[lane], rounder);
        }
    } else {
        for (sum, &lane) in sums.iter_mut().zip(lanes) {
            sum.add_sum(lane, rounder);
        }
    }
}
