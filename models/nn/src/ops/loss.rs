//! Cross-entropy over a vocabulary that tp ranks split.

use parity_kernels::{LOSS_GRID_BITS, Reduce, Tensor};

use crate::graph::{Graph, Var};
use crate::{Across, Collective, Exchange, Failure, Rows, Slot};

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
        Ok(sums
            .as_chunks()
            .0
            .iter()
            .zip(&self.counted)
            .filter(|(_, counted)| **counted)
            .map(|(sums, _)| loss(sums))
            .collect())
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
        let (gather, first) = if pass.loss_parallel {
            (Exchange::Stay, head.first)
        } else {
            (Exchange::JoinColumns(columns), 0)
        };
        let Var { node, value: logits } =
            self.exchange(logits, gather, Across::Tensor, "logits")?;
        let whole = |reduce, x| match pass.loss_parallel {
            true => pass.peers.run(Across::Tensor, Collective::AllReduce(reduce), "softmax", x),
            false => Ok(x),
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
            back.add(
                node,
                logits.cross_entropy_backward(&shifts, &sums, &targets, back.pass.batch.loss_scale),
            );
            Ok(())
        });
        Ok((end, losses))
    }
}
