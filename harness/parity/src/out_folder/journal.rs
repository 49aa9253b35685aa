//! A line for each pair, added as it is judged. Rewriting a large `result.json` for every pair
//! would cost the square of their number, so that file may lag, and this one never does.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};

use parity_schema::judged::{JudgedPair, JudgedRun};
use serde::Serialize;

use super::OutFolder;
use crate::{Error, Result};

const JOURNAL_FILE: &str = ".parity-journal";

pub(crate) struct Journal {
    path: PathBuf,
    file: File,
}

impl Journal {
    /// Its first line says which run it is of.
    pub(crate) fn create(out: &OutFolder, run: &JudgedRun) -> Result<Self> {
        let path = out.path.join(JOURNAL_FILE);
        let file = File::create(&path).map_err(Error::writing(&path))?;
        let journal = Self { path, file };
        journal.add_line(&[&run.started, &run.command])?;
        Ok(journal)
    }

    pub(crate) fn add(&self, pair: &JudgedPair) -> Result<()> {
        self.add_line(pair)
    }

    fn add_line(&self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value).map_err(Error::machine)? + "\n";
        (&self.file).write_all(line.as_bytes()).map_err(Error::writing(&self.path))
    }
}

/// Adds the pairs that the folder's journal has, and `result` lacks.
pub(super) fn replay(folder: &Path, result: &mut JudgedRun) {
    let path = folder.join(JOURNAL_FILE);
    let Some(Ok(file)) = path.is_file().then(|| File::open(&path)) else { return };
    let mut lines = BufReader::new(file).lines().map_while(Result::ok);
    let run = lines.next().and_then(|line| serde_json::from_str::<[String; 2]>(&line).ok());
    if run != Some([result.started.clone(), result.command.clone()]) {
        return;
    }
    let name = |pair: &JudgedPair| (pair.scenario.clone(), pair.name.clone());
    let known: BTreeSet<_> = result.pairs.iter().map(name).collect();
    // A kill may have cut the last line short.
    let pairs = lines.map_while(|line| serde_json::from_str::<JudgedPair>(&line).ok());
    result.pairs.extend(pairs.filter(|pair| !known.contains(&name(pair))));
}

pub(super) fn remove(folder: &Path) -> Result<()> {
    let path = folder.join(JOURNAL_FILE);
    match std::fs::remove_file(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::writing(&path)(error)),
        _ => Ok(()),
    }
}
