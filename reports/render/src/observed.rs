//! What an arm's run was seen to be, in words.

use parity_schema::judged::{JudgedPair, ObservedRun};
use parity_schema::words::counted;

/// Its ranks, wrappers and dtypes. `None` unless the run itself told of them.
pub(crate) fn what_ran(run: &ObservedRun) -> Option<String> {
    let compute = &run.dtypes.compute;
    if compute.is_empty() {
        return None;
    }
    let mut parts = Vec::from_iter(run.ranks.map(|ranks| counted(ranks, "rank")));
    parts.extend_from_slice(&run.wrappers);
    parts.push(compute.join(" and "));
    Some(parts.join(", "))
}

/// What `parity` changed in it, if anything.
pub(crate) fn controls(run: &ObservedRun) -> Option<String> {
    let words = run.controls.iter().map(|control| match control.as_str() {
        "seed" => "seeds set",
        "deterministic" => "deterministic kernels",
        "repeatable" => "held to repeat itself",
        "no_dropout" => "dropout off",
        "no_shuffle" => "no shuffling",
        other => other,
    });
    (!run.controls.is_empty()).then(|| Vec::from_iter(words).join(", "))
}

pub(crate) fn versions(run: &ObservedRun) -> Option<String> {
    let each = run.versions.iter().map(|(name, version)| format!("{name} {version}"));
    (!run.versions.is_empty()).then(|| Vec::from_iter(each).join(", "))
}

/// For a pair that has an attached arm: what ran, and under which controls.
pub(crate) fn lines(pair: &JudgedPair) -> Vec<String> {
    let runs = [("baseline", &pair.baseline_observed), ("candidate", &pair.candidate_observed)];
    let mut lines = Vec::new();
    for (role, run) in runs.iter().filter(|(_, run)| !run.dtypes.loss.is_empty()) {
        lines.extend(what_ran(run).map(|words| format!("{role}: {words}")));
    }
    match runs.map(|(_, run)| controls(run)) {
        [one, other] if one == other => lines.extend(one.map(|it| format!("controls: {it}"))),
        each => {
            let with_roles = runs.iter().zip(each).filter_map(|((role, _), it)| Some((role, it?)));
            lines.extend(with_roles.map(|(role, words)| format!("the {role}'s controls: {words}")));
        }
    }
    lines
}
