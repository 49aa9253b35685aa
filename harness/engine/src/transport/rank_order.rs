//! What each collective means, given every member's tensor. Sums go in rank order, and round to
//! the tensor's type at each addition, as a ring does.

use parity_kernels::{Reduce, Tensor};
use parity_nn::Collective;

use super::CallSignature;

/// One member's input to a collective.
pub(super) struct Contribution {
    pub(super) tensor: Tensor,
    /// For an all-to-all, its rows for each member.
    pub(super) sent: Vec<usize>,
}

impl Contribution {
    pub(super) fn new(signature: &CallSignature, tensor: Tensor) -> Self {
        Self { tensor, sent: signature.sent() }
    }
}

/// The output of member `index`.
pub(super) fn output(
    collective: &Collective,
    contributions: &[Contribution],
    index: usize,
    run: usize,
) -> Tensor {
    let tensors = || contributions.iter().map(|contribution| contribution.tensor.clone());
    let combined = |terms: Vec<Tensor>, reduce| {
        let fold = |terms: &[Tensor]| {
            terms[1..].iter().fold(terms[0].clone(), |all, one| all.combine(one, reduce))
        };
        fold(&terms.chunks(run).map(fold).collect::<Vec<_>>())
    };
    match *collective {
        Collective::AllReduce(reduce) => combined(tensors().collect(), reduce),
        Collective::AllGather => Tensor::join_rows(&tensors().collect::<Vec<_>>()),
        Collective::ReduceScatter => {
            let rows = contributions[0].tensor.rows() / contributions.len();
            let own = tensors().map(|tensor| tensor.row_range(index * rows..(index + 1) * rows));
            combined(own.collect(), Reduce::Sum)
        }
        Collective::AllToAll { .. } => {
            let for_me = |Contribution { tensor, sent }: &Contribution| {
                let start: usize = sent[..index].iter().sum();
                tensor.row_range(start..start + sent[index])
            };
            Tensor::join_rows(&contributions.iter().map(for_me).collect::<Vec<_>>())
        }
        Collective::Broadcast { root } => contributions[root].tensor.clone(),
    }
}
