//! Finds the scenario files in folders, and says which folders with some it passed by.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use super::{DEFAULT_SCENARIO, Scenario};
use crate::listing::files_under;
use crate::out_folder::is_output;
use crate::{Error, Result};

/// TOML files that often sit beside scenarios.
const NOT_SCENARIOS: [&str; 5] =
    ["Cargo.toml", "pyproject.toml", "ruff.toml", "rustfmt.toml", "uv.toml"];

#[derive(Default)]
pub(super) struct Found {
    /// Each once.
    pub(super) files: Vec<PathBuf>,
    pub(super) unsearched: Vec<Unsearched>,
}

/// A folder that is searched only when it is named.
pub(crate) struct Unsearched {
    pub(crate) folder: PathBuf,
    /// In words that follow "is".
    kind: &'static str,
}

impl fmt::Display for Unsearched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { folder, kind } = self;
        let folder = folder.display();
        write!(
            f,
            "{folder} has scenarios, and is {kind}, so it was not searched; name it to run them"
        )
    }
}

pub(super) fn find(paths: &[PathBuf]) -> Result<Found> {
    let mut found = Found::default();
    for path in paths {
        let before = found.files.len();
        if path.is_dir() {
            found.search(path)?;
        } else if path.exists() || path != Path::new(DEFAULT_SCENARIO) {
            found.files.push(path.clone());
        }
        if found.files.len() == before {
            return Err(Error::BadInput(format!(
                "{}: no scenario is there; name a .toml file, or write one with `parity init`",
                path.display()
            )));
        }
    }
    let mut seen = BTreeSet::new();
    let absolute = |file: &PathBuf| std::path::absolute(file).unwrap_or_else(|_| file.clone());
    found.files.retain(|file| seen.insert(absolute(file)));
    let in_suite = found.files.iter().filter_map(|file| file.canonicalize().ok()).collect();
    found.unsearched.retain(|unsearched| hides_a_scenario(&unsearched.folder, &in_suite));
    Ok(found)
}

fn is_toml(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    !name.starts_with('.')
        && !NOT_SCENARIOS.contains(&&*name)
        && name.to_lowercase().ends_with(".toml")
}

impl Found {
    fn search(&mut self, folder: &Path) -> Result<()> {
        let unread =
            |error| Error::BadInput(format!("{}: cannot read it: {error}", folder.display()));
        let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut paths: Vec<PathBuf> = entries.map_err(unread)?.iter().map(|it| it.path()).collect();
        paths.sort();
        for path in paths {
            if !path.is_dir() {
                self.files.extend((is_toml(&path) && !is_output(&path)).then_some(path));
            } else if let Some(kind) = why_passed_by(&path) {
                self.unsearched.push(Unsearched { folder: path, kind });
            } else {
                self.search(&path)?;
            }
        }
        Ok(())
    }
}

fn why_passed_by(folder: &Path) -> Option<&'static str> {
    if is_output(folder) {
        Some("where a run has kept its output")
    } else if folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with('.')) {
        Some("hidden")
    } else {
        // It may lead back here, or to a whole disk.
        folder.is_symlink().then_some("a link")
    }
}

fn hides_a_scenario(folder: &Path, in_suite: &BTreeSet<PathBuf>) -> bool {
    let is_scenario = |file: &PathBuf| {
        let is_new = file.canonicalize().is_ok_and(|file| !in_suite.contains(&file));
        is_new && Scenario::read(file).is_ok_and(|scenario| !scenario.pairs.is_empty())
    };
    let files = files_under(folder, &is_output).files;
    files.iter().map(|(file, _)| file).filter(|file| is_toml(file)).any(is_scenario)
}
