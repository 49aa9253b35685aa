//! A model's parameters and their placements: all that the engine and the judge know of it.

use std::ops::Range;

use crate::Routing;

/// The longest piece of a sum over columns under exact arithmetic.
const MAX_PIECE: usize = 64;

/// How tensor parallelism places a parameter. A weight is `[outputs, inputs]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Whole on every rank, and applied to the residual stream's tokens.
    Replicated,
    /// Whole on every rank, and applied to the tokens that the rank routes to experts.
    Router,
    /// Outputs are split, in whole groups of `heads` if there are any.
    Colwise {
        /// How many heads, or groups that share a key head, the outputs hold.
        heads: Option<usize>,
    },
    /// Inputs are split likewise, so the output is a partial sum.
    Rowwise {
        /// How many heads, or groups that share a key head, the inputs hold.
        heads: Option<usize>,
    },
    /// Whole on every rank, and never given a gradient.
    Buffer,
    /// Whole on every rank, and applied to that rank's heads, so its gradient is a partial sum.
    PerHead,
}

/// Where in the model a parameter is used, which decides its pipeline stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    /// The token lookup, before the first block.
    Embedding,
    /// The transformer block with this index, from 0.
    Block(usize),
    /// The final norm and the output projection.
    Head,
    /// The embedding, which the head uses too.
    Tied,
}

/// How a seed checkpoint fills a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Init {
    /// About normal, with mean 0 and the config's `initializer_range` as its deviation.
    Normal,
    /// All ones, as a norm's weight starts.
    Ones,
    /// A small bias, so that a preset exercises it.
    Bias,
}

/// One tensor of a model, described without its values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Param {
    /// Its key in a Hugging Face checkpoint.
    pub name: String,
    /// Of the whole tensor, before any sharding.
    pub shape: Vec<usize>,
    /// How tensor parallelism splits it, if at all.
    pub placement: Placement,
    /// The part of the model that uses it.
    pub site: Site,
    /// The index of the routed expert that it belongs to. A shared expert has none.
    pub expert: Option<usize>,
    /// How its first values are drawn.
    pub init: Init,
}

impl Param {
    /// The number of values in the whole tensor.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The shape as a matrix. A vector is one row.
    pub fn matrix(&self) -> [usize; 2] {
        let cols = self.shape[self.shape.len() - 1];
        [self.elements() / cols, cols]
    }

    /// The matrix axis that tensor parallelism splits.
    pub fn split_axis(&self) -> Option<usize> {
        match self.placement {
            // The outputs of a bias, which is one row, are its columns.
            Placement::Colwise { .. } if self.shape.len() == 1 => Some(1),
            Placement::Colwise { .. } => Some(0),
            Placement::Rowwise { .. } => Some(1),
            Placement::Replicated | Placement::Router | Placement::Buffer | Placement::PerHead => {
                None
            }
        }
    }

    /// The piece of exact sums along the split axis, where every tp degree divides `tp`.
    pub fn piece(&self, tp: usize) -> usize {
        let size = self.matrix()[self.split_axis().unwrap_or(0)];
        match self.placement {
            Placement::Colwise { heads: Some(_) } | Placement::Rowwise { heads: Some(_) } => {
                largest_divisor(size / tp, MAX_PIECE)
            }
            _ => 1 << (size / tp).clamp(1, MAX_PIECE).ilog2(),
        }
    }
}

/// What a block exchanges beyond what its placements imply.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    /// The activations that feed colwise layers, experts aside. Each owes its gradient's sum.
    pub colwise_inputs: Vec<&'static str>,
    /// How tokens choose experts; `None` in a dense block.
    pub routing: Option<Routing>,
}

/// Parameters come in forward order.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    /// Every tensor of a checkpoint, buffers included.
    pub params: Vec<Param>,
    /// One for each layer, in order.
    pub blocks: Vec<Block>,
}

impl Table {
    /// The parameters that get gradients: all but the buffers.
    pub fn trained(&self) -> impl DoubleEndedIterator<Item = &Param> {
        self.params.iter().filter(|param| param.placement != Placement::Buffer)
    }

    /// The number of values in the model, buffers included.
    pub fn elements(&self) -> usize {
        self.params.iter().map(Param::elements).sum()
    }

    /// The number that tp must divide: the fewest groups of heads that any weight has.
    pub fn head_groups(&self) -> Option<usize> {
        let heads = self.params.iter().filter_map(|param| match param.placement {
            Placement::Colwise { heads } | Placement::Rowwise { heads } => heads,
            _ => None,
        });
        heads.min()
    }

    /// The rule that the blocks with experts share; `None` for a dense model.
    pub fn routing(&self) -> Option<Routing> {
        self.blocks.iter().find_map(|block| block.routing)
    }
}

/// Adds parameters to a table, under the current prefix and site.
pub(crate) struct TableBuilder<'a> {
    pub(crate) params: &'a mut Vec<Param>,
    pub(crate) prefix: String,
    pub(crate) site: Site,
}

impl TableBuilder<'_> {
    pub(crate) fn add(&mut self, name: &str, shape: &[usize], placement: Placement) -> &mut Param {
        let init = match placement {
            Placement::Buffer => Init::Bias,
            _ if shape.len() == 1 => Init::Ones,
            _ => Init::Normal,
        };
        let name = format!("{}{name}", self.prefix);
        let shape = shape.to_vec();
        let site = self.site;
        self.params.push_mut(Param { name, shape, placement, site, expert: None, init })
    }
}

/// Part `index` of `0..size`, cut into `parts` at multiples of `granule`, as evenly as can be.
pub fn split(size: usize, parts: usize, index: usize, granule: usize) -> Range<usize> {
    let granules = size.div_ceil(granule);
    let edge = |index: usize| {
        (granule * (index * (granules / parts) + index.min(granules % parts))).min(size)
    };
    edge(index)..edge(index + 1)
}

/// The largest divisor of `number` that is at most `limit`.
pub fn largest_divisor(number: usize, limit: usize) -> usize {
    (1..=limit.min(number)).rev().find(|&divisor| number.is_multiple_of(divisor)).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn parts_tile_the_whole_at_granules(size in 0..200usize, parts in 1..9usize, granule in 1..40usize) {
            let mut end = 0;
            for index in 0..parts {
                let part = split(size, parts, index, granule);
                prop_assert_eq!(part.start, end);
                prop_assert!(part.is_empty() || part.start.is_multiple_of(granule));
                prop_assert!(part.len() <= split(size, parts, 0, granule).len());
                end = part.end;
            }
            prop_assert_eq!(end, size);
        }
    }
}
