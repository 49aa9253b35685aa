//! `parity accept`: a run's curves become the goldens.

use std::collections::BTreeSet;
use std::path::Path;

use parity_schema::result::{Check, Expected, PairResult, Verdict};

use crate::exit::{Result, bad_input};
use crate::out_folder::read_result;
use crate::{console, goldens};

/// Whether a pair would have passed, but for its goldens.
fn is_sound(pair: &PairResult) -> bool {
    match (pair.verdict, pair.expected) {
        (Verdict::Error, _) => false,
        (Verdict::Skipped, _) => true,
        (_, Expected::Diverge) => pair.reason.is_none(),
        _ => pair.findings.iter().all(|finding| finding.check == Check::Golden),
    }
}

pub(super) fn accept(result_dir: &Path, folder: &Path, force: bool) -> Result<()> {
    let result = read_result(result_dir)?;
    let refuse = |problem: String| {
        bad_input(format!("{}: {problem}, or accept it with --force", result_dir.display()))
    };
    if !force && !result.complete {
        return Err(refuse("the run is incomplete; finish it with --resume".into()));
    }
    if let Some(pair) = result.pairs.iter().find(|pair| !force && !is_sound(pair)) {
        return Err(refuse(format!(
            "`{}` in {} did not pass its other checks; mend that",
            pair.name, pair.scenario
        )));
    }
    let mut stored = BTreeSet::new();
    for arm in result.pairs.iter().flat_map(|pair| [&pair.baseline, &pair.candidate]) {
        if let Some(identity) = &arm.golden {
            stored.insert(goldens::store(folder, identity, &arm.curve)?);
        }
    }
    if stored.is_empty() {
        return Err(bad_input(format!(
            "{}: no arm was trained, so there is nothing to accept",
            result_dir.display()
        )));
    }
    console::print(&format!(
        "accepted {} into {}\n",
        if stored.len() == 1 { "1 golden".into() } else { format!("{} goldens", stored.len()) },
        folder.display()
    ))?;
    Ok(())
}
