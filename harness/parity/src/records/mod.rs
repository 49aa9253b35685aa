//! Pairs on disk, with all that it takes to judge them again.
//!
//! Each arm has a record folder, `records/SCENARIO/ARM.PRECISION`. What was measured for one pair
//! alone, its noise above all, is under its candidate's, in `pairs/PAIR`. So two record folders
//! make a whole pair, wherever they are copied to.

mod again;
mod stored_pair;

use std::collections::BTreeSet;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use parity_import::recorded::{Files, Imported};
use parity_render::file_stem;
use parity_schema::record::{ArmRecord, Record};
use parity_schema::record_folder::{self, REPEAT};
use parity_spec::digest;
use serde_json::json;

pub use self::again::judge_again;
pub(crate) use self::stored_pair::{PairToStore, ResultKey, StoredPair};
use crate::arms::{ArmRunner, Run};
use crate::plan::PlannedScenario;
use crate::run::Cache;
use crate::{Error, Result};

/// The engine's checkpoint, in its scratch folder and in a record folder.
const RESUME: &str = "resume";

/// Holds the record folders of one scenario.
fn scenario_folder(out: &Path, scenario: &str) -> PathBuf {
    out.join("records").join(file_stem(scenario))
}

/// A record folder that a run has stored.
#[derive(Clone)]
pub(crate) struct StoredArm {
    folder: PathBuf,
    /// Tells it from what another run stores under the same name.
    id: String,
}

impl StoredArm {
    /// `None` unless `files` are such a folder, and all of its steps are among those `kept`.
    pub(crate) fn of(
        files: &Files,
        imported: &Imported,
        kept: &RangeInclusive<i64>,
    ) -> Option<Self> {
        if !imported.arm.measured.curve.steps.iter().all(|step| kept.contains(step)) {
            return None;
        }
        Some(Self { folder: files.folder.clone()?, id: imported.id.clone()? })
    }
}

/// Writes the records of one run. A folder that several pairs share is written once.
pub(crate) struct RecordStore {
    out: PathBuf,
    written: Cache<PathBuf, ()>,
    /// The pairs that a resumed run has kept.
    kept: BTreeSet<ResultKey>,
}

impl RecordStore {
    pub(crate) fn new(out: &Path, kept: BTreeSet<ResultKey>) -> Self {
        Self { out: out.to_owned(), written: Cache::new(), kept }
    }

    /// `variant` ends the folder's name, and tells this run from the arm's others.
    pub(crate) fn store_arm(
        &self,
        scenario: &PlannedScenario,
        runner: &dyn ArmRunner,
        variant: &str,
        run: &Run,
    ) -> Result<StoredArm> {
        let precision = runner.arm().strategy.precision;
        let name = format!("{}.{precision}{variant}", file_stem(&runner.unique_name()));
        let folder = scenario_folder(&self.out, &scenario.scenario.name).join(name);
        let id = id_of(&run.record);
        self.written.get(folder.clone(), || {
            StoredPair::remove_stale(&folder, &self.kept).map_err(Error::writing(&folder))?;
            record_folder::write(&run.record, &id, &folder).map_err(Error::machine)?;
            if let Some(scratch) = &run.scratch {
                copy_checkpoint(scratch.path(), &folder).map_err(Error::writing(&folder))?;
            }
            Ok(())
        })?;
        Ok(StoredArm { folder, id })
    }

    pub(crate) fn store_repeat(&self, arm: &StoredArm, repeat: &Record) -> Result<()> {
        let folder = arm.folder.join(REPEAT);
        self.written.get(folder.clone(), || {
            let record = ArmRecord::new(repeat.clone());
            record_folder::write(&record, &arm.id, &folder).map_err(Error::machine)
        })?;
        Ok(())
    }
}

/// Runs that agree in all of this can stand in for each other in a stored pair.
fn id_of(arm: &ArmRecord) -> String {
    let Record { curve, digests, .. } = &arm.measured;
    let run = json!([curve, digests, arm.declared, arm.observed]);
    digest::hex(digest::of_text(&run.to_string()))
}

fn copy_checkpoint(scratch: &Path, folder: &Path) -> io::Result<()> {
    let Ok(files) = scratch.join(RESUME).read_dir() else { return Ok(()) };
    std::fs::create_dir_all(folder.join(RESUME))?;
    for file in files {
        let file = file?;
        std::fs::copy(file.path(), folder.join(RESUME).join(file.file_name()))?;
    }
    Ok(())
}
