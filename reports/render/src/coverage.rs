//! What each check of a pair saw, in words.

use parity_schema::judged::{Coverage, JudgedPair};

use crate::numbers::brief;

/// Such as `gradients 2/2 to 4.0e-5, loss 20/20 exactly`. `None` if no check saw anything.
pub(crate) fn seen_line(pair: &JudgedPair) -> Option<String> {
    let seen = pair.coverage.iter().filter_map(|(check, coverage)| {
        Some(format!("{check} {} {}", steps_seen(coverage), size_seen(coverage)?))
    });
    let seen: Vec<String> = seen.collect();
    (!seen.is_empty()).then(|| seen.join(", "))
}

pub(crate) fn steps_seen(coverage: &Coverage) -> String {
    format!("{}/{}", coverage.steps, coverage.of)
}

/// The smallest error that would have shown. `None` if the check did not run.
pub(crate) fn size_seen(coverage: &Coverage) -> Option<String> {
    Some(match coverage.sensitivity? {
        0.0 => "exactly".into(),
        sensitivity if sensitivity < 1.0 => format!("to {}", brief(sensitivity)),
        _ => "in part".into(),
    })
}

/// What a check lacked or could not see, a sentence for each.
pub(crate) fn gaps(coverage: &Coverage) -> Vec<String> {
    let missing = coverage.missing.iter().map(|part| format!("lacks {part}"));
    missing.chain(coverage.unseen.iter().map(|part| format!("did not see {part}"))).collect()
}

/// The [`gaps`] of all of a pair's checks, each with its check's name.
pub(crate) fn gap_lines(pair: &JudgedPair) -> Vec<String> {
    let mut lines = Vec::new();
    for (check, coverage) in &pair.coverage {
        lines.extend(gaps(coverage).iter().map(|gap| format!("`{check}` {gap}")));
    }
    lines
}
