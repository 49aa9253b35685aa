//! How an arm's loss is put together at one step: the weight of each token, and its other terms.

use std::collections::BTreeMap;

use parity_schema::record::ArmRecord;
use parity_schema::recording::Microbatch;

use crate::attached::recorded;
use crate::checks::activations::LOG_SOFTMAX;
use crate::format::Format;
use crate::tensors::root_mean_square;

/// Weights that agree to this share are equal but for rounding.
const EQUAL: f64 = 0.01;
/// A loss is rounded so many times on its way from its tokens, and a long sum loses this much.
const ROUNDINGS: f64 = 4.0;
const SUMMING_ERROR: f64 = 1e-5;

/// One arm's backward passes at one step.
pub(super) struct Passes<'a> {
    pub(super) arm: &'a ArmRecord,
    /// Whether a pass with no cross-entropy was left out, so that the rest are not all of the loss.
    pub(super) is_partial: bool,
    /// Never empty, and each has targets.
    each: Vec<Microbatch>,
}

impl<'a> Passes<'a> {
    pub(super) fn of(arm: &'a ArmRecord, step: i64) -> Option<Self> {
        let traced = recorded(arm, step).map(|recorded| &recorded.microbatches);
        let mut each = arm.observed.microbatches.get(&step).or(traced)?.clone();
        let is_partial = each.iter().any(|pass| pass.targets == 0);
        each.retain(|pass| pass.targets > 0);
        (!each.is_empty()).then_some(Self { arm, is_partial, each })
    }

    fn sum(&self, part: impl Fn(&Microbatch) -> f64) -> f64 {
        self.each.iter().map(part).sum()
    }

    pub(super) fn targets(&self) -> f64 {
        self.sum(|pass| pass.targets as f64)
    }

    fn ranks(&self) -> usize {
        self.by_rank().len()
    }

    /// How many ranks saw the same rows, and so count once.
    pub(super) fn copies(&self) -> usize {
        self.arm.observed.ranks.unwrap_or(1).div_ceil(self.ranks())
    }

    /// How much the tokens' weights vary, relative to their mean.
    pub(super) fn spread(&self) -> f64 {
        let mean = self.sum(|pass| pass.weights) / self.targets();
        let squares =
            |pass: &Microbatch| pass.weight_squares.max(pass.weights.powi(2) / pass.targets as f64);
        (self.sum(squares) / self.targets() / mean.powi(2) - 1.0).max(0.0).sqrt()
    }

    /// Each rank's targets and weights, as if it made one pass.
    fn by_rank(&self) -> Vec<Microbatch> {
        let mut ranks: BTreeMap<usize, Microbatch> = BTreeMap::new();
        for pass in &self.each {
            let sum = ranks.entry(pass.rank).or_default();
            sum.targets += pass.targets;
            sum.weights += pass.weights;
        }
        ranks.into_values().collect()
    }

    /// The parts of the batch that weigh alike though their targets differ in number, by name.
    pub(super) fn equal_parts(&self) -> Option<(&'static str, Vec<Microbatch>)> {
        let are_equal = |parts: &[Microbatch]| {
            let mean = self.sum(|pass| pass.weights) / parts.len() as f64;
            root_mean_square(parts.iter().map(|part| part.weights / mean - 1.0)) < EQUAL
                && parts.iter().any(|part| part.targets != parts[0].targets)
        };
        let microbatches =
            (self.each.len() > self.ranks()).then(|| ("microbatches", self.each.clone()));
        let mut readings = microbatches.into_iter().chain([("ranks", self.by_rank())]);
        readings.find(|(_, parts)| are_equal(parts))
    }

    /// What the summed cross-entropy is divided by. A framework may divide by its ranks or its
    /// microbatches later, so the reading that is nearest to the number of targets is taken.
    pub(super) fn divisor(&self) -> f64 {
        let own = self.targets() / self.sum(|pass| pass.weights);
        let later = [1, self.ranks(), self.each.len() / self.ranks(), self.each.len()];
        let miss = |divisor: &f64| (divisor / self.targets()).ln().abs();
        let readings = later.into_iter().map(|count| own * count as f64);
        readings.min_by(|one, other| miss(one).total_cmp(&miss(other))).unwrap_or(own)
    }

    /// The loss's other terms, as a share of its cross-entropy.
    pub(super) fn other_terms(&self) -> f64 {
        self.sum(|pass| pass.loss) / self.sum(|pass| pass.cross_entropy) - 1.0
    }

    /// How much of that share, or of the spread, may be rounding.
    pub(super) fn rounding(&self) -> f64 {
        let ops = self.arm.observed.recording.iter().flat_map(|recording| &recording.ops);
        let formats = ops.filter(|it| it.op == LOG_SOFTMAX).map(|it| Format::of_dtype(&it.dtype));
        let format = formats.fold(Format::seen(self.arm, |dtypes| &dtypes.loss), Format::max);
        ROUNDINGS * format.row().epsilon + SUMMING_ERROR
    }
}
