//! Causes that show in how a loss is put together: the weight of each token, and its other terms.

use std::collections::BTreeMap;

use parity_schema::record::ArmRecord;
use parity_schema::recording::Microbatch;
use parity_schema::result::{Check, TensorGap};

use crate::attached::recorded;
use crate::case::{Case, Side};
use crate::checks::activations::LOG_SOFTMAX;
use crate::findings::Findings;
use crate::format::Format;
use crate::tensors::{median, root_mean_square};

/// Weights that agree to this share are equal but for rounding.
const EQUAL: f64 = 0.01;
/// Unequal weights move every gradient by as much as they vary, to within this factor.
const GAP_BY_SPREAD: f64 = 4.0;
/// A divisor explains a scale if it leaves less than this share of it.
const MOST_UNEXPLAINED: f64 = 0.25;
/// Two divisors that are further apart differ by more than some tokens.
const MOST_DIVISOR_GAP: f64 = 0.25;
/// An auxiliary term varies with the layout, but not by this factor.
const OTHER_TERM: f64 = 1.25;
/// A factor that is this near to the number of ranks is taken for it.
const RANKS_TOLERANCE: f64 = 0.1;
/// A loss is rounded so many times on its way from its tokens, and a long sum loses this much.
const ROUNDINGS: f64 = 4.0;
const LEAST_TERM: f64 = 1e-5;
/// Two arms whose weights vary as alike as this have the same microbatches.
const SAME_SPREAD: f64 = 1e-4;

/// One arm's backward passes at one step.
struct Passes<'a> {
    side: Side,
    arm: &'a ArmRecord,
    /// Never empty, and each has targets.
    each: Vec<Microbatch>,
}

impl<'a> Passes<'a> {
    fn of(side: Side, arm: &'a ArmRecord, step: i64) -> Option<Self> {
        let traced = recorded(arm, step).map(|recorded| &recorded.microbatches);
        let mut each = traced.or(arm.observed.microbatches.get(&step))?.clone();
        each.retain(|pass| pass.targets > 0);
        (!each.is_empty()).then_some(Self { side, arm, each })
    }

    fn sum(&self, part: impl Fn(&Microbatch) -> f64) -> f64 {
        self.each.iter().map(part).sum()
    }

    fn targets(&self) -> f64 {
        self.sum(|pass| pass.targets as f64)
    }

    fn ranks(&self) -> usize {
        self.by_rank().len()
    }

