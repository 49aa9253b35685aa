//! An arm whose run is over, and whose files are there.

use std::path::PathBuf;
use std::sync::Arc;

use parity_import::recorded::Files;
use parity_judge::ArmPlan;
use parity_schema::arm::Declared;
use parity_schema::record::ArmRecord;
use serde_json::{Value, json};

use super::{ArmRunner, ArmWork, CheckedArm, Origin, Run, Variation, kept_steps, outside_key};
use crate::Result;
use crate::plan::PlannedScenario;
use crate::records::StoredArm;
use crate::run::Session;
use crate::scenario::{Arm, Kind};

pub(super) struct RecordedRunner<'a> {
    pub(super) scenario: &'a PlannedScenario,
    pub(super) arm: &'a Arm,
    pub(super) files: &'a Files,
}

impl RecordedRunner<'_> {
    fn paths(&self) -> [&Option<PathBuf>; 4] {
        let Files { folder, log, options: _, gradients, trace } = self.files;
        [folder, log, gradients, trace]
    }

    /// Whether the scenario states nothing of the arm, or just what its record does. Otherwise the
    /// noise that was stored with it is not that of the run which is asked about.
    fn describes(&self, record: &ArmRecord) -> bool {
        let Arm { kind, strategy, resume, .. } = self.arm;
        let states_nothing =
            matches!(kind, Kind::Recorded { states_layout: false, states_precision: false, .. })
                && strategy.changed_options().is_empty();
        let is_as_stored = |own: Declared| own.strategy == *strategy && own.resume == *resume;
        states_nothing || record.declared.is_some_and(is_as_stored)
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
        let imported = self.files.import().map_err(|error| self.arm.location.refuse(error))?;
        let mut stored = None;
        if self.describes(&imported.arm) {
            stored = StoredArm::of(self.files, &imported, &kept_steps(self.scenario.steps));
        }
        Ok(CheckedArm { work: ArmWork::Recorded, stored })
    }

    fn run(&self, session: &Session, variation: Variation) -> Result<Arc<Run>> {
        let key = outside_key(self.scenario, self.arm, self.settings(), variation);
        let steps = variation.steps.or(self.scenario.steps);
        session.runs.get(key, || Ok(Run::imported(self.files.import()?, self.arm, steps)))
    }

    fn origin(&self) -> Origin {
        let files = self.paths().into_iter().flatten().cloned().collect();
        Origin { settings: self.settings(), files }
    }

    fn plan(&self) -> ArmPlan {
        let mut plan = ArmPlan::new(self.arm.strategy, self.arm.resume);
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
