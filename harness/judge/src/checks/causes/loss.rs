//! What differs in how two losses are put together. It explains gradients that are off, and is a
//! finding itself where it is too small to move them.

use parity_schema::result::{Check, TensorGap};

use super::passes::Passes;
use crate::attached::recorded;
use crate::case::{Case, Side};
use crate::findings::{Findings, Symptom};
use crate::tensors::median;

/// Unequal weights move every gradient by as much as they vary, to within this factor.
const GAP_BY_SPREAD: f64 = 4.0;
/// A divisor explains a scale if it leaves less than this share of it.
const MOST_UNEXPLAINED: f64 = 0.25;
/// Two divisors that are further apart differ by more than some tokens.
const MOST_DIVISOR_GAP: f64 = 0.25;
/// An auxiliary term varies with the layout, but not by this factor.
const OTHER_TERM: f64 = 1.25;
/// A larger term would have moved the loss, so it was misread.
const MOST_UNNOTICED_TERM: f64 = 0.05;
/// A factor that is this near to the number of ranks is taken for it.
const RANKS_TOLERANCE: f64 = 0.1;
/// Two arms whose weights vary as alike as this have the same weights.
const SAME_SPREAD: f64 = 1e-4;

/// Both arms' losses at one step.
struct Losses<'a> {
    step: i64,
    own: Passes<'a>,
    /// `None` stands for the contract, which has one divisor, the number of targets, and no other term.
    other: Option<Passes<'a>>,
    gaps: Vec<&'a TensorGap>,
}

pub(in crate::checks) fn check(case: &Case, findings: &mut Findings) {
    if findings.has_failed(Check::Inputs) {
        return;
    }
    let failed = [Check::Gradients, Check::Loss].map(|check| findings.first_step(check));
    let gaps = &findings.result.gradients;
    if let Some(step) = failed.into_iter().flatten().min() {
        if let Some(cause) = Losses::at(case, step, gaps).and_then(|losses| losses.cause()) {
            findings.add_cause(step, &cause);
        }
    } else if findings.has_run(Check::Loss)
        && let Some(Unnoticed { step, words, is_sure }) = Unnoticed::find(case, gaps)
    {
        let message = format!("at step {step} {words}");
        if is_sure {
            findings.fail(Symptom::Loss, Some(step), None, message);
        } else {
            findings.note(format!("{message}; the script may put that right after backward"));
        }
    }
}

/// A difference that is within the bounds of the gradients and the curve.
struct Unnoticed {
    step: i64,
    words: String,
    is_sure: bool,
}

impl Unnoticed {
    fn find(case: &Case, gaps: &[TensorGap]) -> Option<Self> {
        let steps = gaps.chunk_by(|one, other| one.step == other.step);
        let all = steps.filter_map(|gaps| Losses::at(case, gaps[0].step, gaps));
        let whole = Vec::from_iter(all.filter(Losses::are_whole));
        let first = whole.first()?;
        let has_small_term = |losses: &Losses| {
            let [due, seen] = losses.other_terms();
            (seen - due).abs() < MOST_UNNOTICED_TERM && losses.other_term().is_some()
        };
        if whole.iter().all(has_small_term) {
            return Some(Self { step: first.step, words: first.other_term()?, is_sure: true });
        }
        // A trainer may put its weights right later. Uneven batches then show that in its gradients.
        let uneven = Vec::from_iter(whole.iter().filter(|losses| losses.is_one_even()));
        if uneven.iter().any(|losses| losses.weights().is_none()) {
            return None;
        }
        let first = uneven.first()?;
        let changes = |arm| recorded(arm, first.step).is_some_and(|it| it.changes_gradients);
        let [due, seen] = first.spreads();
        let is_sure = !changes(if seen > due { case.candidate } else { case.baseline });
        Some(Self { step: first.step, words: first.weights()?, is_sure })
    }
}

impl<'a> Losses<'a> {
    fn at(case: &Case<'a>, step: i64, gaps: &'a [TensorGap]) -> Option<Self> {
        let own = Passes::of(case.candidate, step)?;
        let other = Passes::of(case.baseline, step);
        let gaps = gaps.iter().filter(|gap| gap.step == step).collect();
        let is_known = other.is_some() || case.baseline.observed.follows_contract;
        is_known.then_some(Self { step, own, other, gaps })
    }

    /// Whether all of each was read.
    fn are_whole(&self) -> bool {
        let Some(other) = &self.other else { return false };
        !self.own.is_partial && !other.is_partial && self.own.targets() == other.targets()
    }

    /// Whether all of each was read, but for ranks that have the same rows as others.
    fn are_mirrored(&self) -> bool {
        let Some(other) = &self.other else { return false };
        let repeats = |part: &Passes, all: &Passes| {
            (2..=part.copies()).any(|copies| copies as f64 * part.targets() == all.targets())
        };
        // Such ranks may also share out the tokens. What was not read is then a large term.
        let [due, seen] = self.other_terms();
        let is_all_read =
            !self.own.is_partial && !other.is_partial && (seen - due).abs() < MOST_UNNOTICED_TERM;
        is_all_read && (repeats(&self.own, other) || repeats(other, &self.own))
    }

    fn rounding(&self) -> f64 {
        self.own.rounding().max(self.other.as_ref().map_or(0.0, Passes::rounding))
    }

    fn cause(&self) -> Option<String> {
        // Label smoothing is another term, and looks like a divisor too.
        let of_the_whole = || self.other_term().or_else(|| self.divisor());
        self.targets().or_else(|| self.weights()).or_else(of_the_whole)
    }

