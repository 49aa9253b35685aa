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
    if !on_grid && let [(slot, _)] = &runs[..] {
        return x.plain().times(orient(&pass.weight(*slot)), dtype);
    }
    let sum_type = if on_grid { dtype } else { dtype.compute() };
    let mut sums = x.device().zeros([x.rows(), width], sum_type);
    for (slot, rows) in runs {
        let out = sums.window_mut(rows.start * width, [rows.len(), width]);
        let weight = pass.weight(*slot);
        x.row_range(rows.clone()).plain().add_product_to(orient(&weight), out, slot.piece);
    }
    sums.cast(dtype)
}

impl Graph<'_> {
    /// `x` times each run's transposed weight. Exact sums over its rows take `row_piece` at a time.
    pub(super) fn project(&mut self, x: &Var, runs: Runs, dtype: DType, row_piece: usize) -> Var {
        let (first_slot, _) = &runs[0];
        let width = first_slot.shape[0];
        let y = multiply(&self.pass, &x.value, &runs, Tensor::transposed, width, dtype);
        let Var { node, value: x } = x.clone();
        self.record(y, move |back, grad| {
            for (slot, rows) in &runs {
                let grad = grad.row_range(rows.clone());
                let x = x.row_range(rows.clone());
                grad.transposed().add_product_to(x.plain(), back.gradient(*slot), row_piece);
            }
            let grad_type = back.grad_type(node);
            let x_grad = multiply(&back.pass, &grad, &runs, Tensor::plain, x.cols(), grad_type);
            back.add(node, x_grad);
            Ok(())
        })
    }

    fn project_all(&mut self, module: &str, x: &Var, dtype: DType) -> Var {
        let runs = vec![(self.slot(module), 0..x.value.rows())];
        self.project(x, runs, dtype, self.pass.numerics.granule())
    }

    /// Adds the module's bias, if it has one.
    fn add_bias(&mut self, module: &str, x: Var) -> Var {
        let Some(slot) = self.bias_slot(module) else { return x };
        let node = x.node;
        let for_each_token = self.pass.weight(slot).gather_rows(&vec![0; x.value.rows()]);
        self.record(x.value.plus(&for_each_token), move |back, grad| {
            back.add_over_tokens(slot, &grad);
            back.add(node, grad);
            Ok(())
        })
    }

    /// A replicated layer, or a colwise one if `x` has been shared.
    pub(crate) fn linear(&mut self, module: &str, x: &Var) -> Result<Var, Failure> {
        let y = self.project_all(module, x, self.pass.numerics.activations);
        let y = self.add_bias(module, y);
        self.tap(module, &y, x.node.shared.then(|| self.slot(module).first))?;
        Ok(y)
    }

    /// A rowwise layer, and the sum of its output over tp.
    pub(crate) fn rowwise(&mut self, module: &str, x: &Var) -> Result<Var, Failure> {
        let partial = Partial(self.project_all(module, x, self.pass.numerics.partial()));
        let y = self.sum(partial)?;
        let y = self.add_bias(module, y);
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
        let row = |id: u32| match (id as usize).checked_sub(slot.first) {
            Some(row) if row < slot.shape[0] => row as i64,
            _ => NO_ROW,
        };
        let trained_row = |id: u32| if Some(id as usize) == pad_token { NO_ROW } else { row(id) };
        let rows: Vec<i64> = inputs.iter().map(|&id| row(id)).collect();
        let trained: Vec<i64> = inputs.iter().map(|&id| trained_row(id)).collect();
        let found = self.pass.weight(slot).gather_rows(&rows);
        let partial = Partial(self.record(found, move |back, grad| {
            grad.add_rows_to(back.gradient(slot), &trained);
            Ok(())
        }));
        let y = self.sum(partial)?;
        self.tap(module, &y, None)?;
        Ok(y)
    }
}
