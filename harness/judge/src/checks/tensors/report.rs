//! Turns one comparison's tensors into as few findings as say it all.

use parity_schema::words::{counted, listed};

use super::Outlier;
use crate::case::Case;
use crate::checks::causes::Clues;
use crate::findings::{Findings, Symptom};
use crate::noise::SlopeBound;
use crate::{Comparison, Subject, layers};

/// One wrong gradient spoils all that backward meets after it, and the first few say where.
pub(super) const MOST_FINDINGS: usize = 8;

/// `tensors` are in backward order. Returns whether all hold, alone and together.
pub(super) fn report(
    case: &Case,
    mut tensors: Vec<Outlier>,
    whole: Option<(f64, SlopeBound)>,
    topic: &Topic,
    findings: &mut Findings,
) -> bool {
    let step = topic.step;
    let outliers = Vec::from_iter(tensors.iter().filter(|it| !it.bound.holds).cloned());
    let whole = whole.map(|(slope, bound)| (slope, bound.at_one_step()));
    let exceeded = whole.filter(|&(slope, bound)| (slope - 1.0).abs() > bound);
    if outliers.is_empty() && exceeded.is_none() {
        return true;
    }
    let size = exceeded.map(|(slope, bound)| {
        format!(" (a slope of {slope:.4} in all, where rounding explains 1 ± {bound:.4})")
    });
    let clues = Clues::new(case, step, &outliers, findings);
    tensors.retain(|it| it.distance.baseline.norm != 0.0 && !it.bound.is_true_zero);
    let are_all_off = tensors.len() > 1 && (outliers.len() == tensors.len() || exceeded.is_some());
    let has_stray = outliers.iter().any(|it| it.distance.baseline.norm == 0.0);
    let shared = are_all_off.then(|| clues.shared(&tensors)).flatten().filter(|_| !has_stray);
    let size = size.unwrap_or_default();
    if let Some(words) = shared {
        let message = format!("at step {step} every {} {words}{size}", topic.noun);
        findings.fail(topic.symptom, Some(step), Some(tensors[0].name), message);
    } else if let Some((slope, _)) = exceeded.filter(|_| outliers.is_empty()) {
        let message = format!("at step {step} the whole gradient is scaled by {slope:.3}{size}");
        findings.fail(topic.symptom, Some(step), None, message);
    } else {
        report_each(&clues, &outliers, topic, findings);
    }
    false
}

fn report_each(clues: &Clues, outliers: &[Outlier], topic: &Topic, findings: &mut Findings) {
    let groups = layers::grouped(outliers, |it| it.name, |one, other| clues.are_alike(one, other));
    for (index, group) in groups.iter().enumerate().take(MOST_FINDINGS) {
        let first = group[0];
        let mut problem = clues.describe(first) + &layers::and_the_rest(first.name, group.len());
        if index == 0 && groups.len() > 1 {
            let all = counted(outliers.len(), "tensor");
            problem += &format!("; it is the first in backward order of {all} that are off");
        }
        if index + 1 == MOST_FINDINGS && groups.len() > MOST_FINDINGS {
            let rest = groups[MOST_FINDINGS..].iter().flatten().map(|it| it.name.to_owned());
            problem += &format!("; also off: {}", listed(&layers::merged(&Vec::from_iter(rest))));
        }
        topic.fail(first.name, &problem, findings);
    }
}

/// What the findings of one comparison are about.
pub(super) struct Topic {
    step: i64,
    symptom: Symptom,
    noun: &'static str,
}

impl Topic {
    pub(super) fn of(comparison: &Comparison) -> Self {
        let step = comparison.step;
        match comparison.subject {
            Subject::Gradients => Self { step, symptom: Symptom::Gradients, noun: "gradient" },
            Subject::Weights if step <= 1 => {
                Self { step, symptom: Symptom::Inputs, noun: "starting weight" }
            }
            Subject::Weights => Self { step, symptom: Symptom::State, noun: "weight" },
        }
    }

    pub(super) fn fail(&self, tensor: &str, problem: &str, findings: &mut Findings) {
        let Self { step, symptom, noun } = *self;
        let message = format!("at step {step} the {noun} of {tensor} {problem}");
        findings.fail(symptom, Some(step), Some(tensor), message);
    }
}
