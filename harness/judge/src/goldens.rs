//! Holds each arm to the curve that was accepted for it.

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::golden::{Golden, Identity};
use parity_schema::judged::JudgedPair;
use parity_schema::record::{Curve, Record};
use parity_schema::result::{Check, Finding, PairResult, Status, Verdict};
use serde::{Deserialize, Serialize};

use crate::case::Side;
use crate::checks::printed_share;
use crate::coverage::{Claim, Seen};
use crate::{Evidence, JudgeError};

/// In an identity's environment: the digest of all the tokens, and the steps that they are for.
/// Its settings have the first batch's alone, which is the same however far a run goes.
pub const ALL_DATA: &str = "digest of all the data";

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
        result: &mut JudgedPair,
    ) -> Result<(), JudgeError> {
        let mut findings = Vec::new();
        let mut judged = None;
        let mut unseen = Vec::new();
        let arms = [
            (Side::Candidate, &self.candidate, Some(evidence.candidate)),
            (Side::Baseline, &self.baseline, evidence.baseline),
        ];
        for (side, golden, record) in arms {
            let Some(record) = record else { continue };
            let Some(ArmGolden { identity, accepted }) = golden else {
                unseen.push(format!("the {side}, which as a recorded arm has no golden"));
                continue;
            };
            let curve = &record.measured.curve;
            match accepted {
                Accepted::Unreadable(problem) => {
                    return Err(JudgeError::NothingToCompare(problem.clone()));
                }
                Accepted::Missing => findings.push(self.missing(identity)),
                Accepted::Found(golden) => {
                    let last_due = self.last_due(evidence, curve);
                    findings.extend(self.departure(golden, identity, curve, last_due));
                    judged.get_or_insert_with(|| seen_against(golden, &record.measured));
                    if evidence.baseline.is_none() {
                        show_as_baseline(golden, curve, result);
                    }
                }
            }
        }
        let asked = evidence.terms.asked_steps.map_or(0, |asked| asked.steps as u64);
        let mut claim = Claim::of(result, Check::Golden, asked);
        claim.saw(judged.unwrap_or_default(), "neither arm has a golden").unseen(unseen);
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

    /// The last of its golden's steps that a run owes.
    fn last_due(&self, evidence: &Evidence, curve: &Curve) -> i64 {
        match (self.is_cut, evidence.terms.asked_steps) {
            (false, _) => i64::MAX,
            // A log that counts from 0 ends a step sooner.
            (true, Some(asked)) => asked.steps as i64 - i64::from(curve.steps.first() == Some(&0)),
            (true, None) => curve.steps.last().copied().unwrap_or(0),
        }
    }

    fn missing(&self, Identity { arm, platform, .. }: &Identity) -> Finding {
        let accept = &self.accept_command;
        let message = format!(
            "`{arm}` has no golden for {platform}; if this run is right, store it with `{accept}`"
        );
        finding(None, message)
    }

    /// How a run leaves its golden, if it does.
    fn departure(
        &self,
        golden: &Golden,
        identity: &Identity,
        curve: &Curve,
        last_due: i64,
    ) -> Option<Finding> {
        let arm = &identity.arm;
        let accept = &self.accept_command;
        let step = first_differing_step(&golden.curve, curve, last_due);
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
        let mut then = golden.identity.environment.clone();
        let mut now = identity.environment.clone();
        let data = DataChange::between(then.remove(ALL_DATA), now.remove(ALL_DATA));
        if data == DataChange::Changed && changed.is_empty() {
            changed.push("the data after the first batch".into());
        }
        changed.extend(changes(&then, &now));
        let context = match data {
            _ if !changed.is_empty() => {
                format!("changed since it was accepted: {}", changed.join("; "))
            }
            DataChange::Unknown if identity.environment.contains_key(ALL_DATA) => {
                "the settings, first batch, device and versions are the same, so either later data \
                 or the code is not what it was"
                    .into()
            }
            _ if now.contains_key("command") => {
                "the settings, device and versions are the same, so the code has changed, or data \
                 that the trainer reads by itself"
                    .into()
            }
            _ => "the settings, data, device and versions are the same, so the code has changed"
                .into(),
        };
        let message = format!("`{arm}` {problem}; {context}. If that is intended, run `{accept}`");
        Some(finding(step, message))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum DataChange {
    Same,
    Changed,
    /// One run has no digest of its data, or the two are of different lengths.
    Unknown,
}

impl DataChange {
    /// Each is an [`ALL_DATA`], as `DIGEST over N steps`.
    fn between(then: Option<String>, now: Option<String>) -> Self {
        let (Some(then), Some(now)) = (then, now) else { return Self::Unknown };
        let length = |text: &str| text.split_once(' ').map(|(_, length)| length.to_owned());
        if then == now {
            Self::Same
        } else if length(&then) == length(&now) {
            Self::Changed
        } else {
            Self::Unknown
        }
    }
}

fn first_differing_step(golden: &Curve, curve: &Curve, last_due: i64) -> Option<i64> {
    let bits = |curve: &Curve, step| {
        curve.at(step).map(|(loss, norm)| (loss.to_bits(), norm.map(f64::to_bits)))
    };
    let steps = curve.steps.iter().chain(golden.steps.iter().filter(|&&step| step <= last_due));
    steps.copied().filter(|&step| bits(curve, step) != bits(golden, step)).min()
}

fn seen_against(golden: &Golden, record: &Record) -> Seen {
    let mut seen = Seen::default();
    for (index, &step) in record.curve.steps.iter().enumerate() {
        if golden.curve.at(step).is_some() {
            seen.add(printed_share(record, index));
        }
    }
    seen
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
