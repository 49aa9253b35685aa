//! Casts, copies and sums of whole rows.

use std::ops::Range;

use crate::backend::RowGroups;
use crate::{DType, Out, Reduce, Tensor};

/// In a list of rows: a row of zeros, or a row that goes nowhere.
pub const NO_ROW: i64 = -1;

impl Tensor {
    /// Rounds to a float `dtype`. Shares storage if nothing changes.
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self.clone();
        }
        assert!(!dtype.is_grid(), "only sums go on a grid");
        self.produce(self.shape(), dtype, |kernels, out| kernels.convert(out, self, 1.0))
    }

    /// The same values as a cast to `dtype` and back gives, with no copy if it is not shared.
    pub fn rounded_to(mut self, dtype: DType) -> Self {
        if (self.dtype(), dtype) != (DType::F32, DType::Bf16) {
            return self.cast(dtype).cast(self.dtype());
        }
        if !self.is_empty() {
            self.device.clone().0.round_to_bf16(self.out());
        }
        self
    }

    /// Each element times `factor`, rounded to this type.
    pub fn scaled(&self, factor: f64) -> Self {
        self.produce(self.shape(), self.dtype(), |kernels, out| kernels.convert(out, self, factor))
    }

    /// Combines element by element, rounding to the operands' type.
    pub fn combine(&self, other: &Self, reduce: Reduce) -> Self {
        self.assert_like(other);
        assert!(reduce == Reduce::Sum || self.dtype() == DType::I64);
        self.produce(self.shape(), self.dtype(), |kernels, out| {
            kernels.combine(out, self, other, reduce)
        })
    }

    /// The sum of two tensors of one shape and type. Nothing is broadcast.
    pub fn plus(&self, other: &Self) -> Self {
        self.combine(other, Reduce::Sum)
    }

    /// The same values in storage of their own.
    pub fn copy(&self) -> Self {
        self.produce(self.shape(), self.dtype(), |_, out| self.copy_to(out))
    }

    /// Overwrites `out`, which may have any shape of the same length and type.
    pub fn copy_to(&self, mut out: Out) {
        assert_eq!((out.len(), out.dtype), (self.len(), self.dtype()));
        if !self.is_empty() {
            out.shape = [1, self.len()];
            self.device.0.copy_columns(out, 0, &self.reshape([1, self.len()]), 0, self.len());
        }
    }

    /// These columns of every row: a copy, unless they are all of them.
    pub fn columns(&self, columns: Range<usize>) -> Self {
        assert!(columns.end <= self.cols());
        if columns.len() == self.cols() {
            return self.clone();
        }
        self.produce([self.rows(), columns.len()], self.dtype(), |kernels, out| {
            kernels.copy_columns(out, 0, self, columns.start, columns.len());
        })
    }

    /// Puts one or more matrices side by side.
    pub fn join_columns(parts: &[Self]) -> Self {
        let [first, _, ..] = parts else { return parts[0].clone() };
        let mut joined =
            first.device.empty([first.rows(), parts.iter().map(Self::cols).sum()], first.dtype());
        let mut at = 0;
        for part in parts.iter().filter(|part| !part.is_empty()) {
            assert_eq!((part.rows(), part.dtype()), (first.rows(), first.dtype()));
            first.device.0.copy_columns(joined.out(), at, part, 0, part.cols());
            at += part.cols();
        }
        joined
    }

    /// Stacks one or more matrices.
    pub fn join_rows(parts: &[Self]) -> Self {
        assert!(parts.iter().all(|part| part.cols() == parts[0].cols()));
        let flat: Vec<Self> = parts.iter().map(|part| part.reshape([1, part.len()])).collect();
        Self::join_columns(&flat).reshape([parts.iter().map(Self::rows).sum(), parts[0].cols()])
    }

    /// Row `i` of the result is row `rows[i]` of this.
    pub fn gather_rows(&self, rows: &[i64]) -> Self {
        assert!(rows.iter().all(|&row| (NO_ROW..self.rows() as i64).contains(&row)));
        let shape = [rows.len(), self.cols()];
        if self.is_empty() {
            return self.device.zeros(shape, self.dtype());
        }
        self.produce(shape, self.dtype(), |kernels, out| kernels.gather_rows(out, self, rows))
    }

    /// Adds row `i` of this to row `rows[i]` of an accumulator: the adjoint of `gather_rows`.
    /// On a grid, each row is a piece of its own.
    pub fn add_rows_to(&self, out: Out, rows: &[i64]) {
        assert_eq!([rows.len(), out.shape[1]], self.shape());
        assert!(rows.iter().all(|&row| (NO_ROW..out.shape[0] as i64).contains(&row)));
        let mut sources: Vec<i64> =
            (0..rows.len() as i64).filter(|&at| rows[at as usize] != NO_ROW).collect();
        sources.sort_by_key(|&at| rows[at as usize]);
        let mut targets = Vec::new();
        let mut starts = vec![0];
        for group in sources.chunk_by(|&a, &b| rows[a as usize] == rows[b as usize]) {
            targets.push(rows[group[0] as usize]);
            starts.push(starts[starts.len() - 1] + group.len() as i64);
        }
        if !sources.is_empty() && !self.is_empty() {
            self.device.0.sum_rows(out, self, &RowGroups { targets, starts, sources });
        }
    }

    /// Multiplies each row by its entry in `factors`, a column in the compute type.
    pub fn scale_rows(&self, factors: &Self, dtype: DType) -> Self {
        assert_eq!((factors.len(), factors.dtype()), (self.rows(), self.dtype().compute()));
        self.produce(self.shape(), dtype, |kernels, out| kernels.scale_rows(out, self, factors))
    }

    /// The dot product of each pair of rows, as a column in the compute type.
    pub fn row_dots(&self, other: &Self) -> Self {
        self.assert_like(other);
        self.produce([self.rows(), 1], self.dtype().compute(), |kernels, out| {
            kernels.row_dots(out, self, other)
        })
    }
}
