//! Judges a stored run again, with no training.

use std::collections::BTreeMap;
use std::path::Path;

use parity_import::recorded::Files;
use parity_judge::decide;
use parity_schema::judged::JudgedPair;
use parity_schema::record::ArmRecord;
use parity_schema::result::{PairResult, Verdict};

use super::stored_pair::ArmEntry;
use super::{ResultKey, StoredPair, scenario_folder};
use crate::listing::sorted_entries;
use crate::run::describe_record;
use crate::{Error, Outcome, Result, Status, read_result};

/// Judges every pair of the run in `out` from the records that it stored, and writes nothing.
///
/// The run must have been made with [`Options::records`](crate::Options::records). A pair that had
/// no verdict then has none now, for the same reason.
pub fn judge_again(out: &Path) -> Result<Outcome> {
    let mut result = read_result(out)?;
    let out = if out.is_dir() { out } else { out.parent().unwrap_or(out) };
    let mut stored = BTreeMap::new();
    for scenario in &result.scenarios {
        let folder = scenario_folder(out, &scenario.name);
        for pair in stored_pairs(&folder)? {
            stored.insert(pair.result.clone(), (folder.clone(), pair));
        }
    }
    if !result.pairs.iter().any(|pair| stored.contains_key(&ResultKey::of(pair))) {
        return Err(Error::BadInput(format!(
            "{}: none of its pairs was stored; run it with --records",
            out.display()
        )));
    }

    // As when it was cut short, or was to skip nothing.
    let failed_as_a_whole = !result.passed && Status::of(&result.pairs, false) == Status::Passed;
    for pair in &mut result.pairs {
        let judged = match stored.get(&ResultKey::of(pair)) {
            Some((folder, stored)) => judge(folder, stored, pair),
            None if matches!(pair.verdict, Verdict::Error | Verdict::Skipped) => continue,
            None => Err(Error::bad_input("this pair was not stored; run it with --records")),
        };
        let unjudged =
            |error: Error| PairResult { reason: Some(error.to_string()), ..heading(pair) };
        *pair = judged.unwrap_or_else(|error| unjudged(error).into());
    }
    let status = match Status::of(&result.pairs, false) {
        Status::Passed if failed_as_a_whole || !result.complete => Status::CouldNotRun,
        status => status,
    };
    result.passed = status == Status::Passed;
    Ok(Outcome { result, status })
}

fn stored_pairs(scenario: &Path) -> Result<Vec<StoredPair>> {
    let mut pairs = Vec::new();
    for arm in sorted_entries(scenario) {
        pairs.extend(StoredPair::under(&arm)?);
    }
    Ok(pairs)
}

/// An earlier result, less all that the judge put in it.
fn heading(earlier: &PairResult) -> PairResult {
    PairResult {
        baseline: earlier.baseline.clone(),
        candidate: earlier.candidate.clone(),
        rerun: earlier.rerun.clone(),
        fingerprint: earlier.fingerprint.clone(),
        seconds: earlier.seconds,
        ..PairResult::unjudged(earlier.scenario.clone(), earlier.name.clone(), earlier.expected)
    }
}

/// `scenario` holds the pair's record folders.
fn judge(scenario: &Path, stored: &StoredPair, earlier: &PairResult) -> Result<JudgedPair> {
    let mut baseline = stored.baseline.as_ref().map(|arm| read_arm(scenario, arm)).transpose()?;
    let mut candidate = read_arm(scenario, &stored.candidate)?;
    stored.complete(baseline.as_mut(), &mut candidate)?;

    let mut heading = heading(earlier);
    heading.notes = stored.notes.clone();
    if let Some(baseline) = &baseline {
        describe_record(baseline, &mut heading.baseline);
    }
    describe_record(&candidate, &mut heading.candidate);
    Ok(decide(&stored.evidence(baseline.as_ref(), &candidate), heading))
}

fn read_arm(scenario: &Path, arm: &ArmEntry) -> Result<ArmRecord> {
    let folder = scenario.join(&arm.folder);
    let imported = Files { folder: Some(folder.clone()), ..Files::default() }.import()?;
    if imported.id.as_ref() == Some(&arm.id) {
        return Ok(imported.arm);
    }
    let causes: String = imported.warnings.iter().map(|warning| format!("{warning}; ")).collect();
    Err(Error::BadInput(format!(
        "{} is no longer the record that this pair was stored with; {causes}run it again with \
         --records",
        folder.display()
    )))
}
