//! The one seed checkpoint and the one stream of tokens that all of a scenario's arms start from.

use std::path::{Path, PathBuf};

use parity_engine::{ArmJob, Job, choose_pieces};
use parity_schema::arm::Strategy;
use parity_schema::recipe::Recipe;
use parity_schema::record::Setup;
use parity_schema::settings::Training;
use parity_spec::{
    Checkpoint, ModelConfig, SpecError, Table, TensorSet, checkpoint_files, digest, first_layers,
    write_first_layers,
};
use rayon::prelude::*;

use super::available_memory;
use super::data::{self, Stream};
use super::sizes::{layers_to_experts, shortfall_in_words};
use crate::scenario::{Arm, Kind, Model, ModelSource};
use crate::{Error, Result, Scenario};

/// Each probe costs three more steps, and five copies of the model to keep.
const MOST_PROBES: usize = 8;
const MOST_PROBED_ELEMENTS: usize = 1 << 28;

/// A weight is held as an f32 while it is drawn, and once more while it is written.
const DRAWING_BYTES_PER_WEIGHT: f64 = 8.0;

pub(crate) struct Inputs {
    pub(crate) seed: Option<Seed>,
    pub(crate) stream: Option<Stream>,
    pub(crate) training: Option<Training>,
    /// Present if the engine can train this model on this data.
    pub(crate) engine: Option<EngineInputs>,
    /// What `layers` has left out that a reader would not expect.
    pub(super) cut_note: Option<String>,
}

/// A checkpoint of any architecture.
pub(crate) struct Seed {
    pub(crate) folder: PathBuf,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) digest: String,
    pub(crate) config_digest: String,
}

pub(crate) struct EngineInputs {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) table: Table,
    pub(crate) tokens: PathBuf,
    pub(crate) training: Training,
    pub(crate) recipe: Recipe,
    /// The last step to run.
    steps: usize,
}

impl Inputs {
    /// `seeded` is the folder that a trainer's `seed_command` has written.
    pub(crate) fn prepare(
        scenario: &Scenario,
        steps: Option<usize>,
        scratch: &Path,
        seeded: Option<&Path>,
    ) -> Result<Self> {
        let (seed, checkpoint) = match (seeded, &scenario.model) {
            (Some(folder), _) => (Some(Seed::open(folder)?), Checkpoint::open(folder).ok()),
            (None, Some(model)) => {
                let (seed, checkpoint) = open_model(scenario, model, scratch)?;
                (Some(seed), checkpoint)
            }
            (None, None) => (None, None),
        };
        let seed_folder = seed.as_ref().map(|seed| seed.folder.as_path());
        let stream = match &scenario.data {
            Some(data) => Stream::prepare(data, steps, seed_folder, scratch)?,
            None => None,
        };
        let training = aligned_training(scenario);
        let mut engine = None;
        if let (Some(checkpoint), Some(stream), Some(training)) = (checkpoint, &stream, &training) {
            let inputs = engine.insert(EngineInputs {
                table: checkpoint.config.table(),
                checkpoint,
                tokens: stream.path.clone(),
                training: training.clone(),
                recipe: scenario.recipe(),
                steps: steps.unwrap_or(training.steps),
            });
            scenario.arms().try_for_each(|arm| inputs.check_fault(arm))?;
        }
        let cut_note = scenario.model.as_ref().and_then(cut_note);
        Ok(Self { seed, stream, training, engine, cut_note })
    }
}

impl EngineInputs {
    /// Whether a run of `steps` is so short and so small that each of them can be a probe.
    pub(crate) fn probes_every_step(&self, steps: usize) -> bool {
        steps <= MOST_PROBES && steps.saturating_mul(self.table.elements()) <= MOST_PROBED_ELEMENTS
    }

    /// Those of an arm's plain run.
    pub(crate) fn probes(&self) -> Vec<usize> {
        let last = self.steps;
        if self.probes_every_step(last) { (1..=last).collect() } else { vec![1, last] }
    }

    /// An honest, unwatched run of all the steps.
    pub(crate) fn job(&self, strategy: Strategy) -> ArmJob {
        let tokens = self.tokens.clone();
        let job =
            Job::new(&self.checkpoint, tokens, self.training.clone(), strategy, PathBuf::new());
        let mut job = ArmJob::from(Job { steps: 1..=self.steps, ..job });
        job.recipe = self.recipe;
        job
    }

    /// The same under an arm's layout, with its fault if it has one.
    pub(crate) fn job_of(&self, arm: &Arm) -> ArmJob {
        let mut job = self.job(arm.strategy);
        job.zero = arm.zero;
        if let Kind::BuiltIn { fault } = arm.kind {
            job.fault = fault;
        }
        job
    }

    pub(crate) fn setup(&self) -> Setup {
        let model = self.checkpoint.config.json.clone();
        Setup { model, training: self.training.clone(), recipe: self.recipe }
    }

