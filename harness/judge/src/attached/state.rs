//! Tensors that training changes and no optimizer does: running statistics and moving averages.

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::result::{Check, Finding, PairResult, Status, Verdict};
use parity_spec::HostTensor;

use crate::tensors::gap_squares;
use crate::{Criterion, Terms};

/// Such tensors as a run's last step left them, by name. It lacks those that have not changed.
pub type State = BTreeMap<String, HostTensor>;

/// The bound is so many times the largest gap of a perturbed shadow.
const NOISE_FACTOR: f64 = 20.0;
/// The least bound, for state that the perturbations do not reach.
const FLOOR: f64 = 16.0 * f32::EPSILON as f64;

/// Relative, in L2.
fn gap(due: &HostTensor, seen: &HostTensor) -> f64 {
    let size = due.values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    (gap_squares(&due.values, &seen.values) / size.max(f64::MIN_POSITIVE)).sqrt()
}

/// Fails a pair that has passed so far, if the arms end with different state. `due` is that of the
/// plain shadow, or of the baseline if there was none.
pub fn check_state(
    result: &mut PairResult,
    terms: &Terms,
    [due, seen]: [&State; 2],
    perturbed: &[State],
) {
    if !result.passed {
        return;
    }
    let floor = if terms.criterion == Criterion::Bitwise { 0.0 } else { FLOOR };
    for name in BTreeSet::from_iter(due.keys().chain(seen.keys())) {
        let difference = match (due.get(name), seen.get(name)) {
            (Some(due), Some(seen)) if due == seen => continue,
            (Some(due), Some(seen)) if due.shape == seen.shape => {
                let noise = perturbed.iter().filter_map(|run| run.get(name)).map(|it| gap(due, it));
                let bound = (NOISE_FACTOR * noise.fold(0.0, f64::max)).max(floor);
                let gap = gap(due, seen);
                if gap <= bound {
                    result.verdict = Verdict::Close;
                    continue;
                }
                format!("ends off (a gap of {gap:.1e}, where rounding explains {bound:.1e})")
            }
            (Some(_), Some(_)) => "has another shape in each arm".into(),
            (Some(_), None) => "changes in the baseline alone".into(),
            (None, _) => "changes in the candidate alone".into(),
        };
        let message = format!("{name}, which no optimizer trains, {difference}");
        let tensor = Some(name.clone());
        result.findings.push(Finding { check: Check::Update, message, step: None, tensor });
        result.checks.insert(Check::Update, Status::Failed);
        result.passed = false;
    }
    if !result.passed {
        result.verdict = Verdict::Diverged;
    }
}
