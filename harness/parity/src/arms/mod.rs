//! The kinds of arm, behind one trait: the `built_in` engine, a trainer's `command`, and files that
//! are already `recorded`. Each gives a [`Run`], and no check asks which kind made it.

mod built_in;
mod command;
mod orders;
mod recorded;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use parity_engine::ArmJob;
use parity_import::recorded::Imported;
use parity_judge::{ArmPlan, AskedSteps, Code, Perturbation};
use parity_schema::arm::Declared;
use parity_schema::record::{ArmRecord, Record};
use parity_schema::result::{ArmResult, Platform};
use serde::Serialize;
use serde_json::{Value, json};

use self::built_in::BuiltInRunner;
use self::command::CommandRunner;
pub use self::command::check_placeholder_name;
pub(crate) use self::command::{DEFAULT_ATTACHED_STEPS, escape_placeholders};
pub(crate) use self::orders::Orders;
use self::recorded::RecordedRunner;
use crate::plan::{Inputs, Machine, PlannedScenario};
use crate::records::StoredArm;
use crate::run::{RunKey, Session};
use crate::scenario::{Arm, Kind};
use crate::scratch::Scratch;
use crate::{Error, Options, Result};

/// What a kind of arm must do, and what more it can. The defaults are those of one that can do the
/// least.
pub(crate) trait ArmRunner {
    fn arm(&self) -> &Arm;

    /// Refuses an arm that could not run, and trains nothing.
    fn check(&self) -> Result<CheckedArm>;

    /// Gets its record. Equal work is done once for all the pairs of a session.
    fn run(&self, session: &Session, variation: Variation) -> Result<Arc<Run>>;

    /// Whether [`Self::run_to_order`] can work, if the Python package does record it.
    fn takes_orders(&self) -> bool {
        false
    }

    /// Runs it once more, with orders for the Python package that records it.
    fn run_to_order(&self, _session: &Session, _orders: &Orders) -> Result<Run> {
        Err(Error::BadInput(format!("`{}` is not a PyTorch command", self.arm().name)))
    }

    /// All that decides its record, beside its strategy and the scenario's inputs.
    fn origin(&self) -> Origin;

    /// What the judge may know of it beforehand.
    fn plan(&self) -> ArmPlan {
        plan_of(self.arm())
    }

    /// How its code adds up, where that is known.
    fn known_code(&self, _pair_uses_nccl: bool) -> Option<Code> {
        None
    }

    /// The name of what carries its collectives, where that is ours to choose.
    fn transport(&self) -> Option<&'static str> {
        None
    }

    fn uses_nccl(&self) -> bool {
        false
    }

    /// What its record owes, in a run of `steps`.
    fn asked_steps(&self, steps: Option<usize>) -> Option<AskedSteps> {
        Some(AskedSteps { steps: steps?, was_told: true, is_from_start: false, has_probes: false })
    }

    /// Why it cannot run on this machine, if it cannot.
    fn missing(&self, _session: &Session) -> Option<String> {
        None
    }

    /// Writes the scenario's seed checkpoint, and prepares the inputs around it.
    fn seed(&self, _session: &Session) -> Result<Inputs> {
        Err(Error::BadInput(format!("`{}` cannot write a seed checkpoint", self.arm().name)))
    }

    /// Fails if its files are no longer those that the run began with.
    fn check_unchanged(&self, _session: &Session) -> Result<()> {
        Ok(())
    }

    /// The run that shows whether it repeats itself, if that is worth its cost.
    fn repetition(&self, _is_required: bool) -> Option<Variation> {
        None
    }

    /// The run that keeps the tensors of `step` and digests each of its ops, if that would say more.
    fn closer_look(&self, _step: usize) -> Option<Variation> {
        None
    }

    /// The run that ends with `step` and keeps its tensors, if one can be made.
    fn probe_at(&self, _step: usize) -> Option<Variation> {
        None
    }

    /// A job from which the engine can run any step as this arm would.
    fn replayable_job(&self) -> Option<ArmJob> {
        None
    }

    /// Names its plain run, if that keeps tensors in scratch files until no pair needs them.
    fn scratch_key(&self) -> Option<RunKey> {
        None
    }

    /// What its goldens are for. `None` if it can have none.
    fn platform(&self, _session: &Session) -> Option<Platform> {
        None
    }

    /// Among a scenario's arms of one precision, it is this arm's alone.
    fn unique_name(&self) -> String {
        self.arm().name.clone()
    }

    /// Adds what only this kind knows of a run to the arm's result. Returns notes for the pair.
    fn annotate(&self, _: &Session, _: &Run, _: &mut ArmResult) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

fn plan_of(arm: &Arm) -> ArmPlan {
    let mut plan = ArmPlan::new(arm.strategy, arm.resume);
    plan.zero = arm.zero;
    plan
}

