//! Reads the scenarios that are run together.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parity_schema::result::LeftOut;

use super::search::{Found, find};
use super::{Scenario, Unsearched};
use crate::{Error, Result};

/// The scenario that a command runs when it is given none.
pub const DEFAULT_SCENARIO: &str = "parity.toml";

/// Scenarios that make one run, and one result.
#[derive(Default)]
pub struct Suite {
    pub(crate) scenarios: Vec<Scenario>,
    pub(crate) left_out: Vec<LeftOut>,
    /// Folders with scenarios that the search passed by. Each is a skip in the result.
    pub(crate) unsearched: Vec<Unsearched>,
    /// The binary's arguments that select these scenarios, where they are not files.
    pub(crate) generated_by: Option<Vec<String>>,
}

impl From<Scenario> for Suite {
    fn from(scenario: Scenario) -> Self {
        Self { scenarios: vec![scenario], ..Self::default() }
    }
}

/// Reads scenario files, and those in folders. They run in the order given, a folder's in the order
/// of their paths.
pub fn load(paths: &[PathBuf]) -> Result<Suite> {
    let Found { files, unsearched } = find(paths)?;
    let mut namesakes = BTreeMap::new();
    for file in &files {
        *namesakes.entry(file.file_stem()).or_insert(0) += 1;
    }
    let mut scenarios = Vec::new();
    for file in &files {
        let mut scenario = Scenario::read(file)?;
        scenario.check_has_pairs()?;
        if namesakes[&file.file_stem()] > 1 {
            scenario.name = file.with_extension("").display().to_string();
        }
        scenarios.push(scenario);
    }
    Ok(Suite { scenarios, unsearched, ..Suite::default() })
}

impl Scenario {
    /// One without pairs still serves a sweep, or a seed.
    pub(crate) fn check_has_pairs(&self) -> Result<()> {
        if self.pairs.is_empty() {
            let path = self.path.display();
            return Err(Error::BadInput(format!("{path}: it has no [[pair]]; add one")));
        }
        Ok(())
    }
}
