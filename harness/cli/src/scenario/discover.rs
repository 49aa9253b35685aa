//! Finds and reads the scenarios that a command names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Scenario;
use crate::args::DEFAULT_SCENARIO;
use crate::exit::{Result, bad_input};
use crate::out_folder::LOCK_FILE;

/// TOML files that often sit beside scenarios.
const NOT_SCENARIOS: [&str; 5] =
    ["Cargo.toml", "pyproject.toml", "ruff.toml", "rustfmt.toml", "uv.toml"];

/// In the order given, a folder's in the order of their paths. Their names are unique.
pub(crate) fn load_all(paths: &[PathBuf]) -> Result<Vec<Scenario>> {
    let mut files = Vec::new();
    for path in paths {
        let before = files.len();
        if path.is_dir() {
            search(path, &mut files)?;
        } else if path.exists() || path != Path::new(DEFAULT_SCENARIO) {
            files.push(path.clone());
        }
        if files.len() == before {
            return Err(bad_input(format!(
                "{}: no scenario is there; name a .toml file, or write one with `parity init`",
                path.display()
            )));
        }
    }
    let mut seen = BTreeSet::new();
    files.retain(|file| seen.insert(std::path::absolute(file).unwrap_or_else(|_| file.clone())));

    let mut scenarios = Vec::new();
    for file in &files {
        let mut scenario = Scenario::parse(&Scenario::read_text(file)?, file)?;
        if scenario.pairs.is_empty() {
            return Err(bad_input(format!("{}: it has no [[pair]]; add one", file.display())));
        }
        if files.iter().any(|other| other != file && other.file_stem() == file.file_stem()) {
            scenario.name = file.with_extension("").display().to_string();
        }
        scenarios.push(scenario);
    }
    Ok(scenarios)
}

fn search(folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries
        .map_err(|error| bad_input(format!("{}: cannot read it: {error}", folder.display())))?;
    entries.sort_by_key(std::fs::DirEntry::file_name);
    for entry in entries {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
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