    /// How much the tokens' weights vary, relative to their mean.
    fn spread(&self) -> f64 {
        let mean = self.sum(|pass| pass.weights) / self.targets();
        let off = |pass: &Microbatch| pass.weights / pass.targets as f64 / mean - 1.0;
        (self.sum(|pass| pass.targets as f64 * off(pass).powi(2)) / self.targets()).sqrt()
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
    fn equal_parts(&self) -> Option<(&'static str, Vec<Microbatch>)> {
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
    fn divisor(&self) -> f64 {
        let own = self.targets() / self.sum(|pass| pass.weights);
        let later = [1, self.ranks(), self.each.len() / self.ranks(), self.each.len()];
        let miss = |divisor: &f64| (divisor / self.targets()).ln().abs();
        let readings = later.into_iter().map(|count| own * count as f64);
        readings.min_by(|one, other| miss(one).total_cmp(&miss(other))).unwrap_or(own)
    }

    /// The loss's other terms, as a share of its cross-entropy. `None` if they are only rounding.
    fn other_terms(&self) -> Option<f64> {
        let share = self.sum(|pass| pass.loss) / self.sum(|pass| pass.cross_entropy) - 1.0;
        let ops = self.arm.observed.recording.iter().flat_map(|recording| &recording.ops);
        let formats = ops.filter(|it| it.op == LOG_SOFTMAX).map(|it| Format::of_dtype(&it.dtype));
        let format = formats.fold(Format::seen(self.arm, |dtypes| &dtypes.loss), Format::max);
        (share.abs() > ROUNDINGS * format.row().epsilon + LEAST_TERM).then_some(share)
    }
}

/// Adds a cause to the first finding of the gradients or the loss, if one explains it.
pub(in crate::checks) fn explain(case: &Case, findings: &mut Findings) {
    let steps = [Check::Gradients, Check::Loss].map(|check| findings.first_step(check));
    let Some(step) = steps.into_iter().flatten().min() else { return };
    if findings.has_failed(Check::Inputs) {
        return;
    }
    let gaps = Vec::from_iter(findings.result.gradients.iter().filter(|gap| gap.step == step));
    let Some(own) = Passes::of(Side::Candidate, case.candidate, step) else { return };
    let other = Passes::of(Side::Baseline, case.baseline, step);
    // The contract has one divisor, the number of targets, and no other term.
    if other.is_none() && !case.baseline.observed.follows_contract {
        return;
    }
    let other = other.as_ref();
    let cause = mean_of_means(&own, other, &gaps)
        // Label smoothing is such a term, and looks like a divisor too.
        .or_else(|| other_term(&own, other))
        .or_else(|| divisor(&own, other, &gaps));
    if let Some(cause) = cause {
        findings.add_cause(step, &cause);
    }
}

fn mean_of_means(own: &Passes, other: Option<&Passes>, gaps: &[&TensorGap]) -> Option<String> {
    let spreads = (own.spread(), other.map_or(0.0, Passes::spread));
    let uneven = if spreads.0 >= spreads.1 { own } else { other? };
    let usual_gap = median(gaps.iter().map(|it| it.gap).collect());
    let failed_gap = median(gaps.iter().filter(|it| !it.passed).map(|it| it.gap).collect());
    let explains = usual_gap * GAP_BY_SPREAD >= uneven.spread()
        && failed_gap <= GAP_BY_SPREAD * uneven.spread();
    if (spreads.0 - spreads.1).abs() < SAME_SPREAD || !explains {
        return None;
    }
    let (parts, each) = uneven.equal_parts()?;
    let targets = || each.iter().map(|part| part.targets);
    Some(format!(
        "the {} takes a mean of means: its {parts} weigh alike, though they have from {} to {} \
         targets, so weight them by their tokens",
        uneven.side,
        targets().min()?,
        targets().max()?
    ))
}

fn divisor(own: &Passes, other: Option<&Passes>, gaps: &[&TensorGap]) -> Option<String> {
    let due = other.map_or(own.targets(), Passes::divisor);
    let off = due / own.divisor() - 1.0;
    let scale = median(gaps.iter().map(|it| it.scale).collect());
    let explains = (scale - 1.0 - off).abs() < MOST_UNEXPLAINED * off.abs();
    let is_few = (due - own.divisor()).abs() >= 0.5 && off.abs() < MOST_DIVISOR_GAP;
    (explains && is_few).then(|| {
        format!(
            "the candidate's loss has a divisor of {:.0} and the baseline's of {due:.0}, for {} \
             targets",
            own.divisor(),
            own.targets()
        )
    })
}

fn other_term(own: &Passes, other: Option<&Passes>) -> Option<String> {
    let (seen, due) = match (own.other_terms(), other.and_then(Passes::other_terms)) {
        (Some(seen), Some(due)) => (seen, due),
        (None, None) => return None,
        (seen, _) => {
            let side = if seen.is_some() { Side::Candidate } else { Side::Baseline };
            return Some(format!("only the {side}'s loss has a term beside the cross-entropy"));
        }
    };
    let factor = seen / due;
    if (OTHER_TERM.recip()..OTHER_TERM).contains(&factor) {
        return None;
    }
    let mut words = format!(
        "the term of the loss beside the cross-entropy, such as an auxiliary loss, is {factor:.2} \
         times the baseline's"
    );
    let [seen_ranks, due_ranks] = [own, other?].map(|it| it.arm.observed.ranks.unwrap_or(1) as f64);
    let ranks = seen_ranks / due_ranks;
    if [factor / ranks, factor * ranks].iter().any(|it| (it - 1.0).abs() < RANKS_TOLERANCE) {
        words += ", so it is scaled by the number of ranks";
    }
    Some(words)
}
