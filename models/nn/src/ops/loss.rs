//! Cross-entropy over a vocabulary that tp ranks split.

use parity_kernels::{LOSS_GRID_BITS, Reduce, Tensor};

use crate::graph::{Graph, Var};
use crate::{Across, ActivationLabel, Collective, Exchange, Failure, Rows, Slot};

/// A microbatch's losses, still on the device.
pub struct TokenLosses {
    sums: Tensor,
    counted: Vec<bool>,
}

impl TokenLosses {
    /// The loss of each target that counts.
    pub fn read(&self) -> Result<Vec<f64>, Failure> {
        let unit = 0.5f64.powi(LOSS_GRID_BITS as i32);
        let loss = |&[sum, target]: &[i64; 2]| match sum {
            0 => f64::NAN,
            _ => (sum as f64 * unit).ln() - target as f64 * unit,
        };
        let sums = self.sums.to_i64()?;
        let (pairs, _) = sums.as_chunks::<2>();
        let mut losses = Vec::new();
        for (pair, &is_counted) in pairs.iter().zip(&self.counted) {
            if is_counted {
                losses.push(loss(pair));
            }
        }
        Ok(losses)
    }
}

impl Graph<'_> {
    /// With loss parallelism, forward all-reduces two numbers a token over tp. Without it, forward
    /// all-gathers the logits. The returned value ends the tape, and its gradient is not read.
    pub(crate) fn cross_entropy(
        &mut self,
        logits: &Var,
        head: Slot,
        vocab: usize,
    ) -> Result<(Var, TokenLosses), Failure> {
        let pass = self.pass;
        let columns = Rows { total: vocab, granule: head.piece };
        let gather =
            if pass.loss_parallel { Exchange::Stay } else { Exchange::JoinColumns(columns) };
        let first = if pass.loss_parallel { head.first } else { 0 };
        let Var { node, value: logits } =
            self.exchange(logits, gather, Across::Tensor, ActivationLabel::Logits)?;
        let whole = |reduce: Reduce, x: Tensor| -> Result<Tensor, Failure> {
            if !pass.loss_parallel {
                return Ok(x);
            }
            let label = ActivationLabel::Softmax.name();
            pass.peers.run(Across::Tensor, Collective::AllReduce(reduce), label, x)
        };

        let column = |id: u32| (id as usize).checked_sub(first).unwrap_or(logits.cols()) as i64;
        let targets: Vec<i64> =
            pass.batch.targets.iter().map(|target| target.map_or(-1, column)).collect();
        let targets = logits.device().from_i64(&targets);
        let shifts = whole(Reduce::Max, logits.logit_shifts())?;
        let sums = whole(Reduce::Sum, logits.softmax_sums(&shifts, &targets))?;

        let losses = TokenLosses {
            sums: sums.clone(),
            counted: pass.batch.targets.iter().map(Option::is_some).collect(),
        };
        let end = self.record(sums.clone(), move |back, _| {
            let scale = back.pass.batch.loss_scale;
            back.add(node, logits.cross_entropy_backward(&shifts, &sums, &targets, scale));
            Ok(())
        });
        Ok((end, losses))
    }
}
