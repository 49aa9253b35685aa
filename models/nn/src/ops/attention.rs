//! Causal attention, over keys and values that context-parallel ranks gather.

use parity_kernels::Attention;

use super::Positions;
use super::rows::inverse;
use crate::graph::{Graph, Var};
use crate::{Across, ActivationLabel, Exchange, Failure, Place, Rows, context_positions};

impl Graph<'_> {
    /// Forward all-gathers over cp, and backward reduce-scatters.
    fn whole_sequences(&mut self, x: &Var, label: ActivationLabel) -> Result<Var, Failure> {
        let size = self.pass.peers.place(Across::Context).size;
        let sequences = self.pass.batch.sequences;
        let rows = Rows { total: size * x.value.rows(), granule: 1 };
        let gathered = self.share_by(x, Exchange::GatherToShare(rows), Across::Context, label)?;

        let seq_len = rows.total / sequences;
        let mut destinations = Vec::with_capacity(rows.total);
        for index in 0..size {
            let positions = context_positions(seq_len, Place { index, size });
            for sequence in 0..sequences {
                let start = sequence * seq_len;
                destinations.extend(positions.iter().map(|position| (start + position) as i64));
            }
        }
        Ok(self.permute(&gathered, &inverse(&destinations)))
    }

    /// Each input is `[tokens, heads * width]`, for this rank's heads and positions.
    pub(crate) fn attention(
        &mut self,
        [queries, keys, values]: [&Var; 3],
        key_dim: usize,
        scale: f64,
        positions: &Positions,
        window: Option<usize>,
    ) -> Result<Var, Failure> {
        let sequences = self.pass.batch.sequences;
        let attention = Attention {
            sequences,
            heads: queries.value.cols() / key_dim,
            kv_heads: keys.value.cols() / key_dim,
            scale,
            positions: positions.in_sequence.row_range(0..queries.value.rows() / sequences),
        };
        let first_keys = positions.first_keys(self.pass.observer.attention_starts(), window);
        let attention = attention.within(first_keys);
        let inputs = [
            queries.clone(),
            self.whole_sequences(keys, ActivationLabel::Keys)?,
            self.whole_sequences(values, ActivationLabel::Values)?,
        ];
        let saved = attention.forward(inputs.each_ref().map(|var| &var.value));
        let y = self.record(saved[0].clone(), move |back, grad| {
            let qkv = inputs.each_ref().map(|var| &var.value);
            let numerics = back.pass.numerics;
            let grads = attention.backward(
                qkv,
                saved.each_ref(),
                &grad,
                numerics.accumulator(),
                numerics.granule(),
            );
            for (var, grad) in inputs.iter().zip(grads) {
                back.add(var.node, grad);
            }
            Ok(())
        });
        let first_column = self.pass.peers.place(Across::Tensor).index * y.value.cols();
        self.tap("self_attn.softmax", &y, Some(first_column))?;
        Ok(y)
    }
}