    fn targets(&self) -> Option<String> {
        let other = self.other.as_ref()?;
        let [due, seen] = [other.targets(), self.own.targets()];
        // What was not read would show as another term, or be a whole share of the batch.
        let is_all_read = self.other_terms().iter().all(|term| term.abs() <= self.rounding())
            && !(self.own.is_partial || other.is_partial)
            && (seen / due - 1.0).abs() < MOST_DIVISOR_GAP;
        (seen != due && is_all_read).then(|| {
            format!("the candidate's loss counts {seen} targets, and the baseline's {due}")
        })
    }

    /// The baseline's and the candidate's.
    fn spreads(&self) -> [f64; 2] {
        [self.other.as_ref().map_or(0.0, Passes::spread), self.own.spread()]
    }

    fn have_other_weights(&self) -> bool {
        let [due, seen] = self.spreads();
        (seen - due).abs() > self.rounding().max(SAME_SPREAD)
    }

    /// Weights that are meant to vary may follow the model, and differ by its noise and its drift.
    fn is_one_even(&self) -> bool {
        let [due, seen] = self.spreads();
        self.have_other_weights() && due.min(seen) <= self.rounding().max(SAME_SPREAD)
    }

    fn weights(&self) -> Option<String> {
        let [due, seen] = self.spreads();
        let (side, uneven) = match &self.other {
            Some(other) if due > seen => (Side::Baseline, other),
            _ => (Side::Candidate, &self.own),
        };
        let usual_gap = median(self.gaps.iter().map(|it| it.gap).collect());
        let failed_gap =
            median(self.gaps.iter().filter(|it| !it.passed).map(|it| it.gap).collect());
        let explains = usual_gap * GAP_BY_SPREAD >= (seen - due).abs()
            && failed_gap <= GAP_BY_SPREAD * uneven.spread();
        if !self.have_other_weights() || !explains {
            return None;
        }
        let Some((parts, each)) = uneven.equal_parts() else {
            let [due, seen] = [due, seen].map(|spread| 100.0 * spread);
            return (self.are_whole() && self.is_one_even()).then(|| {
                format!(
                    "the weights of the candidate's tokens in its loss vary by {seen:.2}%, and the \
                     baseline's by {due:.2}%"
                )
            });
        };
        let targets = || each.iter().map(|part| part.targets);
        Some(format!(
            "the {side} takes a mean of means: its {parts} weigh alike, though they have from {} to \
             {} targets, so weight them by their tokens",
            targets().min()?,
            targets().max()?
        ))
    }

    fn divisor(&self) -> Option<String> {
        let seen = self.own.divisor();
        let targets = self.own.targets();
        let due = self.other.as_ref().map_or(targets, Passes::divisor);
        let off = due / seen - 1.0;
        let scale = median(self.gaps.iter().map(|it| it.scale).collect());
        let explains = (scale - 1.0 - off).abs() < MOST_UNEXPLAINED * off.abs();
        let is_few = (due - seen).abs() >= 0.5 && off.abs() < MOST_DIVISOR_GAP;
        (explains && is_few).then(|| {
            format!(
                "the candidate's loss has a divisor of {seen:.0} and the baseline's of {due:.0}, for \
                 {targets} targets"
            )
        })
    }

    /// The baseline's and the candidate's.
    fn other_terms(&self) -> [f64; 2] {
        [self.other.as_ref().map_or(0.0, Passes::other_terms), self.own.other_terms()]
    }

    fn other_term(&self) -> Option<String> {
        let [due, seen] = self.other_terms();
        let is_apart = (seen - due).abs() > 2.0 * self.rounding();
        if !is_apart {
            return None;
        }
        if !self.are_whole() {
            // One rank's loss may be a mean over all, which looks like a small term of any size.
            let is_by_ranks = self.are_mirrored() && self.is_by_ranks(seen / due);
            return self.scaled_term().filter(|_| is_by_ranks);
        }
        for (side, own, other) in [(Side::Candidate, seen, due), (Side::Baseline, due, seen)] {
            if other.abs() <= self.rounding() {
                return Some(format!(
                    "only the {side}'s loss has a term beside the cross-entropy, of {own:.1e} of that"
                ));
            }
        }
        self.scaled_term()
    }

    fn is_by_ranks(&self, factor: f64) -> bool {
        let ranks = |passes: &Passes| passes.arm.observed.ranks.unwrap_or(1) as f64;
        let ranks = ranks(&self.own) / self.other.as_ref().map_or(1.0, ranks);
        [factor / ranks, factor * ranks].iter().any(|it| (it - 1.0).abs() < RANKS_TOLERANCE)
    }

    fn scaled_term(&self) -> Option<String> {
        let [due, seen] = self.other_terms();
        let other = self.other.as_ref()?;
        // One loss can be cut into terms in several ways, as label smoothing can.
        let by_target = |passes: &Passes| passes.divisor() / passes.targets();
        let moved = (by_target(&self.own) / by_target(other) - 1.0).abs();
        let is_cut_alike = moved < MOST_UNEXPLAINED * (seen - due).abs();
        let factor = seen / due;
        if (OTHER_TERM.recip()..OTHER_TERM).contains(&factor) || !is_cut_alike {
            return None;
        }
        let mut words = format!(
            "the term of the loss beside the cross-entropy, such as an auxiliary loss, is {factor:.2} \
             times the baseline's"
        );
        if self.is_by_ranks(factor) {
            words += ", so it is scaled by the number of ranks";
        }
        Some(words)
    }
}
