//! The pairs that the run in the output folder has judged, for a run that resumes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use parity_schema::judged::{JudgedPair, JudgedRun};
use parity_schema::recipe::Recipe;
use parity_schema::result::{ScenarioInfo, Verdict};

use crate::out_folder::OutFolder;
use crate::{Result, Suite};

#[derive(Default)]
pub(crate) struct Earlier {
    /// Whether there is such a run, and it did not reach its end.
    pub(crate) is_unfinished: bool,
    /// Those of this suite's scenarios, by scenario and name.
    judged: BTreeMap<(String, String), JudgedPair>,
    /// Those of other scenarios, which this run can neither check nor run again.
    pub(crate) carried: Vec<JudgedPair>,
    /// Their scenarios.
    pub(crate) carried_scenarios: Vec<ScenarioInfo>,
    /// As in its result.
    pub(crate) recipes: BTreeMap<String, Recipe>,
}

impl Earlier {
    pub(super) fn read(out: &OutFolder, suite: &Suite) -> Result<Self> {
        let Some(earlier) = out.earlier_result()? else { return Ok(Self::default()) };
        let JudgedRun { run: result, recipes, .. } = earlier;
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        // A scenario's name changes when a namesake joins or leaves the suite.
        let by_path: BTreeMap<_, _> =
            suite.scenarios.iter().map(|it| (real(&it.path), &it.name)).collect();
        let name_now = |info: &ScenarioInfo| by_path.get(&real(info.path.as_ref())).copied();
        let names: BTreeMap<_, _> =
            result.scenarios.iter().map(|info| (&info.name, name_now(info))).collect();
        let in_suite: BTreeSet<(&String, &String)> = (suite.scenarios.iter())
            .flat_map(|scenario| scenario.pairs.iter().map(|pair| (&scenario.name, &pair.name)))
            .collect();

        let mut earlier = Self { is_unfinished: !result.complete, recipes, ..Self::default() };
        for pair in result.pairs {
            if matches!(pair.verdict, Verdict::Error | Verdict::Skipped) {
                continue;
            }
            match names.get(&pair.scenario).copied().flatten() {
                Some(scenario) if in_suite.contains(&(scenario, &pair.name)) => {
                    earlier.judged.insert((scenario.clone(), pair.name.clone()), pair);
                }
                // The user has taken it out of its file.
                Some(_) if suite.generated_by.is_none() => {}
                _ if in_suite.contains(&(&pair.scenario, &pair.name)) => {}
                _ => earlier.carried.push(carried(pair)),
            }
        }
        let is_carried = |info: &&ScenarioInfo| {
            name_now(info).is_none() && earlier.carried.iter().any(|it| it.scenario == info.name)
        };
        earlier.carried_scenarios = result.scenarios.iter().filter(is_carried).cloned().collect();
        Ok(earlier)
    }

    pub(crate) fn judged(&self, scenario: &str, name: &str) -> Option<&JudgedPair> {
        self.judged.get(&(scenario.to_owned(), name.to_owned()))
    }
}

/// A failure stands until it is run again. A pass does not, since what made it may have changed.
fn carried(mut pair: JudgedPair) -> JudgedPair {
    let why = "in the run that was resumed; this command does not name it, so it was not checked";
    let note = format!("it failed {why}");
    if pair.passed {
        pair.verdict = Verdict::Skipped;
        pair.passed = false;
        pair.reason = Some(format!("it passed {why}"));
    } else if !pair.notes.contains(&note) {
        pair.notes.push(note);
    }
    pair
}
