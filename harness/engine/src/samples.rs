//! Some tokens' activations at a probe, in the form that the Python package gives a trainer's.

use std::collections::BTreeMap;
use std::path::Path;

use parity_nn::{Failure, Tap};
use parity_spec::sampling::{Key, MOST_CHANNELS, folded};
use parity_spec::{HostTensor, SpecError, write_tensors};
use serde::{Deserialize, Serialize};

use crate::losses::Losses;
use crate::report::OpOrder;

/// Those with the lowest keys are kept. A trainer keeps more, and so has these too.
const MOST_TOKENS: usize = 32;
/// Each op whose output no module of a checkpoint has, and the module that it is the input of.
const INNER_OPS: [(&str, &str); 2] = [(".softmax", ".o_proj"), (".swiglu", ".down_proj")];
/// The site of each token's loss.
const LOSS: &str = "loss|1|0|";

/// Sorts by its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Token {
    key: Key,
    /// In the global batch, where two sequences may be equal.
    index: usize,
}

impl Token {
    /// `document` is the digest of its document's inputs.
    pub(crate) fn new(index: usize, document: u64, position: usize) -> Self {
        Self { key: Key::of_token(document, position), index }
    }
}

/// One rank's columns of some tokens, at one op. Its values travel beside it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Excerpt {
    order: OpOrder,
    op: String,
    is_gradient: bool,
    /// One past its last column.
    width: usize,
    tokens: Vec<Token>,
}

impl Excerpt {
    /// `token` names one by its place in the microbatch. Each gets [`MOST_CHANNELS`] values.
    pub(crate) fn of(
        tap: &Tap,
        token: impl Fn(usize) -> Token,
    ) -> Result<(Self, Vec<f32>), Failure> {
        let rows = 0..tap.tensor.rows();
        let mut lowest = Vec::from_iter(rows.map(|row| (token(tap.first_token + row), row as i64)));
        lowest.sort_unstable();
        lowest.truncate(MOST_TOKENS);
        let (tokens, rows): (Vec<Token>, Vec<i64>) = lowest.into_iter().unzip();

        let width = tap.first_column + tap.tensor.cols();
        let values = tap.tensor.gather_rows(&rows).to_f32()?;
        let rows = values.chunks(tap.tensor.cols().max(1));
        let mut values = Vec::from_iter(rows.flat_map(|row| folded(row, tap.first_column)));
        values.resize(tokens.len() * MOST_CHANNELS, 0.0);
        let order = OpOrder::of(tap);
        let op = tap.op.to_owned();
        Ok((Self { order, op, is_gradient: tap.gradient, width, tokens }, values))
    }
}

/// One op's output or gradient, from all the ranks.
struct Site {
    op: String,
    is_gradient: bool,
    width: usize,
    rows: BTreeMap<Token, [f32; MOST_CHANNELS]>,
}

impl Site {
    /// `None` for one that no trainer has.
    fn name(&self) -> Option<String> {
        let next_module =
            |(op, next): &(&str, &str)| Some(format!("{}{next}", self.op.strip_suffix(op)?));
        let (kind, module) = match (INNER_OPS.iter().find_map(next_module), self.is_gradient) {
            (Some(_), true) => return None,
            (Some(next), false) => ("input", next),
            (None, true) => ("gradient", self.op.clone()),
            (None, false) => ("output", self.op.clone()),
        };
        Some(format!("{kind}|{}|0|{module}", self.width))
    }

    fn table(&self) -> HostTensor {
        let channels = self.width.min(MOST_CHANNELS);
        let mut values = Vec::new();
        for (token, row) in &self.rows {
            values.extend(token.key.columns());
            values.extend_from_slice(&row[..channels]);
        }
        HostTensor { shape: vec![self.rows.len(), 2 + channels], values }
    }
}

/// Of one step, in the order of execution.
#[derive(Default)]
pub(crate) struct Samples(BTreeMap<OpOrder, Site>);

impl Samples {
    pub(crate) fn add(&mut self, excerpt: Excerpt, values: &[f32]) {
        let Excerpt { order, op, is_gradient, width, tokens } = excerpt;
        let empty = Site { op, is_gradient, width, rows: BTreeMap::new() };
        let site = self.0.entry(order).or_insert(empty);
        site.width = site.width.max(width);
        for (token, part) in tokens.into_iter().zip(values.chunks(MOST_CHANNELS)) {
            let sums = site.rows.entry(token).or_insert([0.0; MOST_CHANNELS]);
            sums.iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
        }
        while site.rows.len() > MOST_TOKENS {
            site.rows.pop_last();
        }
    }

    /// As rank 0's, since a row has columns from several.
    pub(crate) fn write(&self, losses: &Losses, path: &Path) -> Result<(), SpecError> {
        let named = |(order, site): (usize, &Site)| {
            Some((format!("0|{order}|{}", site.name()?), site.table()))
        };
        let mut tables = Vec::from_iter(self.0.values().enumerate().filter_map(named));
        tables.push((format!("0|{}|{LOSS}", self.0.len()), loss_table(&losses.by_token())));
        write_tensors(path, &tables)
    }
}

fn loss_table(losses: &BTreeMap<Token, f32>) -> HostTensor {
    let mut values = Vec::new();
    for (token, &loss) in losses {
        values.extend(token.key.columns());
        values.push(loss);
    }
    HostTensor { shape: vec![losses.len(), 3], values }
}
