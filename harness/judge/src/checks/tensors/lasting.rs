//! A slope that is slightly off at every step. Over several steps noise cancels, and a bug does not.

use std::collections::BTreeMap;

use parity_schema::words::listed;

use super::Outlier;
use crate::case::Case;
use crate::findings::{Findings, Symptom};
use crate::noise::{SlopeBound, lasting};
use crate::tensors::sort_backward;
use crate::{Rounding, Subject, layers};

/// Each step's slope, with its bound.
type History = Vec<(f64, SlopeBound)>;

#[derive(Default)]
pub(super) struct Slopes {
    whole: History,
    tensors: BTreeMap<String, History>,
}

/// The mean slope and its bound, if it is beyond that.
fn off(history: &History) -> Option<(f64, f64)> {
    lasting(history).filter(|(mean, bound)| (mean - 1.0).abs() > *bound)
}

impl Slopes {
    /// One more step's gradients.
    pub(super) fn add(
        &mut self,
        tensors: &[Outlier],
        whole: Option<(f64, SlopeBound)>,
        rounding: &Rounding,
    ) {
        self.whole.extend(whole);
        for Outlier { name, distance, bound, .. } in tensors {
            if let Some(slope) = rounding.slope(name).filter(|_| !bound.is_true_zero) {
                self.tensors.entry(name.to_string()).or_default().push((distance.scale, slope));
            }
        }
    }

    pub(super) fn check(&self, case: &Case, findings: &mut Findings) {
        let mut steps = case.comparisons.iter().filter(|it| it.subject == Subject::Gradients);
        let first_step = steps.next().map(|comparison| comparison.step);
        let words = |what: &str, history: &History, (mean, bound): (f64, f64)| {
            format!(
                "over {} steps {what} is scaled by {mean:.3} (rounding explains a slope of 1 ± \
                 {bound:.4})",
                history.len()
            )
        };
        if let Some(slope) = off(&self.whole) {
            let message = words("the whole gradient", &self.whole, slope);
            return findings.fail(Symptom::Gradients, first_step, None, message);
        }
        let each = self.tensors.iter().filter_map(|(name, it)| Some((name, it, off(it)?)));
        let mut outliers = Vec::from_iter(each);
        sort_backward(&mut outliers, case.table, |(name, ..)| name);
        let Some(&(name, history, slope)) = outliers.first() else { return };
        let mut message = words(&format!("the gradient of {name}"), history, slope);
        if outliers.len() > 1 {
            let rest = Vec::from_iter(outliers[1..].iter().map(|(name, ..)| name.to_string()));
            message += &format!("; also off: {}", listed(&layers::merged(&rest)));
        }
        for row in &mut findings.result.gradients {
            row.passed &= outliers.iter().all(|(name, ..)| **name != row.tensor);
        }
        findings.fail(Symptom::Gradients, first_step, Some(name), message);
    }
}
