//! All that a verdict rests on.

use parity_schema::record::{ArmRecord, Setup};
use parity_schema::result::{Check, Expected};
use parity_spec::{ModelConfig, Table};
use serde::{Deserialize, Serialize};

use crate::{Criterion, Goldens, Noise};

/// Two records, their noise, and what is asked of them.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Evidence<'a> {
    /// `None` holds the candidate to itself and to its golden alone.
    pub baseline: Option<&'a ArmRecord>,
    /// The arm that is tested.
    pub candidate: &'a ArmRecord,
    /// What it must meet.
    pub terms: &'a Terms,
    /// Needed where the criterion is noise.
    pub noise: Option<&'a Noise>,
    /// The model and settings that both arms were given, where those are known.
    pub setup: Option<&'a Setup>,
    /// Present if the arms are held to goldens.
    pub goldens: Option<&'a Goldens>,
}

impl<'a> Evidence<'a> {
    /// With no noise, setup or goldens yet.
    pub fn new(
        baseline: Option<&'a ArmRecord>,
        candidate: &'a ArmRecord,
        terms: &'a Terms,
    ) -> Self {
        Self { baseline, candidate, terms, noise: None, setup: None, goldens: None }
    }

    /// The parameters of the model that the arms were given, or that both say they trained.
    pub(crate) fn table(&self) -> Option<Table> {
        if let Some(setup) = self.setup {
            return table_of(setup);
        }
        let baseline = self.baseline?.observed.setup.as_ref()?;
        let candidate = self.candidate.observed.setup.as_ref()?;
        if baseline.model == candidate.model { table_of(candidate) } else { None }
    }
}

/// `None` for an architecture that this release does not know.
pub(crate) fn table_of(setup: &Setup) -> Option<Table> {
    ModelConfig::from_json(setup.model.clone()).ok().map(|config| config.table())
}

/// What a pair must meet to pass.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Terms {
    /// How far its numbers may differ.
    pub criterion: Criterion,
    /// Present if it passes by failing.
    pub divergence: Option<Divergence>,
    /// Checks that must have run.
    pub require: Vec<Check>,
    /// By how many steps one arm may end before the other.
    pub slack: i64,
    /// Present where the records were to reach a step, and may not have.
    pub asked_steps: Option<AskedSteps>,
}

impl Terms {
    /// The arms must agree under `criterion`, and no more is asked.
    pub fn new(criterion: Criterion) -> Self {
        Self { criterion, divergence: None, require: Vec::new(), slack: 0, asked_steps: None }
    }

    /// Their name in a result.
    pub fn expected(&self) -> Expected {
        match self.divergence {
            Some(_) => Expected::Diverge,
            None => self.criterion.expected(),
        }
    }
}

/// A failure that is expected, as of a planted bug.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Divergence {
    /// The check that must be among those that fail, if it matters which.
    pub check: Option<Check>,
}

/// The length that a run should have.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AskedSteps {
    /// The last step.
    pub steps: usize,
    /// False if a command has no word that names it, and so may not know.
    pub was_told: bool,
    /// Whether the arms were to train from step 1, as a resumed run need not.
    #[serde(default)]
    pub is_from_start: bool,
    /// Whether the gradients of the first step and of the last were asked for.
    #[serde(default)]
    pub has_probes: bool,
}
