//! Evidence that a gradient is a sum which lacks some microbatches or ranks.

use std::collections::BTreeSet;

use parity_schema::record::ArmRecord;
use parity_schema::words::listed;

use super::{Clues, is_partial};
use crate::attached::recorded;
use crate::checks::tensors::Outlier;

/// How many backward passes one rank makes in a step, if that is known.
pub(super) fn microbatches(arm: &ArmRecord, step: i64) -> Option<usize> {
    let seen = recorded(arm, step).and_then(|recorded| {
        let rank = recorded.microbatches.first()?.rank;
        Some(recorded.microbatches.iter().filter(|it| it.rank == rank).count())
    });
    seen.or(arm.declared.map(|declared| declared.strategy.microbatches))
}

/// What this gradient lacks, in words that follow its name.
pub(super) fn lacked(clues: &Clues, outlier: &Outlier) -> Option<String> {
    if !clues.may_guess || !outlier.is_gradient {
        return None;
    }
    let arm = clues.case.candidate;
    if let Some(missing) =
        recorded(arm, clues.step).and_then(|it| it.missing_parts.get(outlier.name))
    {
        return Some(missing_words(missing, microbatches(arm, clues.step).unwrap_or(1)));
    }
    let share = 100.0 * outlier.distance.scale;
    let partial =
        is_partial(&outlier.distance).then(|| format!("is a partial sum, with {share:.0}% of it"));
    let mut mismatches = arm.measured.replicas.iter().flatten();
    if mismatches.any(|it| it.tensor == outlier.name && it.step == clues.step) {
        let seen = partial.unwrap_or_else(|| "is off".into());
        return Some(format!(
            "{seen}, and the ranks' copies then part, which suggests a missing reduction"
        ));
    }
    // Tokens that are missing are so from more than one gradient.
    let partial = partial.filter(|_| clues.outliers.len() > 1)?;
    // An embedding has a row for each token, and so shows which tokens have reached it.
    let has_lost_rows =
        |it: &&Outlier| (1..it.distance.rows.used).contains(&it.distance.rows.vanished);
    let witness = clues.outliers.iter().rfind(has_lost_rows)?;
    let rows = witness.distance.rows;
    Some(format!(
        "{partial}: some of the batch is missing, since {} of the {} rows of {} that should have a \
         gradient have none",
        rows.vanished, rows.used, witness.name
    ))
}

/// `missing` has each rank, with a backward pass of its `microbatches`.
fn missing_words(missing: &[(usize, usize)], microbatches: usize) -> String {
    let ranks: BTreeSet<usize> = missing.iter().map(|&(rank, _)| rank).collect();
    let passes: BTreeSet<usize> = missing.iter().map(|&(_, pass)| pass).collect();
    let named = |noun: &str, nouns: &str, numbers: &BTreeSet<usize>| {
        let spelt = listed(&Vec::from_iter(numbers.iter().map(usize::to_string)));
        format!("{} {spelt}", if numbers.len() == 1 { noun } else { nouns })
    };
    let of_ranks = named("rank", "ranks", &ranks);
    let of_passes = named("microbatch", "microbatches", &passes);
    if passes.len() >= microbatches {
        format!("is a partial sum that lacks the part of {of_ranks}, so a reduction is missing")
    } else if passes.iter().copied().eq(1..microbatches) && ranks.contains(&0) {
        format!("is a partial sum that keeps only the last of {microbatches} microbatches")
    } else {
        format!("is a partial sum that lacks {of_passes} of {microbatches}, on {of_ranks}")
    }
}