    /// Refuses a fault that the arm has no place for.
    fn check_fault(&self, arm: &Arm) -> Result<()> {
        let Kind::BuiltIn { fault: Some(fault) } = arm.kind else { return Ok(()) };
        let mut job = self.job_of(arm);
        job.resume = arm.resume;
        fault.check_arm(&job).map_err(|problem| arm.location.refuse(problem))
    }
}

impl Seed {
    fn open(folder: &Path) -> Result<Self, SpecError> {
        let files = checkpoint_files(folder)?;
        let weights = TensorSet::open(&files)?;
        // Another architecture may keep integers beside its weights.
        let digest_of = |name| digest::of_text(name) ^ weights.digest(name).unwrap_or_default();
        let digests: Vec<u64> =
            Vec::from_iter(weights.names()).into_par_iter().map(digest_of).collect();
        let config = data::config_json(folder).to_string();
        Ok(Self {
            folder: folder.to_owned(),
            digest: digest::hex(digest::of_list(digests)),
            config_digest: digest::hex(digest::of_text(&config)),
            files,
        })
    }
}

pub(crate) fn model_config(model: &Model) -> Result<ModelConfig> {
    let whole = whole_config(model)?;
    let Some(layers) = model.layers else { return Ok(whole) };
    with_layers(&whole, layers).map_err(|problem| model.location.refuse(problem))
}

fn cut_note(model: &Model) -> Option<String> {
    let layers = model.layers?;
    let needed = layers_to_experts(&whole_config(model).ok()?).filter(|&needed| layers < needed)?;
    Some(format!(
        "`layers = {layers}` leaves out every layer with experts; {needed} would reach one"
    ))
}

pub(super) fn with_layers(config: &ModelConfig, layers: usize) -> Result<ModelConfig, String> {
    ModelConfig::from_json(first_layers(config.json.clone(), layers)?)
}

fn whole_config(model: &Model) -> Result<ModelConfig> {
    let refuse = |error: SpecError| model.location.refuse(error);
    match &model.source {
        ModelSource::Preset(name) => {
            ModelConfig::preset(name).map_err(|problem| model.location.refuse(problem))
        }
        ModelSource::Config(path) => ModelConfig::read(path).map_err(refuse),
        ModelSource::Checkpoint(folder) => {
            checkpoint_files(folder).map_err(refuse)?;
            ModelConfig::read(&folder.join("config.json")).map_err(refuse)
        }
    }
}

/// The scenario's settings, with the pieces that align all of its arms, selected or not.
pub(super) fn aligned_training(scenario: &Scenario) -> Option<Training> {
    let mut training = scenario.training()?;
    if scenario.is_exact() {
        let strategies = scenario.engine_arms().flat_map(Arm::strategies);
        training.pieces = Some(choose_pieces(training.seq_len, strategies));
    }
    Some(training)
}

pub(crate) fn draw_checkpoint(
    config: &ModelConfig,
    seed: u64,
    folder: &Path,
) -> Result<Checkpoint> {
    let weights: f64 = config.table().params.iter().map(|param| param.elements() as f64).sum();
    let needed = DRAWING_BYTES_PER_WEIGHT * weights;
    if let Some(memory) = available_memory().filter(|&memory| needed > memory) {
        return Err(Error::BadInput(format!(
            "drawing this model needs {}; set `layers` under [model], or use a smaller one",
            shortfall_in_words(needed, memory)
        )));
    }
    Checkpoint::draw(config, seed, folder).map_err(Error::machine)
}

/// The seed, and the same as the engine reads it. That may fail only if no arm needs the engine.
fn open_model(
    scenario: &Scenario,
    model: &Model,
    scratch: &Path,
) -> Result<(Seed, Option<Checkpoint>)> {
    let refuse = |error: SpecError| model.location.refuse(error);
    let own = scratch.join("seed");
    let folder = match (&model.source, model.layers) {
        (ModelSource::Checkpoint(folder), None) => folder,
        (ModelSource::Checkpoint(folder), Some(layers)) => {
            write_first_layers(folder, layers, &own).map_err(refuse)?;
            &own
        }
        (ModelSource::Preset(_) | ModelSource::Config(_), _) => {
            let checkpoint = draw_checkpoint(&model_config(model)?, model.seed, &own)?;
            return Ok((Seed::open(&own).map_err(refuse)?, Some(checkpoint)));
        }
    };
    // The user knows nothing of a cut copy.
    let refuse = |error: SpecError| match (&model.source, model.layers) {
        (ModelSource::Checkpoint(original), Some(_)) => refuse(error.in_original(original)),
        _ => refuse(error),
    };
    let checkpoint = match scenario.engine_arms().next() {
        Some(_) => Some(Checkpoint::open(folder).map_err(refuse)?),
        None => Checkpoint::open(folder).ok(),
    };
    Ok((Seed::open(folder).map_err(refuse)?, checkpoint))
}
