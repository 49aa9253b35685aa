//! How far apart two tensors are, and the order in which backward meets tensors.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use parity_schema::record::Probe;
use parity_spec::{SpecError, Table, TensorSet};
use rayon::prelude::*;

/// The bits of an fp32 value that bf16 does not have.
const BELOW_BF16: u32 = 0xffff;

/// A candidate's tensor against a baseline's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Distance {
    /// In L2, relative to the baseline. 0 for equal values, and infinite from a zero baseline.
    pub(crate) gap: f64,
    /// The factor that best maps the baseline onto the candidate.
    pub(crate) scale: f64,
    /// The gap that is left after that factor.
    pub(crate) residual: f64,
    pub(crate) baseline: Summary,
    pub(crate) candidate: Summary,
    /// The index of the element that differs, if just one does.
    pub(crate) only_difference: Option<usize>,
}

/// One tensor alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    pub(crate) norm: f64,
    /// Whether every element is a bf16 value.
    pub(crate) is_bf16: bool,
}

fn is_bf16(values: &[f32]) -> bool {
    values.iter().all(|value| value.to_bits() & BELOW_BF16 == 0)
}

pub(crate) fn square_sum(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum()
}

/// The L2 norm of their difference.
pub(crate) fn absolute_gap(one: &[f32], other: &[f32]) -> f64 {
    let gaps = one.iter().zip(other).map(|(&a, &b)| f64::from(a) - f64::from(b));
    gaps.map(|gap| gap * gap).sum::<f64>().sqrt()
}

/// The upper one of two, and 0 of none.
pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// The L2 norm of all the tensors together.
pub(crate) fn global_norm(tensors: &TensorSet) -> Result<f64, SpecError> {
    let squares = for_each(tensors.names(), |name| Ok(square_sum(&tensors.read(name)?.values)))?;
    Ok(squares.iter().fold(0.0, |sum, (_, square)| sum + square).sqrt())
}

/// Each name with what `work` makes of it, in their order. Every core takes some.
pub(crate) fn for_each<'a, T: Send>(
    names: impl IntoIterator<Item = &'a str>,
    work: impl Fn(&str) -> Result<T, SpecError> + Sync,
) -> Result<Vec<(&'a str, T)>, SpecError> {
    Vec::from_iter(names).into_par_iter().map(|name| Ok((name, work(name)?))).collect()
}

impl Distance {
    pub(crate) fn between(baseline: &[f32], candidate: &[f32]) -> Self {
        let pairs = || baseline.iter().zip(candidate).map(|(&b, &c)| (f64::from(b), f64::from(c)));
        let baseline_squares = square_sum(baseline);
        let candidate_squares = square_sum(candidate);
        let scale = pairs().map(|(b, c)| b * c).sum::<f64>() / baseline_squares;
        let left_by = |scale: f64| {
            let sum: f64 = pairs().map(|(b, c)| (c - scale * b).powi(2)).sum();
            if sum == 0.0 { 0.0 } else { (sum / baseline_squares).sqrt() }
        };
        let are_zero = baseline_squares == 0.0 && candidate_squares == 0.0;
        let mut unequal = pairs().enumerate().filter(|(_, (b, c))| b != c).map(|(index, _)| index);
        let first_difference = unequal.next();
        Self {
            gap: left_by(1.0),
            scale: if are_zero { 1.0 } else { scale },
            residual: left_by(scale),
            baseline: Summary { norm: baseline_squares.sqrt(), is_bf16: is_bf16(baseline) },
            candidate: Summary { norm: candidate_squares.sqrt(), is_bf16: is_bf16(candidate) },
            only_difference: if unequal.next().is_none() { first_difference } else { None },
        }
    }

    /// `None` unless both sets hold `name`, in one shape.
    pub(crate) fn of(
        name: &str,
        baseline: &TensorSet,
        candidate: &TensorSet,
    ) -> Result<Option<Self>, SpecError> {
        if baseline.shape(name).is_none() || baseline.shape(name) != candidate.shape(name) {
            return Ok(None);
        }
        let mut distance =
            Self::between(&baseline.read(name)?.values, &candidate.read(name)?.values);
        // Reading rounds to f32, which must not make unequal f64 values equal.
        if distance.gap == 0.0
            && let Some(due) = baseline.read_f64(name)?
            && let Some(seen) = candidate.read_f64(name)?
        {
            let gap = due.iter().zip(&seen).map(|(b, c)| (c - b).powi(2)).sum::<f64>().sqrt();
            if gap > 0.0 {
                distance.gap = gap / distance.baseline.norm;
                distance.residual = distance.gap;
            }
        }
        Ok(Some(distance))
    }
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
