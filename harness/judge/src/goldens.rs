//! Holds each arm to the curve that was accepted for it.

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::golden::{Golden, Identity};
use parity_schema::record::Curve;
use parity_schema::result::{Check, Finding, PairResult, Status, Verdict};
use serde::{Deserialize, Serialize};

use crate::{Evidence, JudgeError};

/// What a pair's arms are held to, beside each other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Goldens {
    /// `None` for an arm that can have no golden, such as a log.
    pub baseline: Option<ArmGolden>,
    /// The same for the candidate.
    pub candidate: Option<ArmGolden>,
    /// Whether the run was cut short on purpose, and so may end before its goldens do.
    pub is_cut: bool,
    /// Whether any folder of goldens was named.
    pub has_folder: bool,
    /// The command that would store this run's curves, which findings offer.
    pub accept_command: String,
}

/// One arm's golden.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArmGolden {
    /// Of the run that is judged.
    pub identity: Identity,
    /// What is stored for an arm of that name.
    pub accepted: Accepted,
}

/// What was found where a golden would be.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accepted {
    /// None has been accepted.
    Missing,
    /// This one.
    Found(Box<Golden>),
    /// A file that cannot be read, for this reason.
    Unreadable(String),
}

impl Goldens {
    pub(crate) fn hold(
        &self,
        evidence: &Evidence,
        result: &mut PairResult,
    ) -> Result<(), JudgeError> {
        let mut findings = Vec::new();
        let arms =
            [(&self.candidate, Some(evidence.candidate)), (&self.baseline, evidence.baseline)];
        for arm in arms {
            let (Some(ArmGolden { identity, accepted }), Some(record)) = arm else { continue };
            let curve = &record.measured.curve;
            match accepted {
                Accepted::Unreadable(problem) => {
                    return Err(JudgeError::NothingToCompare(problem.clone()));
                }
                Accepted::Missing => findings.push(self.missing(identity)),
                Accepted::Found(golden) => {
                    findings.extend(self.departure(golden, identity, curve));
                    if evidence.baseline.is_none() {
                        show_as_baseline(golden, curve, result);
                    }
                }
            }
            result.checks.insert(Check::Golden, Status::Passed);
        }
        findings.dedup();
        if findings.is_empty() {
            return Ok(());
        }
        result.checks.insert(Check::Golden, Status::Failed);
        result.findings.extend(findings);
        result.verdict = Verdict::Diverged;
        result.passed = false;
        if !self.has_folder {
            result.notes.push("no goldens were given: run with `--golden DIR`".into());
        }
        Ok(())
    }

    fn missing(&self, Identity { arm, platform, .. }: &Identity) -> Finding {
        let accept = &self.accept_command;
        let message = format!(
            "`{arm}` has no golden for {platform}; if this run is right, store it with `{accept}`"
        );
        finding(None, message)
    }

    /// How a run leaves its golden, if it does.
    fn departure(&self, golden: &Golden, identity: &Identity, curve: &Curve) -> Option<Finding> {
        let arm = &identity.arm;
        let accept = &self.accept_command;
        let step = self.first_differing_step(&golden.curve, curve);
        let mut changed = changes(&golden.identity.settings, &identity.settings);
        let problem = match step {
            None if changed.is_empty() => return None,
            None => "has the curve of its golden, but not its settings".into(),
            Some(step) => match (curve.at(step), golden.curve.at(step)) {
                (Some((loss, _)), Some((due, _))) if loss.to_bits() != due.to_bits() => {
                    format!("left its golden at step {step}: the loss is {loss}, and was {due}")
                }
                (Some(_), Some(_)) => {
                    format!("left its golden at step {step}, in the gradient norm")
                }
                (Some(_), None) if changed.is_empty() => {
                    let message = format!(
                        "`{arm}` has a step {step}, and its golden is of a shorter run; to \
                         lengthen it, run `{accept}`"
                    );
                    return Some(finding(Some(step), message));
                }
                (Some(_), None) => format!("has a step {step}, and its golden does not"),
                (None, _) => format!("lacks step {step} of its golden"),
            },
        };
        changed.extend(changes(&golden.identity.environment, &identity.environment));
        let context = if changed.is_empty() {
            "the settings, data, device and versions are the same, so the code has changed".into()
        } else {
            format!("changed since it was accepted: {}", changed.join("; "))
        };
        let message = format!("`{arm}` {problem}; {context}. If that is intended, run `{accept}`");
        Some(finding(step, message))
    }

    fn first_differing_step(&self, golden: &Curve, curve: &Curve) -> Option<i64> {
        let is_due = |step: &&i64| !self.is_cut || curve.steps.last() >= Some(step);
        let bits = |curve: &Curve, step| {
            curve.at(step).map(|(loss, norm)| (loss.to_bits(), norm.map(f64::to_bits)))
        };
        let steps = curve.steps.iter().chain(golden.steps.iter().filter(is_due));
        steps.copied().filter(|&step| bits(curve, step) != bits(golden, step)).min()
    }
}

fn finding(step: Option<i64>, message: String) -> Finding {
    Finding { check: Check::Golden, message, step, tensor: None }
}

/// In a pair with no baseline, reports draw the golden in its place.
fn show_as_baseline(golden: &Golden, curve: &Curve, result: &mut PairResult) {
    let mut gaps = BTreeMap::new();
    for (&step, loss) in curve.steps.iter().zip(&curve.loss) {
        if let Some((due, _)) = golden.curve.at(step) {
            gaps.insert(step, (due - loss).abs());
        }
    }
    result.max_loss_gap = gaps.values().copied().reduce(f64::max);
    result.first_differing_step = gaps.iter().find(|(_, gap)| **gap != 0.0).map(|(step, _)| *step);
    result.baseline.curve = golden.curve.clone();
}

/// Each entry that differs, in words.
fn changes(then: &BTreeMap<String, String>, now: &BTreeMap<String, String>) -> Vec<String> {
    let keys: BTreeSet<&String> = then.keys().chain(now.keys()).collect();
    let mut changes = Vec::new();
    for key in keys {
        if then.get(key) != now.get(key) {
            let [from, to] = [then, now].map(|map| map.get(key).map_or("unset", String::as_str));
            changes.push(format!("{key} from {from} to {to}"));
        }
    }
    changes
}
