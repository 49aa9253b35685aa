//! What every format says about a pair or a run, worked out once.

use std::collections::BTreeMap;

use parity_schema::judged::{JudgedPair, JudgedRun};
use parity_schema::result::{
    ArmResult, Check, Expected, Finding, PairResult, Status, TensorGap, Verdict,
};
use parity_schema::words::counted;

use crate::coverage::{gap_lines, seen_line};
use crate::numbers::{brief, nan_as_infinite, or_dash, percent};

/// Ordered by how soon a reader wants to see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    Fail,
    Error,
    Skip,
    Pass,
}

impl Outcome {
    pub(crate) fn of(pair: &PairResult) -> Self {
        match pair.verdict {
            Verdict::Error => Self::Error,
            Verdict::Skipped => Self::Skip,
            _ if pair.passed => Self::Pass,
            _ => Self::Fail,
        }
    }

    /// As with exit codes, not having run outweighs a failure.
    pub(crate) fn of_run(result: &JudgedRun) -> Self {
        let any = |outcome: Self| result.pairs.iter().any(|pair| Self::of(pair) == outcome);
        if !result.complete || any(Self::Error) {
            Self::Error
        } else if any(Self::Fail) {
            Self::Fail
        } else if result.passed {
            Self::Pass
        } else {
            Self::Error
        }
    }

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Fail => "FAIL",
            Self::Error => "ERROR",
            Self::Skip => "SKIP",
            Self::Pass => "PASS",
        }
    }

    pub(crate) fn was_judged(self) -> bool {
        matches!(self, Self::Pass | Self::Fail)
    }
}

/// Starts the remark that gives a pair's coverage.
pub(crate) const SEEN: &str = "steps seen: ";

/// Names the cells of [`figures`].
pub(crate) const FIGURE_HEADINGS: [&str; 5] =
    ["expected", "verdict", "loss gap", "from step", "bound used"];

/// What each verdict table shows beside a pair's name.
pub(crate) fn figures(pair: &JudgedPair) -> [String; 5] {
    let tightest = bounds_used(pair).into_iter().map(|(_, share)| share).reduce(f64::max);
    [
        expected_in_words(pair).into(),
        pair.verdict_in_words().into(),
        or_dash(pair.max_loss_gap, brief),
        or_dash(pair.first_differing_step, |step| step.to_string()),
        or_dash(tightest, percent),
    ]
}

/// Equal bits may be asked of logs, and only their printed digits can be compared.
pub(crate) fn expected_in_words(pair: &JudgedPair) -> &'static str {
    match (pair.expected, pair.printed_to) {
        (Expected::Bitwise, Some(_)) => Expected::Printed.name(),
        (expected, _) => expected.name(),
    }
}

/// The largest share used of each bound that the pair had. Above 1 fails.
pub(crate) fn bounds_used(pair: &PairResult) -> Vec<(Check, f64)> {
    let band = pair.band.as_ref();
    let shares = [
        (Check::Loss, band.map(|it| it.loss_used)),
        (Check::GradNorm, band.and_then(|it| it.grad_norm_used)),
        (Check::Gradients, pair.gradients.iter().filter_map(share_used).reduce(f64::max)),
    ];
    shares.into_iter().filter_map(|(check, share)| Some((check, nan_as_infinite(share?)))).collect()
}

/// `None` where the standard is equal bits.
pub(crate) fn share_used(tensor: &TensorGap) -> Option<f64> {
    (tensor.bound > 0.0).then(|| nan_as_infinite(tensor.gap / tensor.bound))
}

pub(crate) fn status(pair: &PairResult, check: Check) -> Status {
    pair.checks.get(&check).copied().unwrap_or(Status::NotRun)
}

pub(crate) fn checks_not_run(pair: &PairResult) -> Vec<&'static str> {
    let not_run = Check::ALL.iter().filter(|&&check| status(pair, check) == Status::NotRun);
    not_run.map(|check| check.name()).collect()
}

