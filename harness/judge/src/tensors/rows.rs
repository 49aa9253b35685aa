//! A tensor row by row, so that one head, expert or shard shows among many that agree.

use std::ops::Range;

use super::distance::{gap_squares, products, square_sum};
use super::median;

/// Shorter rows are taken several at a time. `vectors.py` has the same two constants.
const LEAST_ROW: usize = 16;
/// No row counts as smaller than this share of the usual one, since a small row is mostly noise.
const SMALL_ROW: f64 = 0.25;
/// A row is among those that are off from this share of the worst one's gap.
const OFF_SHARE: f64 = 0.25;
/// They stand out only if the usual row has less than this share.
const USUAL_SHARE: f64 = 0.125;

/// How many elements are taken as one row of a tensor with this shape.
pub(crate) fn row_width(shape: &[usize]) -> usize {
    match shape {
        [_, .., last] if *last > 0 => LEAST_ROW.next_multiple_of(*last),
        _ => LEAST_ROW,
    }
}

/// A candidate's rows against a baseline's.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rows {
    /// The largest gap of one, relative to the baseline's row.
    pub(crate) worst: f64,
    /// Present if a few stand out.
    pub(crate) off: Option<OffRows>,
    /// How many are not zero in the baseline, and how many of those are in the candidate.
    pub(crate) used: usize,
    pub(crate) vanished: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct OffRows {
    /// The first element of the first, and the last element of the last.
    pub(crate) ends: [usize; 2],
    /// Whether most rows between those are off too.
    pub(crate) are_together: bool,
    /// The factor that best maps the baseline's onto the candidate's.
    pub(crate) scale: f64,
    /// The share of their gap that is left after that factor.
    pub(crate) unexplained: f64,
}

#[derive(Clone, Copy, Default)]
struct Row {
    baseline_squares: f64,
    products: f64,
    gap_squares: f64,
}

/// What [`Rows`] are made of, for the pieces so far.
pub(super) struct RowSums {
    width: usize,
    rows: Vec<Row>,
}

impl RowSums {
    pub(super) fn new(width: usize) -> Self {
        Self { width, rows: Vec::new() }
    }

    /// The pieces begin at element `start`, which may be inside a row.
    pub(super) fn add(&mut self, start: usize, baseline: &[f32], candidate: &[f32]) {
        let mut done = 0;
        while done < baseline.len() {
            let index = (start + done) / self.width;
            let part: Range<usize> = done..((index + 1) * self.width - start).min(baseline.len());
            let (due, seen) = (&baseline[part.clone()], &candidate[part.clone()]);
            self.rows.resize(index + 1, Row::default());
            let row = &mut self.rows[index];
            row.baseline_squares += square_sum(due);
            row.products += products(due, seen);
            row.gap_squares += gap_squares(due, seen);
            done = part.end;
        }
    }

    pub(super) fn append(&mut self, next: Self) {
        self.rows.extend(next.rows);
    }

    /// What is left of `elements` after the last whole row is too short to judge.
    pub(super) fn finish(&self, elements: usize) -> Rows {
        let rows = &self.rows[..elements / self.width];
        let norms = rows.iter().map(|row| row.baseline_squares.sqrt());
        let usual = median(norms.clone().filter(|&norm| norm > 0.0).collect());
        if !usual.is_normal() {
            return Rows::default();
        }
        let gap = |(row, norm): (&Row, f64)| row.gap_squares.sqrt() / norm.max(SMALL_ROW * usual);
        let gaps: Vec<f64> = rows.iter().zip(norms).map(gap).collect();
        let worst = gaps.iter().copied().fold(0.0, f64::max);
        let is_used = |&index: &usize| rows[index].baseline_squares > 0.0;
        let used: Vec<usize> = (0..rows.len()).filter(is_used).collect();
        let usual_gap = median(used.iter().map(|&index| gaps[index]).collect());
        let vanished = used.iter().filter(|&&index| rows[index].products == 0.0).count();
        let off: Vec<usize> = (0..rows.len()).filter(|&it| gaps[it] >= OFF_SHARE * worst).collect();
        let stand_out = worst.is_normal() && usual_gap < USUAL_SHARE * worst;
        Rows { worst, off: stand_out.then(|| self.describe(&off)), used: used.len(), vanished }
    }

    /// `off` has at least one index, and rises.
    fn describe(&self, off: &[usize]) -> OffRows {
        let sum = |part: fn(&Row) -> f64| off.iter().map(|&it| part(&self.rows[it])).sum::<f64>();
        let baseline_squares = sum(|row| row.baseline_squares);
        let scale = sum(|row| row.products) / baseline_squares;
        let explained = (scale - 1.0).powi(2) * baseline_squares / sum(|row| row.gap_squares);
        let (first, last) = (off[0], off[off.len() - 1]);
        OffRows {
            ends: [first * self.width, (last + 1) * self.width - 1],
            are_together: 2 * off.len() > last - first,
            scale,
            unexplained: (1.0 - explained).max(0.0).sqrt(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halved_rows_are_found_whatever_the_pieces() {
        let baseline: Vec<f32> = (0..165).map(|index| (index as f32).sin()).collect();
        let mut candidate = baseline.clone();
        candidate[32..64].iter_mut().for_each(|value| *value /= 2.0);
        for length in [1, 7, 16, 165] {
            let mut sums = RowSums::new(16);
            let pieces = baseline.chunks(length).zip(candidate.chunks(length));
            pieces.enumerate().for_each(|(index, (due, seen))| sums.add(index * length, due, seen));
            let Rows { worst, off, .. } = sums.finish(baseline.len());
            let off = off.unwrap();
            assert!((worst - 0.5).abs() < 1e-12 && (off.scale - 0.5).abs() < 1e-12);
            assert_eq!(off.ends, [32, 63]);
        }
    }

    #[test]
    fn short_rows_are_taken_together() {
        assert_eq!([&[5][..], &[9, 3], &[2, 9, 40], &[]].map(row_width), [16, 18, 40, 16]);
    }
}
