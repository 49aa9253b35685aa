//! What differs between two arms' optimizers, in words, for an update that is off.

use std::collections::BTreeMap;

use parity_schema::record::ArmRecord;
use parity_schema::settings::Training;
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

/// The distinct values of each.
type Settings = BTreeMap<String, Vec<f64>>;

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

fn shortest(value: &f64) -> String {
    if (f64::MIN_POSITIVE..1e-4).contains(value) { format!("{value:e}") } else { value.to_string() }
}

/// `schedule` gives the rates that are due at each of `steps`, which are `whose`.
fn rate_words(
    seen: &[f64],
    step: i64,
    whose: &str,
    steps: &[i64],
    schedule: impl Fn(i64) -> Vec<f64>,
) -> Option<String> {
    let due = schedule(step);
    if !differ(&due, seen) {
        return None;
    }
    let [own, theirs] = [seen, &due].map(|rates| spelt(rates, |it| format!("{it:.3e}")));
    let mut words = format!("the learning rate is {own} against the {whose}'s {theirs}");
    let has_it = |other: &&i64| {
        let then = schedule(**other);
        !then.is_empty() && !differ(&then, seen)
    };
    if let Some(other) = steps.iter().find(has_it) {
        words += &format!(", whose schedule has that rate at step {other}");
    }
    Some(words)
}

pub(super) fn other_rates(case: &Case, step: i64) -> Option<String> {
    let steps = &case.baseline.measured.curve.steps;
    let schedule = |at| rates(case.baseline, at);
    let words = rate_words(&rates(case.candidate, step), step, "baseline", steps, schedule)?;
    Some(words + &stepped_too_often(case, step).unwrap_or_default())
}

/// Says so, if the candidate's rates are the baseline's taken once for each microbatch, at every step
/// that the baseline's run reaches.
fn stepped_too_often(case: &Case, step: i64) -> Option<String> {
    let passes = recorded(case.candidate, step)?.microbatches.iter().filter(|it| it.rank == 0);
    let count = passes.count() as i64;
    // A step's rate may be that of its last microbatch, or of its first.
    let fits = |lag: i64| {
        let steps = case.candidate.measured.curve.steps.iter().filter(|&&at| at >= step);
        let each =
            steps.map(|&at| (rates(case.baseline, at * count - lag), rates(case.candidate, at)));
        let mut known = each.filter(|(due, seen)| !due.is_empty() && !seen.is_empty()).peekable();
        known.peek().is_some() && known.all(|(due, seen)| !differ(&due, &seen))
    };
    (count > 1 && (fits(0) || fits(count - 1)))
        .then(|| format!(", as when a scheduler is stepped once for each of {count} microbatches"))
}

/// For each setting that is not as `due`, which is `whose`.
fn setting_words(due: &Settings, seen: &Settings, whose: &str) -> Vec<String> {
    let words = |(name, theirs): (&String, &Vec<f64>)| {
        let own = seen.get(name).filter(|own| differ(theirs, own))?;
        let [own, theirs] = [own, theirs].map(|values| spelt(values, shortest));
        Some(match name.as_str() {
            STEPS => format!(
                "its optimizer's count of earlier steps is {own} against the {whose}'s {theirs}, \
                 which gives another bias correction"
            ),
            _ => format!("its optimizer's {name} is {own} against the {whose}'s {theirs}"),
        })
    };
    due.iter().filter_map(words).collect()
}

/// Every setting of an arm's that is not the scenario's.
pub(super) fn unlike(training: &Training, arm: &ArmRecord, step: i64) -> Vec<String> {
    let Some(seen) = recorded(arm, step) else { return Vec::new() };
    let steps = Vec::from_iter(1..=training.steps as i64);
    let schedule = |step: i64| vec![training.learning_rate(step as usize)];
    let mut causes =
        Vec::from_iter(rate_words(&rates(arm, step), step, "scenario", &steps, schedule));
    let due = [
        ("beta1", training.betas[0]),
        ("beta2", training.betas[1]),
        ("eps", training.eps),
        ("weight_decay", training.weight_decay),
        (STEPS, (step - 1) as f64),
    ];
    let due = Settings::from(due.map(|(name, value)| (name.to_owned(), vec![value])));
    causes.extend(setting_words(&due, &seen.optimizer, "scenario"));
    causes
}

/// Every setting that differs, or else a bias correction that explains the change's `factor`.
pub(super) fn causes(case: &Case, step: i64, factor: Option<f64>) -> Vec<String> {
    let mut causes = Vec::from_iter(other_rates(case, step));
    let Some((due, seen)) = recorded(case.baseline, step).zip(recorded(case.candidate, step))
    else {
        return causes;
    };
    causes.extend(setting_words(&due.optimizer, &seen.optimizer, "baseline"));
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