pub(crate) fn arms(pair: &PairResult) -> [(&'static str, &ArmResult); 2] {
    [("baseline", &pair.baseline), ("candidate", &pair.candidate)]
}

/// An arm's name with its precision.
pub(crate) fn arm_label(arm: &ArmResult) -> String {
    match arm.precision {
        Some(precision) if !arm.name.contains(precision.name()) => {
            format!("{} ({precision})", arm.name)
        }
        _ => arm.name.clone(),
    }
}

/// A finding with its check, and with its step and tensor unless its message names them.
pub(crate) fn describe(finding: &Finding) -> String {
    let places = [finding.step.map(|step| format!("step {step}")), finding.tensor.clone()];
    let unsaid: Vec<String> =
        places.into_iter().flatten().filter(|it| !finding.message.contains(it.as_str())).collect();
    if unsaid.is_empty() {
        format!("{}: {}", finding.check, finding.message)
    } else {
        format!("{} ({}): {}", finding.check, unsaid.join(", "), finding.message)
    }
}

/// The reason and the first `limit` findings, with a count of the rest.
pub(crate) fn problems(pair: &PairResult, limit: usize) -> Vec<String> {
    let reason = pair.reason.iter().map(|reason| format!("reason: {reason}"));
    let mut lines: Vec<String> =
        reason.chain(pair.findings.iter().take(limit).map(describe)).collect();
    if pair.findings.len() > limit {
        lines.push(format!("and {}", counted(pair.findings.len() - limit, "more finding")));
    }
    lines
}

/// What the reader should know and is no failure: sources, notes, and what the checks saw.
pub(crate) fn remarks(pair: &JudgedPair) -> Vec<String> {
    let mut lines = Vec::new();
    for (role, arm) in arms(pair) {
        lines.extend(arm.source.iter().map(|source| format!("{role}: {source}")));
    }
    lines.extend(crate::observed::lines(pair));
    lines.extend(pair.notes.iter().map(|note| format!("note: {note}")));
    if !Outcome::of(pair).was_judged() {
        return lines;
    }
    lines.extend(seen_line(pair).map(|line| format!("{SEEN}{line}")));
    lines.extend(gap_lines(pair));
    let not_run = checks_not_run(pair);
    if !not_run.is_empty() {
        lines.push(format!("not run: {}", not_run.join(", ")));
    }
    lines
}

/// The pairs with their indices in the run, failures on top.
pub(crate) fn failures_first(result: &JudgedRun) -> Vec<(usize, &JudgedPair)> {
    let mut pairs: Vec<_> = result.pairs.iter().enumerate().collect();
    pairs.sort_by_key(|(_, pair)| Outcome::of(pair));
    pairs
}

/// Groups items by key, in order of first appearance.
pub(crate) fn grouped<K: Ord + Clone, T>(
    items: impl IntoIterator<Item = (K, T)>,
) -> Vec<(K, Vec<T>)> {
    let mut indices = BTreeMap::new();
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for (key, item) in items {
        let index = *indices.entry(key.clone()).or_insert(groups.len());
        match groups.get_mut(index) {
            Some((_, group)) => group.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups
}

pub(crate) fn by_scenario(result: &JudgedRun) -> Vec<(&str, Vec<&JudgedPair>)> {
    grouped(result.pairs.iter().map(|pair| (pair.scenario.as_str(), pair)))
}

/// Each reason for leaving layouts out of a sweep, with those layouts.
pub(crate) fn left_out(result: &JudgedRun) -> Vec<(&str, Vec<&str>)> {
    grouped(result.left_out.iter().map(|it| (it.reason.as_str(), it.layout.as_str())))
}

/// Such as `5 passed, 1 failed`.
pub(crate) fn tally(result: &JudgedRun) -> String {
    let count =
        |outcome: Outcome| result.pairs.iter().filter(|it| Outcome::of(it) == outcome).count();
    let mut parts = vec![format!("{} passed", count(Outcome::Pass))];
    let others =
        [(Outcome::Fail, "failed"), (Outcome::Error, "could not run"), (Outcome::Skip, "skipped")];
    for (outcome, words) in others {
        if count(outcome) > 0 {
            parts.push(format!("{} {words}", count(outcome)));
        }
    }
    parts.join(", ")
}

/// The counts, the device, the time and whether the run was cut short.
pub(crate) fn closing_line(result: &JudgedRun) -> String {
    let device = match (result.platform.device.as_str(), result.platform.device_name.as_str()) {
        ("", _) => String::new(),
        (device, name) if name.is_empty() || name == device => format!(" on {device}"),
        (device, name) => format!(" on {device} ({name})"),
    };
    let incomplete = if result.complete { "" } else { "; the run is incomplete" };
    format!("{}{device} in {:.1} s{incomplete}", tally(result), result.seconds)
}
