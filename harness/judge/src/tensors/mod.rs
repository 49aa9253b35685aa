//! What is asked of whole sets of tensors, and the order in which backward meets them.

mod distance;
mod rows;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use parity_schema::record::Probe;
use parity_spec::{SpecError, Table, TensorSet};
use rayon::prelude::*;

pub(crate) use self::distance::{Distance, DistanceSums, gap_squares, is_bf16, square_sum};
pub(crate) use self::rows::{OffRows, row_width};

/// The upper one of two, and 0 of none.
pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// 0 of none.
pub(crate) fn root_mean_square(values: impl IntoIterator<Item = f64>) -> f64 {
    let squares: Vec<f64> = values.into_iter().map(|value| value * value).collect();
    (squares.iter().sum::<f64>() / squares.len().max(1) as f64).sqrt()
}

/// The mean of values that each come with the norm of their tensor, as if those were one tensor.
pub(crate) fn over_all(values: impl IntoIterator<Item = (f64, f64)>) -> f64 {
    let finite = values.into_iter().filter(|(value, norm)| (value * norm).is_finite());
    let (sum, squares) = finite.fold((0.0, 0.0), |(sum, squares), (value, norm)| {
        (sum + value * norm * norm, squares + norm * norm)
    });
    sum / squares
}

/// The L2 norm of all the tensors together.
pub(crate) fn global_norm(tensors: &TensorSet) -> Result<f64, SpecError> {
    let squares = for_each(tensors.names(), |name| {
        let add = |squares: &mut f64, [values]: [&[f32]; 1]| *squares += square_sum(values);
        let blocks = TensorSet::read_blocks([tensors], name, distance::BLOCK, |_| 0.0, add)?;
        Ok(blocks.into_iter().sum::<f64>())
    })?;
    Ok(squares.iter().fold(0.0, |sum, (_, squares)| sum + squares).sqrt())
}

/// Each name with what `work` makes of it, in their order. Every core takes some.
pub(crate) fn for_each<'a, T: Send>(
    names: impl IntoIterator<Item = &'a str>,
    work: impl Fn(&str) -> Result<T, SpecError> + Sync,
) -> Result<Vec<(&'a str, T)>, SpecError> {
    Vec::from_iter(names).into_par_iter().map(|name| Ok((name, work(name)?))).collect()
}

/// Whether a probe has the scores and choices of every layer of this model that has experts, for
/// `tokens` tokens if that number is known.
pub(crate) fn holds_routing(
    probe: &Probe,
    table: &Table,
    tokens: Option<usize>,
) -> Result<bool, SpecError> {
    let tensors = TensorSet::open(&probe.routing)?;
    let has = |name: String, width: usize| match tensors.shape(&name) {
        Some(&[rows, columns]) => columns == width && tokens.is_none_or(|tokens| rows == tokens),
        _ => false,
    };
    let has_layer = |(layer, block): (usize, &parity_spec::Block)| {
        block.routing.is_none_or(|routing| {
            has(format!("{layer}.scores"), routing.experts)
                && has(format!("{layer}.choices"), routing.per_token)
        })
    };
    Ok(!probe.routing.is_empty() && table.blocks.iter().enumerate().all(has_layer))
}

/// Where a parameter lies in forward, as far as its name tells.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Depth {
    Embedding,
    Block { layer: u64, is_after_attention: bool },
    FinalNorm,
    Head,
}

impl Depth {
    fn guess(name: &str) -> Self {
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        match name.split('.').find_map(|part| part.parse().ok()) {
            Some(layer) => {
                let is_after_attention = has(&["mlp", "feed_forward", "ffn", "post_att"]);
                Self::Block { layer, is_after_attention }
            }
            None if has(&["embed", "wte", "wpe"]) => Self::Embedding,
            None if has(&["norm", "ln_"]) => Self::FinalNorm,
            None => Self::Head,
        }
    }
}

/// Sorts names so that the head comes first and the embedding last. Without a table that lists
/// them, their layer numbers and words decide.
pub(crate) fn sort_backward<T>(items: &mut [T], table: Option<&Table>, name: impl Fn(&T) -> &str) {
    let params = table.map_or(&[][..], |table| &table.params);
    let rows: BTreeMap<&str, usize> =
        params.iter().enumerate().map(|(row, param)| (param.name.as_str(), row)).collect();
    items.sort_by_cached_key(|item| {
        let name = name(item);
        Reverse((rows.get(name).copied(), Depth::guess(name)))
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_names_sort_from_the_head_to_the_embedding() {
        let due = [
            "output.weight",
            "norm.weight",
            "layers.10.mlp.w",
            "layers.10.attn.w",
            "layers.2.mlp.w",
            "tok_embeddings.weight",
        ];
        let mut names = due;
        names.sort_unstable();
        sort_backward(&mut names, None, |name| name);
        assert_eq!(names, due);
    }
}
