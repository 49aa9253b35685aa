//! Ops that treat each token alone.

use parity_kernels::{Rotation, Tensor};

use crate::graph::{Graph, Var};
use crate::{ActivationLabel, Failure};

/// RoPE's angles, and the position of each of the microbatch's tokens.
pub(crate) struct Rotary {
    /// `[seq_len, width]`: cosines, then sines.
    pub(crate) table: Tensor,
    pub(crate) positions: Tensor,
}

impl Graph<'_> {
    pub(crate) fn add(&mut self, a: &Var, b: &Var) -> Var {
        let nodes = [a.node, b.node];
        self.record(a.value.plus(&b.value), move |back, grad| {
            for node in nodes {
                back.add(node, grad.clone());
            }
            Ok(())
        })
    }

    pub(crate) fn rms_norm(&mut self, module: &str, x: &Var, eps: f64) -> Result<Var, Failure> {
        let slot = self.slot(module);
        let Var { node, value: x } = x.clone();
        let y = self.record(x.rms_norm(&self.pass.weight(slot), eps), move |back, grad| {
            let [x_grad, terms] = x.rms_norm_backward(&back.pass.weight(slot), eps, &grad);
            // As a product with ones, this sum over tokens has the pieces that every other has.
            let ones = x.device().from_f64(&vec![1.0; x.rows()], [1, x.rows()], terms.dtype());
            let piece = back.pass.numerics.granule();
            ones.plain().add_product_to(terms.plain(), back.gradient(slot), piece);
            back.add(node, x_grad);
            Ok(())
        });
        self.tap(module, &y, None)?;
        Ok(y)
    }

    /// Turns the last columns of each head. `x` holds every token, or the residual stream's.
    pub(crate) fn rope(
        &mut self,
        x: &Var,
        rotary: &Rotary,
        head_dim: usize,
        interleaved: bool,
    ) -> Var {
        let tokens = self.pass.tokens(x.value.rows() < rotary.positions.rows());
        let node = x.node;
        let table = rotary.table.clone();
        let positions = rotary.positions.row_range(tokens);
        let rotation = Rotation { head_dim, interleaved, inverse: false };
        self.record(x.value.rope(&table, &positions, rotation), move |back, grad| {
            back.add(node, grad.rope(&table, &positions, Rotation { inverse: true, ..rotation }));
            Ok(())
        })
    }

    pub(crate) fn swiglu(&mut self, gate: &Var, up: &Var) -> Var {
        let gate = gate.clone();
        let up = up.clone();
        self.record(gate.value.swiglu(&up.value), move |back, grad| {
            let [gate_grad, up_grad] = gate.value.swiglu_backward(&up.value, &grad);
            back.add(gate.node, gate_grad);
            back.add(up.node, up_grad);
            Ok(())
        })
    }

    /// A SwiGLU feed-forward layer, split by its inner columns.
    pub(crate) fn feed_forward(&mut self, module: &str, x: &Var) -> Result<Var, Failure> {
        let x = self.share(x, ActivationLabel::Mlp)?;
        let gate = self.linear(&format!("{module}.gate_proj"), &x)?;
        let up = self.linear(&format!("{module}.up_proj"), &x)?;
        let inner = self.swiglu(&gate, &up);
        let first_column = self.slot(&format!("{module}.up_proj")).first;
        self.tap(&format!("{module}.swiglu"), &inner, Some(first_column))?;
        self.rowwise(&format!("{module}.down_proj"), &inner)
    }
}
