//! The phrases that findings, notes and reports share.

use crate::collective::{Kind, Phase};

/// A longer list would bury the sentence that it stands in.
const MOST_LISTED: usize = 6;

/// Such as `all-gather`.
pub fn kind_name(kind: Kind) -> String {
    kind.name().replace('_', "-")
}

/// Such as `backward all-gather`.
pub fn call_name(phase: Phase, kind: Kind) -> String {
    match phase {
        Phase::Unknown => format!("{} of unknown phase", kind_name(kind)),
        _ => format!("{phase} {}", kind_name(kind)),
    }
}

/// Such as `1 call` or `4 calls`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as `4 backward all-gathers are missing`.
pub fn missing(count: usize, noun: &str) -> String {
    format!("{} {} missing", counted(count, noun), if count == 1 { "is" } else { "are" })
}

/// Such as `4 missing` or `1 extra`.
pub fn difference(due: usize, seen: usize) -> String {
    format!("{} {}", due.abs_diff(seen), if seen < due { "missing" } else { "extra" })
}

/// Joins the first few items, and counts the rest.
pub fn listed(items: &[String]) -> String {
    if items.len() <= MOST_LISTED {
        return items.join(", ");
    }
    format!("{} and {} more", items[..MOST_LISTED].join(", "), items.len() - MOST_LISTED)
}

/// Such as `step 3` or `steps 2, 20`.
pub fn named_steps(steps: &[i64]) -> String {
    let numbers: Vec<String> = steps.iter().map(i64::to_string).collect();
    format!("step{} {}", if steps.len() == 1 { "" } else { "s" }, listed(&numbers))
}
