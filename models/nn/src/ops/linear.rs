//! Linear layers, and the embedding.

use std::ops::Range;

use parity_kernels::{DType, NO_ROW, Operand, Tensor};

use crate::graph::{Graph, Partial, Var};
use crate::{Failure, Pass, Slot};

/// Runs of rows, each with the weight that it is multiplied by.
pub(crate) type Runs = Vec<(Slot, Range<usize>)>;

/// Multiplies each run by its weight, as `orient` presents it, into a matrix `width` wide.
fn multiply(
    pass: &Pass,
    x: &Tensor,
    runs: &Runs,
    orient: fn(&Tensor) -> Operand,
    width: usize,
    dtype: DType,
) -> Tensor {
    let on_grid = matches!(dtype, DType::Grid { .. });
    if let ([(slot, _)], false) = (&runs[..], on_grid) {
        return x.plain().times(orient(&pass.weight(*slot)), dtype);
    }
    let mut sums =
        x.device().zeros([x.rows(), width], if on_grid { dtype } else { dtype.compute() });
    for (slot, rows) in runs {
        let out = sums.window_mut(rows.start * width, [rows.len(), width]);
        x.row_range(rows.clone()).plain().add_product_to(
            orient(&pass.weight(*slot)),
            out,
            slot.piece,
        );
    }
    sums.cast(dtype)
}

impl Graph<'_> {
    /// `x` times each run's transposed weight. Exact sums over its rows take `row_piece` at a time.
    pub(super) fn project(&mut self, x: &Var, runs: Runs, dtype: DType, row_piece: usize) -> Var {
        let y =
            multiply(&self.pass, &x.value, &runs, Tensor::transposed, runs[0].0.shape[0], dtype);
        let Var { node, value: x } = x.clone();
        self.record(y, move |back, grad| {
            for (slot, rows) in &runs {
                let [grad, x] = [&grad, &x].map(|matrix| matrix.row_range(rows.clone()));
                grad.transposed().add_product_to(x.plain(), back.gradient(*slot), row_piece);
            }
            back.add(
                node,
                multiply(&back.pass, &grad, &runs, Tensor::plain, x.cols(), back.grad_type(node)),
            );
            Ok(())
        })
    }

    fn project_all(&mut self, module: &str, x: &Var, dtype: DType) -> Var {
        self.project(
            x,
            vec![(self.slot(module), 0..x.value.rows())],
            dtype,
            self.pass.numerics.granule(),
        )
    }

    /// A replicated layer, or a colwise one if `x` has been shared.
    pub(crate) fn linear(&mut self, module: &str, x: &Var) -> Result<Var, Failure> {
        let y = self.project_all(module, x, self.pass.numerics.activations);
        self.tap(module, &y, x.node.shared.then(|| self.slot(module).first))?;
        Ok(y)
    }

    /// A rowwise layer, and the sum of its output over tp.
    pub(crate) fn rowwise(&mut self, module: &str, x: &Var) -> Result<Var, Failure> {
        let partial = Partial(self.project_all(module, x, self.pass.numerics.partial()));
        let y = self.sum(partial)?;
        self.tap(module, &y, None)?;
        Ok(y)
    }

    /// Looks the inputs up. Each tp rank finds those in its part of the vocabulary.
    pub(crate) fn embedding(
        &mut self,
        module: &str,
        pad_token: Option<usize>,
    ) -> Result<Var, Failure> {
        let slot = self.slot(module);
        let inputs = &self.pass.batch.inputs;
        let row = |id: usize| id.checked_sub(slot.first).filter(|&row| row < slot.shape[0]);
        let rows = |skipped: Option<usize>| -> Vec<i64> {
            let found =
                inputs.iter().map(|&id| row(id as usize).filter(|_| Some(id as usize) != skipped));
            found.map(|row| row.map_or(NO_ROW, |row| row as i64)).collect()
        };
        let found = self.pass.weight(slot).gather_rows(&rows(None));
        let trained = rows(pad_token);
        let partial = Partial(self.record(found, move |back, grad| {
            grad.add_rows_to(back.gradient(slot), &trained);
            Ok(())
        }));
        let y = self.sum(partial)?;
        self.tap(module, &y, None)?;
        Ok(y)
    }
}