pub(crate) fn runner<'a>(
    scenario: &'a PlannedScenario,
    arm: &'a Arm,
    options: &'a Options,
    machine: &'a Machine,
) -> Box<dyn ArmRunner + 'a> {
    match &arm.kind {
        Kind::BuiltIn { fault } => {
            Box::new(BuiltInRunner { scenario, arm, fault: *fault, machine })
        }
        Kind::Recorded { files } => Box::new(RecordedRunner { scenario, arm, files }),
        Kind::Trainer { name, args, env, rev } => {
            let trainer = &scenario.scenario.trainers[name];
            let rev = rev.as_deref();
            Box::new(CommandRunner { scenario, arm, trainer, args, env, rev, options })
        }
    }
}

/// What would be run to get an arm's record.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ArmWork {
    /// The built-in engine trains it.
    #[non_exhaustive]
    BuiltIn {
        /// The name of what carries its collectives.
        transport: &'static str,
        /// The most memory that it takes: on the CPU a bound, and on a GPU roughly its tensors.
        bytes: f64,
    },
    /// A trainer's commands, ready for a shell but for the paths of the run.
    Commands(Vec<String>),
    /// Nothing: its files are there.
    Recorded,
}

pub(crate) struct CheckedArm {
    pub(crate) work: ArmWork,
    /// Present if it is a whole record that an earlier run stored.
    pub(crate) stored: Option<StoredArm>,
    /// Present if its files are there already.
    pub(crate) record: Option<Record>,
}

impl From<ArmWork> for CheckedArm {
    fn from(work: ArmWork) -> Self {
        Self { work, stored: None, record: None }
    }
}

/// What an arm's record comes from.
#[derive(Default)]
pub(crate) struct Origin {
    pub(crate) settings: Value,
    /// Files and folders whose contents matter.
    pub(crate) files: Vec<PathBuf>,
}

/// How one run of an arm differs from its plain one.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Variation {
    pub(crate) attempt: Attempt,
    /// Ends it early.
    pub(crate) steps: Option<usize>,
    pub(crate) perturbation: Option<Perturbation>,
    /// Whether to digest each op of the last step.
    pub(crate) digests_ops: bool,
}

/// Runs that should be equal, and must not be taken from each other.
#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub(crate) enum Attempt {
    #[default]
    First = 0,
    Repeat = 1,
    /// As the candidate of a pair whose baseline is the same arm.
    Twin = 2,
}

/// One run of an arm.
#[derive(Default)]
pub(crate) struct Run {
    pub(crate) record: ArmRecord,
    /// For files that were read: their format, metric and steps, in words.
    pub(crate) source: Option<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) commit: Option<String>,
    pub(crate) dirty: Option<bool>,
    /// Its record folder, if that is in `scratch`, where another run can follow it.
    pub(crate) folder: Option<PathBuf>,
    /// Holds its tensors, and the engine's checkpoint if it resumed.
    pub(crate) scratch: Option<Scratch>,
}

impl Run {
    /// From an outside arm's files, up to the step that it was to end with.
    fn imported(imported: Imported, arm: &Arm, steps: Option<usize>) -> Self {
        let Imported { arm: mut record, source, warnings, .. } = imported;
        record.restrict(0, &kept_steps(steps));
        // A record's own account is first-hand, and fuller. What contradicts it is a claim to check.
        if let Some(stated) = arm.declared()
            && !record.declared.is_some_and(|own| bears_out(own, stated))
        {
            record.declared = Some(stated);
            record.observed.layout_is_assumed = !arm.states_layout;
        }
        if !arm.zero.is_off() {
            record.observed.zero = arm.zero;
        }
        Self { record, source: Some(source), warnings, ..Self::default() }
    }
}

/// The steps of an outside arm's files that a run of `steps` keeps. A log may count from anywhere.
fn kept_steps(steps: Option<usize>) -> RangeInclusive<i64> {
    i64::MIN..=steps.map_or(i64::MAX, |last| last as i64)
}

/// Whether all that a scenario states of an arm is what the arm's record says of itself.
fn bears_out(own: Declared, stated: Declared) -> bool {
    let own_options = own.strategy.changed_options();
    stated.strategy.layout == own.strategy.layout
        && (!stated.states_precision || stated.strategy.precision == own.strategy.precision)
        && stated.strategy.changed_options().iter().all(|option| own_options.contains(option))
}

/// Names a run that is not the engine's. `settings` tells the arm from others of its strategy.
fn outside_key(
    scenario: &PlannedScenario,
    arm: &Arm,
    settings: Value,
    variation: Variation,
) -> RunKey {
    let work = json!([settings, arm.strategy, arm.zero, arm.resume, variation]).to_string();
    RunKey::Outside { scenario: scenario.scenario.name.clone(), work }
}
