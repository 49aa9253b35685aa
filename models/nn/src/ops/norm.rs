//! RMSNorm, of each token or of each of its heads.

use parity_kernels::Tensor;

use crate::graph::{Graph, Var};
use crate::{Across, Failure};

/// The rows of `[tokens * heads, width]`, with each head's tokens together.
fn head_by_head(terms: &Tensor, heads: usize) -> Tensor {
    if heads == 1 {
        return terms.clone();
    }
    let tokens_of = |head| (head..terms.rows()).step_by(heads).map(|row| row as i64);
    terms.gather_rows(&Vec::from_iter((0..heads).flat_map(tokens_of)))
}

impl Graph<'_> {
    /// Normalises each run of columns that is as wide as the weight.
    fn normalise(&mut self, module: &str, x: &Var, eps: f64) -> Var {
        let slot = self.slot(module);
        let node = x.node;
        let heads = x.value.cols() / slot.shape[1];
        let x = x.value.reshape([x.value.rows() * heads, slot.shape[1]]);
        let y = x.rms_norm(&self.pass.weight(slot), eps).reshape(node.shape);
        self.record(y, move |back, grad| {
            let weight = back.pass.weight(slot);
            let [x_grad, terms] = x.rms_norm_backward(&weight, eps, &grad.reshape(x.shape()));
            // An exact sum's piece may hold no two heads, which tp could part.
            back.add_over_tokens(slot, &head_by_head(&terms, heads));
            back.add(node, x_grad.reshape(node.shape));
            Ok(())
        })
    }

    pub(crate) fn rms_norm(&mut self, module: &str, x: &Var, eps: f64) -> Result<Var, Failure> {
        let y = self.normalise(module, x, eps);
        self.tap(module, &y, None)?;
        Ok(y)
    }

    /// `x` holds this rank's heads, so the weight's gradient is a partial sum over tp.
    pub(crate) fn head_norm(&mut self, module: &str, x: &Var, eps: f64) -> Result<Var, Failure> {
        let y = self.normalise(module, x, eps);
        let first_column = self.pass.peers.place(Across::Tensor).index * y.value.cols();
        self.tap(module, &y, Some(first_column))?;
        Ok(y)
    }
}
