//! Ops that treat each token alone.

use parity_kernels::Rotation;

use super::Positions;
use crate::Failure;
use crate::graph::{Graph, Var};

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

    /// Turns the last columns of each head. `x` holds every token, or the residual stream's.
    pub(crate) fn rope(
        &mut self,
        x: &Var,
        positions: &Positions,
        head_dim: usize,
        interleaved: bool,
    ) -> Var {
        let tokens = self.pass.tokens(x.value.rows() < positions.in_sequence.rows());
        let node = x.node;
        let table = positions.angles.clone();
        let positions = positions.in_documents(self.pass.observer.document_starts());
        let positions = positions.row_range(tokens);
        let rotation = Rotation { head_dim, interleaved, inverse: false };
        self.record(x.value.rope(&table, &positions, rotation), move |back, grad| {
            back.add(node, grad.rope(&table, &positions, Rotation { inverse: true, ..rotation }));
            Ok(())
        })
    }

    pub(super) fn swiglu(&mut self, gate: &Var, up: &Var) -> Var {
        let gate = gate.clone();
        let up = up.clone();
        self.record(gate.value.swiglu(&up.value), move |back, grad| {
            let [gate_grad, up_grad] = gate.value.swiglu_backward(&up.value, &grad);
            back.add(gate.node, gate_grad);
            back.add(up.node, up_grad);
            Ok(())
        })
    }

    /// That of the dense feed-forward layer `module`, which is split by its inner columns.
    pub(crate) fn tapped_swiglu(
        &mut self,
        module: &str,
        gate: &Var,
        up: &Var,
    ) -> Result<Var, Failure> {
        let y = self.swiglu(gate, up);
        let first_column = self.slot(&format!("{module}.up_proj")).first;
        self.tap(&format!("{module}.swiglu"), &y, Some(first_column))?;
        Ok(y)
    }
}
