//! Finds and reads the scenarios that are run together.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use parity_schema::result::LeftOut;

use super::Scenario;
use crate::out_folder::LOCK_FILE;
use crate::{Error, Result};

/// The scenario that a command runs when it is given none.
pub const DEFAULT_SCENARIO: &str = "parity.toml";
/// TOML files that often sit beside scenarios.
const NOT_SCENARIOS: [&str; 5] =
    ["Cargo.toml", "pyproject.toml", "ruff.toml", "rustfmt.toml", "uv.toml"];

/// Scenarios that make one run, and one result.
pub struct Suite {
    pub(crate) scenarios: Vec<Scenario>,
    pub(crate) left_out: Vec<LeftOut>,
    /// The binary's arguments that select these scenarios, where they are not files.
    pub(crate) generated_by: Option<Vec<String>>,
}

impl From<Scenario> for Suite {
    fn from(scenario: Scenario) -> Self {
        Self { scenarios: vec![scenario], left_out: Vec::new(), generated_by: None }
    }
}

/// Reads scenario files, and those in folders. They run in the order given, a folder's in the order
/// of their paths.
pub fn load(paths: &[PathBuf]) -> Result<Suite> {
    let files = find(paths)?;
    let mut scenarios = Vec::new();
    for file in &files {
        let mut scenario = Scenario::read(file)?;
        scenario.check_has_pairs()?;
        if files.iter().any(|other| other != file && other.file_stem() == file.file_stem()) {
            scenario.name = file.with_extension("").display().to_string();
        }
        scenarios.push(scenario);
    }
    Ok(Suite { scenarios, left_out: Vec::new(), generated_by: None })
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

/// Each file once.
fn find(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        let before = files.len();
        if path.is_dir() {
            search(path, &mut files)?;
        } else if path.exists() || path != Path::new(DEFAULT_SCENARIO) {
            files.push(path.clone());
        }
        if files.len() == before {
            return Err(Error::BadInput(format!(
                "{}: no scenario is there; name a .toml file, or write one with `parity init`",
                path.display()
            )));
        }
    }
    let mut seen = BTreeSet::new();
    files.retain(|file| seen.insert(std::path::absolute(file).unwrap_or_else(|_| file.clone())));
    Ok(files)
}

fn search(folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let unread = |error| Error::BadInput(format!("{}: cannot read it: {error}", folder.display()));
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries.map_err(unread)?;
    entries.sort_by_key(std::fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with('.') || NOT_SCENARIOS.contains(&name.as_str()) {
            continue;
        }
        // A link to a folder is not followed, since it may lead back here.
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            if !path.join(LOCK_FILE).exists() {
                search(&path, files)?;
            }
        } else if name.to_lowercase().ends_with(".toml") {
            files.push(path);
        }
    }
    Ok(())
}
