//! Where a shard's elements lie in the whole tensor.

use std::ops::Range;

/// Consecutive elements of some columns of a row-major matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Positions {
    /// Where the first of those columns starts in the matrix.
    pub first: usize,
    /// How many of their elements come before the shard's first.
    pub skip: usize,
    /// How many columns there are: 1 or more.
    pub width: usize,
    /// How many the matrix has.
    pub stride: usize,
}

impl Positions {
    /// For a shard that is the whole tensor.
    pub const WHOLE: Self = Self { first: 0, skip: 0, width: 1, stride: 1 };

    /// The position of the shard's element `at`.
    pub fn of(self, at: usize) -> usize {
        let index = self.skip + at;
        self.first + index / self.width * self.stride + index % self.width
    }

    /// The positions of these elements of the shard, as runs of neighbours.
    pub fn runs(self, elements: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let mut at = elements.start;
        std::iter::from_fn(move || {
            let left = elements.end.checked_sub(at).filter(|&left| left > 0)?;
            let in_row = self.width - (self.skip + at) % self.width;
            let length = if self.width == self.stride { left } else { left.min(in_row) };
            let start = self.of(at);
            at += length;
            Some(start..start + length)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_break_into_a_run_for_each_row() {
        let columns = Positions { first: 2, skip: 1, width: 3, stride: 10 };
        assert_eq!(Vec::from_iter(columns.runs(0..6)), [3..5, 12..15, 22..23]);
        assert_eq!(columns.runs(4..4).count(), 0);
    }

    #[test]
    fn whole_rows_are_one_run() {
        let rows = Positions { first: 20, skip: 5, width: 10, stride: 10 };
        assert!(rows.runs(1..31).eq(std::iter::once(26..56)));
    }
}
