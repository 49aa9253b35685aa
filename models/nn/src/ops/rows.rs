//! Ops that only rearrange.

use std::ops::Range;

use parity_kernels::Tensor;

use crate::graph::{Graph, Var};

/// The permutation that undoes `order`.
pub(super) fn inverse(order: &[i64]) -> Vec<i64> {
    let mut inverse = vec![0; order.len()];
    for (to, &from) in (0..).zip(order) {
        inverse[from as usize] = to;
    }
    inverse
}

impl Graph<'_> {
    /// These columns of each head.
    pub(crate) fn head_columns(&mut self, x: &Var, head_dim: usize, columns: Range<usize>) -> Var {
        let tokens = x.value.rows();
        let heads = x.value.cols() / head_dim;
        let by_head = self.reshape(x, [tokens * heads, head_dim]);
        let kept = self.columns(&by_head, columns);
        self.reshape(&kept, [tokens, heads * kept.value.cols()])
    }

    /// Each head of `x`, followed by its token's row of `common`.
    pub(crate) fn join_heads(&mut self, x: &Var, head_dim: usize, common: &Var) -> Var {
        let tokens = x.value.rows();
        let heads = x.value.cols() / head_dim;
        let token_of_row = (0..tokens * heads).map(|row| (row / heads) as i64).collect();
        let repeated = self.gather_rows(common, token_of_row);
        let by_head = self.reshape(x, [tokens * heads, head_dim]);
        let joined = self.join_columns(&by_head, &repeated);
        self.reshape(&joined, [tokens, heads * joined.value.cols()])
    }

    fn reshape(&mut self, x: &Var, shape: [usize; 2]) -> Var {
        let node = x.node;
        self.record(x.value.reshape(shape), move |back, grad| {
            back.add(node, grad.reshape(node.shape));
            Ok(())
        })
    }

    fn columns(&mut self, x: &Var, columns: Range<usize>) -> Var {
        let node = x.node;
        self.record(x.value.columns(columns.clone()), move |back, grad| {
            let zeros = |width| grad.device().zeros([grad.rows(), width], grad.dtype());
            let before = zeros(columns.start);
            let after = zeros(node.shape[1] - columns.end);
            back.add(node, Tensor::join_columns(&[before, grad.clone(), after]));
            Ok(())
        })
    }

    fn join_columns(&mut self, left: &Var, right: &Var) -> Var {
        let joined = Tensor::join_columns(&[left.value.clone(), right.value.clone()]);
        let left = left.node;
        let right = right.node;
        self.record(joined, move |back, grad| {
            back.add(left, grad.columns(0..left.shape[1]));
            back.add(right, grad.columns(left.shape[1]..grad.cols()));
            Ok(())
        })
    }

    /// Row `i` is row `rows[i]` of `x`. A row may be taken many times.
    pub(super) fn gather_rows(&mut self, x: &Var, rows: Vec<i64>) -> Var {
        let node = x.node;
        self.record(x.value.gather_rows(&rows), move |back, grad| {
            let dtype = back.grad_type(node);
            let sum_type = if node.shared { dtype } else { dtype.compute() };
            let mut sums = grad.device().zeros(node.shape, sum_type);
            grad.add_rows_to(sums.out(), &rows);
            back.add(node, sums.cast(dtype));
            Ok(())
        })
    }

    /// As `gather_rows`, where each row is taken once, so that nothing is summed or rounded.
    pub(super) fn permute(&mut self, x: &Var, order: &[i64]) -> Var {
        if order.is_sorted() {
            return x.clone();
        }
        let node = x.node;
        let undo = inverse(order);
        let mut y = self.record(x.value.gather_rows(order), move |back, grad| {
            back.add(node, grad.gather_rows(&undo));
            Ok(())
        });
        y.node.shared = node.shared;
        y
    }
}
