//! Whole gradients, and recorded weights, tensor by tensor.

use std::collections::BTreeSet;

use parity_schema::result::{Check, TensorGap};
use parity_spec::{SpecError, TensorSet};

use super::causes;
use crate::pair::{Judgement, Rank};
use crate::tensors::{Distance, sort_backward};
use crate::{Arm, Comparison, Pair, Rounding, Subject};
use parity_schema::words::{counted, listed};

const MOST_FINDINGS: usize = 8;
/// A bound above this would miss most wrong scales.
const WIDE_BOUND: f64 = 0.25;

/// A tensor that is outside its bound.
pub(super) struct Off<'a> {
    pub(super) name: &'a str,
    pub(super) distance: Distance,
    pub(super) bound: f64,
}

pub(super) fn check(pair: &Pair, judgement: &mut Judgement) -> Result<(), SpecError> {
    let ops = pair.baseline.record.digests.ops.iter().zip(&pair.candidate.record.digests.ops);
    if let Some(((op, _), step)) =
        ops.into_iter().find(|(a, b)| a != b).map(|it| it.0).zip(pair.tapped_step)
    {
        let message = format!("the bits first part at step {step}, in {op}");
        judgement.fail(Rank::Gradients, Some(step), None, message);
    }
    // Once two arms have parted, what follows from their own weights says nothing new.
    for comparison in &pair.comparisons {
        if !compare(pair, comparison, judgement)? {
            break;
        }
    }
    let has_gradients = |arm: Arm| arm.record.probes.values().any(|it| !it.gradients.is_empty());
    if pair.comparisons.is_empty()
        && pair.arms().iter().any(|&(_, arm)| !arm.is_built_in && has_gradients(arm))
    {
        judgement.note("recorded gradients were not compared: that takes both arms' at one step, and no tolerance".into());
    }
    let bounds =
        judgement.result.gradients.iter().map(|tensor| tensor.bound).filter(|it| it.is_finite());
    if bounds.fold(0.0, f64::max) > WIDE_BOUND {
        judgement.note(
            "some gradients are so noisy that a scale error of 25% would pass; fp32 would see more"
                .into(),
        );
    }
    Ok(())
}

/// Returns whether every tensor held.
fn compare(
    pair: &Pair,
    comparison: &Comparison,
    judgement: &mut Judgement,
) -> Result<bool, SpecError> {
    let &Comparison { step, subject, .. } = comparison;
    let Some(probe) = pair.candidate.record.probes.get(&step) else { return Ok(true) };
    let [baseline, candidate] = [
        TensorSet::open(subject.files(&comparison.baseline))?,
        TensorSet::open(subject.files(probe))?,
    ];
    let mut names: Vec<&str> =
        baseline.names().chain(candidate.names()).collect::<BTreeSet<_>>().into_iter().collect();
    sort_backward(&mut names, pair.table, |name| name);
    let (check, rank, noun) = match subject {
        Subject::Gradients => (Check::Gradients, Rank::Gradients, "gradient"),
        Subject::Weights if step <= 1 => (Check::Inputs, Rank::Inputs, "starting weight"),
        Subject::Weights => (Check::Update, Rank::State, "weight"),
    };
    if !names.is_empty() && !comparison.rounding.as_ref().is_some_and(Rounding::is_zero) {
        judgement.ran(check);
    }

    let mut off = Vec::new();
    let mut unmatched = Vec::new();
    let mut nonzero = 0;
    for &name in &names {
        let Some(distance) = Distance::of(name, [&baseline, &candidate])? else {
            unmatched.push(name);
            continue;
        };
        let exactly = (0.0, distance.gap == 0.0);
        let (bound, passed) =
            comparison.rounding.as_ref().map_or(exactly, |it| it.hold(name, &distance));
        let Distance { gap, scale, .. } = distance;
        judgement.differs |= gap != 0.0;
        nonzero += usize::from(distance.norms[0] != 0.0);
        if subject == Subject::Gradients {
            judgement.result.gradients.push(TensorGap {
                step,
                tensor: name.into(),
                gap,
                bound,
                scale,
                passed,
            });
        }
        if !passed {
            off.push(Off { name, distance, bound });
        }
    }

    for &name in unmatched.iter().take(MOST_FINDINGS) {
        let problem = match (baseline.shape(name), candidate.shape(name)) {
            (Some(due), Some(seen)) => {
                format!("has shape {seen:?} in the candidate, and {due:?} in the baseline")
            }
            (Some(_), None) => "is missing from the candidate".into(),
            (None, _) => "is missing from the baseline".into(),
        };
        judgement.fail(
            rank,
            Some(step),
            Some(name),
            format!("at step {step} the {noun} of {name} {problem}"),
        );
    }
    if let Some(cause) = causes::shared(&off).filter(|_| off.len() == nonzero && nonzero > 1) {
        let message = format!("at step {step} every {noun} {cause}");
        judgement.fail(rank, Some(step), Some(off[0].name), message);
        return Ok(false);
    }
    for (index, tensor) in off.iter().enumerate().take(MOST_FINDINGS) {
        let mut message =
            format!("at step {step} the {noun} of {} {}", tensor.name, causes::describe(tensor));
        if index == 0 && off.len() > 1 {
            message += &format!(
                "; it is the first in backward order of {} that are off",
                counted(off.len(), "tensor")
            );
        }
        if index + 1 == MOST_FINDINGS && off.len() > MOST_FINDINGS {
            let rest: Vec<String> =
                off[MOST_FINDINGS..].iter().map(|it| it.name.to_owned()).collect();
            message += &format!("; also off: {}", listed(&rest));
        }
        judgement.fail(rank, Some(step), Some(tensor.name), message);
    }
    Ok(off.is_empty() && unmatched.is_empty())
}
