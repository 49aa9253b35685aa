//! An arm whose run is over, and whose files are there.

use std::path::PathBuf;
use std::sync::Arc;

use parity_import::recorded::{Files, Imported};
use parity_judge::ArmPlan;
use parity_schema::arm::Declared;
use parity_schema::record::ArmRecord;
use serde_json::{Value, json};

use super::{
    ArmRunner, ArmWork, CheckedArm, Origin, Run, Variation, kept_steps, outside_key, plan_of,
};
use crate::plan::PlannedScenario;
use crate::records::StoredArm;
use crate::run::Session;
use crate::scenario::Arm;
use crate::{Error, Result};

pub(super) struct RecordedRunner<'a> {
    pub(super) scenario: &'a PlannedScenario,
    pub(super) arm: &'a Arm,
    pub(super) files: &'a Files,
}

impl RecordedRunner<'_> {
    /// A run does this twice: to check the files, and to judge them.
    fn import(&self) -> Result<Imported> {
        self.files.check_can_be_read_again()?;
        Ok(self.files.import()?)
    }

    fn paths(&self) -> [&Option<PathBuf>; 4] {
        let Files { folder, log, options: _, gradients, trace } = self.files;
        [folder, log, gradients, trace]
    }

    /// Whether the scenario states nothing of the arm, or just what its record does. Otherwise the
    /// noise that was stored with it is not that of the run which is asked about.
    fn describes(&self, record: &ArmRecord) -> bool {
        let Arm { strategy, resume, states_layout, states_precision, .. } = self.arm;
        let states_nothing =
            !states_layout && !states_precision && strategy.changed_options().is_empty();
        let is_as_stored = |own: Declared| own.strategy == *strategy && own.resume == *resume;
        let is_zero_as_stored = self.arm.zero.is_off() || self.arm.zero == record.observed.zero;
        states_nothing || (record.declared.is_some_and(is_as_stored) && is_zero_as_stored)
    }

    fn settings(&self) -> Value {
        json!({
            "paths": self.paths().map(|path| path.as_ref().map(|path| path.to_string_lossy())),
            "metric": self.files.options.metric,
            "pattern": self.files.options.pattern,
            "declared": self.arm.declared(),
        })
    }
}

impl ArmRunner for RecordedRunner<'_> {
    fn arm(&self) -> &Arm {
        self.arm
    }

    fn check(&self) -> Result<CheckedArm> {
        let imported = self.import().map_err(|error| self.arm.location.refuse(error))?;
        let mut stored = None;
        if self.describes(&imported.arm) {
            stored = StoredArm::of(self.files, &imported, &kept_steps(self.scenario.steps));
        }
        Ok(CheckedArm { work: ArmWork::Recorded, stored, record: Some(imported.arm.measured) })
    }

    fn run(&self, session: &Session, variation: Variation) -> Result<Arc<Run>> {
        let key = outside_key(self.scenario, self.arm, self.settings(), variation);
        let steps = variation.steps.or(self.scenario.steps);
        session.runs.get(key, || Ok(Run::imported(self.import()?, self.arm, steps)))
    }

    fn origin(&self) -> Origin {
        let files = self.paths().into_iter().flatten().cloned().collect();
        Origin { settings: self.settings(), files }
    }

    /// A trainer that writes over them would be compared with itself.
    fn check_unchanged(&self, session: &Session) -> Result<()> {
        if self.scenario.scenario.trainers.is_empty() {
            return Ok(());
        }
        let mut paths = self.paths().into_iter().flatten();
        match paths.find_map(|path| session.sources.first_changed(path)) {
            Some(file) => Err(Error::BadInput(format!(
                "{} has changed since the run began, as when a trainer writes there; give the arm \
                 a copy of its own",
                file.display()
            ))),
            None => Ok(()),
        }
    }

    fn plan(&self) -> ArmPlan {
        let mut plan = plan_of(self.arm);
        plan.declared = self.arm.declared();
        plan.is_recorded = true;
        plan
    }

    /// Two arms may name one log, beside other gradients or another layout.
    fn unique_name(&self) -> String {
        let digest = parity_spec::digest::of_text(&self.settings().to_string());
        format!("{} {}", self.arm.name, parity_spec::digest::hex(digest))
    }
}
