//! What differs between two arms' optimizers, in words, for an update that is off.

use parity_schema::record::ArmRecord;
use parity_schema::words::listed;

use crate::attached::recorded;
use crate::case::Case;
use crate::noise::norm_gap;

/// Settings that are further apart than this are not one, computed in two ways.
const TOLERANCE: f64 = 1e-5;
/// Weight decay is part of a change too, so a factor on Adam's part is seen only this well.
const FACTOR_TOLERANCE: f64 = 0.01;
/// The setting that is a count of steps.
const STEPS: &str = "steps";

fn rates(arm: &ArmRecord, step: i64) -> Vec<f64> {
    let mut steps = arm.observed.run.iter().flat_map(|run| &run.steps);
    let mut rates = steps.find(|it| it.step == step).map(|it| it.rates.clone()).unwrap_or_default();
    rates.sort_by(f64::total_cmp);
    rates
}

/// Whether both have values, and not the same ones.
fn differ(due: &[f64], seen: &[f64]) -> bool {
    let covers = |one: &[f64], other: &[f64]| {
        one.iter().all(|&value| other.iter().any(|&it| norm_gap(value, it) <= TOLERANCE))
    };
    !(due.is_empty() || seen.is_empty() || (covers(due, seen) && covers(seen, due)))
}

fn spelt(values: &[f64], spell: fn(&f64) -> String) -> String {
    listed(&Vec::from_iter(values.iter().map(spell)))
}

pub(super) fn other_rates(case: &Case, step: i64) -> Option<String> {
    let due = rates(case.baseline, step);
    let seen = rates(case.candidate, step);
    if !differ(&due, &seen) {
        return None;
    }
    let [own, theirs] = [&seen, &due].map(|rates| spelt(rates, |it| format!("{it:.3e}")));
    let mut words = format!("the learning rate is {own} against the baseline's {theirs}");
    let mut steps = case.baseline.measured.curve.steps.iter();
    let has_it = |other: &&i64| {
        let then = rates(case.baseline, **other);
        !then.is_empty() && !differ(&then, &seen)
    };
    if let Some(other) = steps.find(has_it) {
        words += &format!(", whose schedule has that rate at step {other}");
    }
    Some(words)
}

/// Every setting that differs, or else a bias correction that explains the change's `factor`.
pub(super) fn causes(case: &Case, step: i64, factor: Option<f64>) -> Vec<String> {
    let mut causes = Vec::from_iter(other_rates(case, step));
    let Some((due, seen)) = recorded(case.baseline, step).zip(recorded(case.candidate, step))
    else {
        return causes;
    };
    for (name, theirs) in &due.optimizer {
        let Some(own) = seen.optimizer.get(name).filter(|own| differ(theirs, own)) else {
            continue;
        };
        let [own, theirs] = [own, theirs].map(|values| spelt(values, f64::to_string));
        causes.push(match name.as_str() {
            STEPS => format!(
                "its optimizer's count of earlier steps is {own} against the baseline's {theirs}, \
                 which gives another bias correction"
            ),
            _ => format!("its optimizer's {name} is {own} against the baseline's {theirs}"),
        });
    }
    let beta = |name: &str| due.optimizer.get(name)?.first().copied();
    if let (Some(factor), Some(first), Some(second)) = (factor, beta("beta1"), beta("beta2"))
        && causes.is_empty()
    {
        causes.extend(bias_correction([first, second], step as i32, factor));
    }
    causes
}

fn bias_correction(betas: [f64; 2], step: i32, factor: f64) -> Option<String> {
    let first = |step: i32| 1.0 - betas[0].powi(step);
    let second = |step: i32| (1.0 - betas[1].powi(step)).sqrt();
    let both = |step: i32| second(step) / first(step);
    let others = [
        ("with no bias correction", both(step).recip()),
        ("with no bias correction of its first moment", first(step)),
        ("with no bias correction of its second moment", second(step).recip()),
        ("with the bias correction of the next step", both(step + 1) / both(step)),
        ("with the bias correction of the step before", both(step - 1) / both(step)),
    ];
    let is_telling = norm_gap(1.0, factor) > 2.0 * FACTOR_TOLERANCE;
    let explains = |due: f64| is_telling && norm_gap(due, factor) < FACTOR_TOLERANCE;
    let (words, _) = others.into_iter().find(|&(_, due)| explains(due))?;
    Some(format!("Adam {words} would give that factor"))
}
