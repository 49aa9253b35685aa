//! The tokens that a rank takes through the model at once.

use crate::Place;

/// One row for each token: a sequence after another, each at this rank's positions.
#[derive(Clone, Debug, PartialEq)]
pub struct Microbatch {
    /// How many sequences the rows come from. Each has as many rows.
    pub sequences: usize,
    /// The id in the vocabulary of each token.
    pub inputs: Vec<u32>,
    /// `None` where a target does not count.
    pub targets: Vec<Option<u32>>,
    /// What each token's loss is multiplied by.
    pub loss_scale: f64,
}

/// The positions that a context-parallel rank holds: one chunk from the head of the sequence and
/// one from its tail, so that every rank has the same amount of causal attention to do.
pub fn context_positions(seq_len: usize, Place { index, size }: Place) -> Vec<usize> {
    let chunk = |chunk: usize| seq_len * chunk / (2 * size)..seq_len * (chunk + 1) / (2 * size);
    chunk(index).chain(chunk(2 * size - 1 - index)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_holds_a_head_and_a_tail() {
        assert_eq!(context_positions(8, Place { index: 0, size: 2 }), [0, 1, 6, 7]);
        assert_eq!(context_positions(8, Place { index: 1, size: 2 }), [2, 3, 4, 5]);
        assert_eq!(context_positions(3, Place { index: 0, size: 1 }), [0, 1, 2]);
    }
}
