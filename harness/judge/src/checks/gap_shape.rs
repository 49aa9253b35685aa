//! What the shape of a gap between two loss curves suggests.

use parity_schema::record::Curve;

use super::curves::Point;
use crate::Pair;

/// A gap that grows this many times in one step has jumped.
const JUMP: f64 = 20.0;
/// A gap this small, relative to the loss, is the size of bf16 rounding or less.
const SMALL: f64 = 1e-4;

/// `first` is the first of `losses` that is outside its bound.
pub(super) fn describe(pair: &Pair, losses: &[Point], first: usize) -> String {
    let Point { step, gap, values, allowed } = losses[first];
    let before = losses[..first].iter().map(|point| point.gap).fold(0.0, f64::max);
    let is_small = gap < SMALL * values[0].abs();
    let from_start = losses[0].step <= 1;
    let mut shape = match first {
        0 if !from_start => "they are apart from the first step that both logged".to_owned(),
        0 if is_small => "they are slightly apart from the first step, which suggests a forward pass that rounds differently".into(),
        0 => "they are apart from the first step, which suggests different weights or data".into(),
        1 if from_start && step == losses[0].step + 1 => {
            "they are apart from the second step, which suggests different gradients or optimizers".into()
        }
        _ if gap > JUMP * before.max(allowed) && !is_small => {
            "the gap jumps there, which suggests one event: a restart, a change of schedule or another batch".into()
        }
        _ => "the gap is a steady drift, which suggests rounding or a small bias that training amplifies".into(),
    };
    // A jump may come long after rounding has first parted the curves.
    let mut peak = gap.max(before);
    for point in &losses[first + 1..] {
        if point.gap > JUMP * peak && point.gap > 100.0 * SMALL * point.values[0].abs() {
            shape += &format!("; it jumps to {:.1e} at step {}", point.gap, point.step);
            break;
        }
        peak = peak.max(point.gap);
    }
    shape + &shift_advice([&pair.baseline.record.curve, &pair.candidate.record.curve])
}

/// The mean gap over the steps that are common once the candidate's are renumbered.
fn mean_gap([baseline, candidate]: [&Curve; 2], shift: i64) -> Option<f64> {
    let pairs = candidate.steps.iter().zip(&candidate.loss);
    let gaps: Vec<f64> = pairs
        .filter_map(|(step, loss)| Some((baseline.at(step + shift)?.0 - loss).abs()))
        .collect();
    (!gaps.is_empty()).then(|| gaps.iter().sum::<f64>() / gaps.len() as f64)
}

/// Empty unless one log seems to count from 0 and the other from 1.
pub(super) fn shift_advice(curves: [&Curve; 2]) -> String {
    let unshifted = mean_gap(curves, 0).unwrap_or(f64::INFINITY);
    let helps = |&shift: &i64| mean_gap(curves, shift).is_some_and(|gap| gap < unshifted / 2.0);
    [1, -1].into_iter().find(helps).map_or_else(String::new, |shift| {
        format!("; the curves fit better one step over, as when one counts from 0: try `--shift {shift}`")
    })
}

pub(super) fn no_common_step(curves: [&Curve; 2]) -> String {
    let [baseline, candidate] =
        curves.map(|curve| match (curve.steps.first(), curve.steps.last()) {
            (Some(first), Some(last)) => format!("steps {first} to {last}"),
            _ => "no step".into(),
        });
    let advice = Some(shift_advice(curves)).filter(|advice| !advice.is_empty());
    format!(
        "no step is common to both: the baseline has {baseline}, and the candidate {candidate}{}",
        advice.unwrap_or_else(|| "; check the range of steps, or renumber them with `--shift`".into())
    )
}
