//! How far apart two tensors are, and the order in which backward meets tensors.

use std::cmp::Reverse;

use parity_spec::{SpecError, Table, TensorSet};

/// A candidate's tensor against a baseline's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Distance {
    /// In L2, relative to the baseline. 0 for equal values, and infinite from a zero baseline.
    pub(crate) gap: f64,
    /// The factor that best maps the baseline onto the candidate.
    pub(crate) scale: f64,
    /// The gap that is left after that factor.
    pub(crate) residual: f64,
    pub(crate) norms: [f64; 2],
    /// Whether every element is a bf16 value.
    pub(crate) is_bf16: [bool; 2],
    /// The number of elements that differ, and the first.
    pub(crate) unequal: (usize, usize),
}

fn is_bf16(values: &[f32]) -> bool {
    values.iter().all(|value| value.to_bits() & 0xffff == 0)
}

pub(crate) fn square_sum(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum()
}

impl Distance {
    pub(crate) fn between(baseline: &[f32], candidate: &[f32]) -> Self {
        let pairs = || baseline.iter().zip(candidate).map(|(&b, &c)| (f64::from(b), f64::from(c)));
        let squares = [square_sum(baseline), square_sum(candidate)];
        let scale = pairs().map(|(b, c)| b * c).sum::<f64>() / squares[0];
        let left_by = |scale: f64| {
            let sum: f64 = pairs().map(|(b, c)| (c - scale * b).powi(2)).sum();
            if sum == 0.0 { 0.0 } else { (sum / squares[0]).sqrt() }
        };
        let mut unequal = pairs().enumerate().filter(|(_, (b, c))| b != c).map(|(at, _)| at);
        Self {
            gap: left_by(1.0),
            scale: if squares == [0.0; 2] { 1.0 } else { scale },
            residual: left_by(scale),
            norms: squares.map(f64::sqrt),
            is_bf16: [is_bf16(baseline), is_bf16(candidate)],
            unequal: unequal.next().map_or((0, 0), |first| (1 + unequal.count(), first)),
        }
    }

    /// `None` unless both sets hold `name`, in one shape.
    pub(crate) fn of(
        name: &str,
        [baseline, candidate]: [&TensorSet; 2],
    ) -> Result<Option<Self>, SpecError> {
        if baseline.shape(name).is_none() || baseline.shape(name) != candidate.shape(name) {
            return Ok(None);
        }
        let mut distance =
            Self::between(&baseline.read(name)?.values, &candidate.read(name)?.values);
        // Reading rounds to f32, which must not make unequal f64 values equal.
        if distance.gap == 0.0
            && let Some((b, c)) = baseline.read_f64(name)?.zip(candidate.read_f64(name)?)
        {
            let gap = b.iter().zip(&c).map(|(b, c)| (c - b).powi(2)).sum::<f64>().sqrt();
            if gap > 0.0 {
                distance.gap = gap / distance.norms[0];
                distance.residual = gap / distance.norms[0];
            }
        }
        Ok(Some(distance))
    }
}

/// Sorts names so that the head comes first and the embedding last. Without a table that lists
/// them, their layer numbers and words decide.
pub(crate) fn sort_backward<T>(items: &mut [T], table: Option<&Table>, name: impl Fn(&T) -> &str) {
    let params = table.map_or(&[][..], |table| &table.params);
    let rows: std::collections::BTreeMap<&str, usize> =
        params.iter().enumerate().map(|(row, param)| (param.name.as_str(), row)).collect();
    items.sort_by_cached_key(|item| {
        let name = name(item);
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        let depth = match name.split('.').find_map(|part| part.parse::<u64>().ok()) {
            Some(layer) => (1, layer, u8::from(has(&["mlp", "feed_forward", "ffn", "post_att"]))),
            None if has(&["embed", "wte", "wpe"]) => (0, 0, 0),
            None => (2, 0, u8::from(!has(&["norm", "ln_"]))),
        };
        Reverse((rows.get(name).copied(), depth))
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
