//! The one seed checkpoint and the one stream of tokens that all of a scenario's arms start from.

use std::path::{Path, PathBuf};

use parity_engine::{Job, check_fit, choose_pieces, estimate_bytes};
use parity_schema::arm::Strategy;
use parity_schema::result::ScenarioInfo;
use parity_schema::settings::Training;
use parity_spec::{Checkpoint, ModelConfig, SpecError, Table, TensorSet, checkpoint_files, digest};

use super::Machine;
use super::data::{self, Stream};
use crate::exit::{Result, bad_input};
use crate::scenario::{Arm, Kind, Model, ModelSource, Scenario};

const GIB: f64 = (1u64 << 30) as f64;

pub(crate) struct Inputs {
    pub(crate) seed: Option<Seed>,
    pub(crate) stream: Option<Stream>,
    pub(crate) training: Option<Training>,
    /// Present if the engine can train this model on this data.
    pub(crate) built_in: Option<BuiltIn>,
}

/// A checkpoint of any architecture.
pub(crate) struct Seed {
    pub(crate) folder: PathBuf,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) digest: String,
    /// Of its config.
    pub(crate) config_digest: String,
}

pub(crate) struct BuiltIn {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) table: Table,
    pub(crate) tokens: PathBuf,
    pub(crate) training: Training,
}

impl BuiltIn {
    /// An honest, unwatched run of `steps` steps, or of all.
    pub(crate) fn job(&self, strategy: Strategy, steps: Option<usize>) -> Job {
        let Self { checkpoint, tokens, training, .. } = self;
        let job = Job::new(checkpoint, tokens.clone(), training.clone(), strategy, PathBuf::new());
        Job { steps: 1..=steps.unwrap_or(training.steps), ..job }
    }
}

pub(crate) fn model_config(model: &Model) -> Result<ModelConfig> {
    let read = |path: &Path| ModelConfig::read(path).map_err(|error| model.place.refuse(error));
    match &model.source {
        ModelSource::Preset(name) => ModelConfig::preset(name).map_err(|it| model.place.refuse(it)),
        ModelSource::Config(path) => read(path),
        ModelSource::Checkpoint(folder) => {
            checkpoint_files(folder).map_err(|error| model.place.refuse(error))?;
            read(&folder.join("config.json"))
        }
    }
}

/// The scenario's settings, with the pieces that align all of its arms, selected or not.
fn training(scenario: &Scenario) -> Option<Training> {
    let mut training = scenario.training()?;
    if scenario.train.as_ref()?.is_exact {
        let strategies = scenario.arms().filter(|arm| arm.is_built_in()).flat_map(Arm::strategies);
        training.pieces = Some(choose_pieces(training.seq_len, strategies));
    }
    Some(training)
}

/// Refuses what does not fit the model, the batch or the memory, before any weight is read.
pub(super) fn check_sizes<'a>(
    scenario: &'a Scenario,
    steps: Option<usize>,
    to_run: impl Iterator<Item = &'a Arm>,
    machine: &Machine,
) -> Result<()> {
    if let Some((model, _)) = scenario.model.as_ref().zip(scenario.seeder())
        && !matches!(model.source, ModelSource::Config(_))
    {
        return Err(model
            .place
            .refuse("a trainer's `seed_command` writes the checkpoint too; keep one of them"));
    }
    for arm in scenario.arms().filter(|arm| matches!(arm.kind, Kind::Trainer { .. })) {
        let (ranks, batch) =
            (arm.strategy.layout.data_parallel(), scenario.data.as_ref().map(|it| it.global_batch));
        if let Some(batch) =
            batch.filter(|batch| !batch.is_multiple_of(ranks * arm.strategy.microbatches))
        {
            return Err(arm.place.refuse(format!(
                "`{}`: {ranks} data-parallel ranks x {} microbatches do not divide the global batch of {batch}",
                arm.name, arm.strategy.microbatches
            )));
        }
    }
    let Some(first) = scenario.arms().find(|arm| arm.is_built_in()) else { return Ok(()) };
    let missing =
        |what: &str| first.place.refuse(format!("the built-in arm `{}` needs {what}", first.name));
    if scenario.seeder().is_some() {
        return Err(missing("a [model] in place of the trainer's `seed_command`"));
    }
    let config = model_config(scenario.model.as_ref().ok_or_else(|| missing("a [model]"))?)?;
    let plain =
        scenario.training().ok_or_else(|| missing("[data], and [train] with `steps` and `lr`"))?;
    let table = config.table();
    let check = |training: &Training| {
        scenario.arms().filter(|arm| arm.is_built_in()).try_for_each(|arm| {
            let refuse = |problem| arm.place.refuse(format!("`{}`: {problem}", arm.name));
            arm.strategies()
                .try_for_each(|strategy| check_fit(&table, training, &strategy))
                .map_err(refuse)
        })
    };
    // Pieces can be chosen only for layouts that fit.
    check(&plain)?;
    let training = training(scenario).unwrap_or(plain);
    check(&training)?;

    for arm in to_run.filter(|arm| arm.is_built_in()) {
        if let Some((resume, steps)) =
            arm.resume.zip(steps).filter(|(resume, steps)| resume.step >= *steps)
        {
            return Err(arm.place.refuse(format!(
                "`{}` resumes after step {}, and the run has {steps} steps; resume earlier",
                arm.name, resume.step
            )));
        }
        let needed =
            arm.strategies().map(|it| estimate_bytes(&config, &training, &it)).fold(0.0, f64::max);
        if let Some(memory) = machine.memory(arm).filter(|&memory| needed > memory) {
            return Err(arm.place.refuse(format!(
                "`{}` needs about {:.1} GiB of memory, and {:.1} GiB is available; lower seq_len or \
                 global_batch, or use microbatches, recompute or a smaller model",
                arm.name,
                needed / GIB,
                memory / GIB
            )));
        }
    }
    Ok(())
}

impl Seed {
    fn open(folder: &Path) -> Result<Self, SpecError> {
        let files = checkpoint_files(folder)?;
        let weights = TensorSet::open(&files)?;
        let digests = weights.names().map(|name| {
            // Another architecture may keep integers beside its weights.
            let values = weights.read(name).map(|tensor| digest::of_floats(0, &tensor.values));
            digest::of_text(name) ^ values.unwrap_or_default()
        });
        let config = data::config_json(folder).to_string();
        Ok(Self {
            folder: folder.to_owned(),
            digest: digest::hex(digest::of_list(digests)),
            config_digest: digest::hex(digest::of_text(&config)),
            files,
        })
    }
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
            (Some(folder), _) => {
                (Some(Seed::open(folder).map_err(bad_input)?), Checkpoint::open(folder).ok())
            }
            (None, Some(model)) => {
                let (seed, checkpoint) = open_model(scenario, model, scratch)?;
                (Some(seed), checkpoint)
            }
            (None, None) => (None, None),
        };
        let folder = seed.as_ref().map(|seed| seed.folder.as_path());
        let stream =
            scenario.data.as_ref().map(|data| Stream::prepare(data, steps, folder, scratch));
        let (stream, training) = (stream.transpose()?.flatten(), training(scenario));
        let built_in = checkpoint.zip(stream.as_ref()).zip(training.clone()).map(
            |((checkpoint, stream), training)| BuiltIn {
                table: checkpoint.config.table(),
                checkpoint,
                tokens: stream.path.clone(),
                training,
            },
        );
        for arm in scenario.arms() {
            if let Some((fault, built_in)) = arm.fault().zip(built_in.as_ref()) {
                let job = Job { resume: arm.resume, ..built_in.job(arm.strategy, steps) };
                fault.check_host(&job).map_err(|problem| arm.place.refuse(problem))?;
            }
        }
        Ok(Self { seed, stream, training, built_in })
    }
}

pub(crate) fn draw_checkpoint(
    config: &ModelConfig,
    seed: u64,
    folder: &Path,
) -> Result<Checkpoint> {
    let needed =
        8.0 * config.table().params.iter().map(|param| param.elements() as f64).sum::<f64>();
    if let Some(memory) = super::available_memory().filter(|&memory| needed > memory) {
        return Err(bad_input(format!(
            "drawing this model needs {:.1} GiB of memory, and {:.1} GiB is available; use a smaller one",
            needed / GIB,
            memory / GIB
        )));
    }
    Checkpoint::draw(config, seed, folder).map_err(crate::exit::could_not_run)
}

fn open_model(
    scenario: &Scenario,
    model: &Model,
    scratch: &Path,
) -> Result<(Seed, Option<Checkpoint>)> {
    let refuse = |error: SpecError| model.place.refuse(error);
    let (folder, checkpoint) = match &model.source {
        ModelSource::Checkpoint(folder) if scenario.arms().any(Arm::is_built_in) => {
            (folder.clone(), Some(Checkpoint::open(folder).map_err(refuse)?))
        }
        ModelSource::Checkpoint(folder) => (folder.clone(), Checkpoint::open(folder).ok()),
        ModelSource::Preset(_) | ModelSource::Config(_) => {
            let folder = scratch.join("seed");
            let checkpoint = draw_checkpoint(&model_config(model)?, model.seed, &folder)?;
            (folder, Some(checkpoint))
        }
    };
    Ok((Seed::open(&folder).map_err(refuse)?, checkpoint))
}

impl super::Study {
    pub(crate) fn info(&self) -> ScenarioInfo {
        let (scenario, inputs) = (&self.scenario, self.prepared());
        let model = scenario.model.as_ref().map(|model| match &model.source {
            ModelSource::Preset(name) => format!("{name}, seed {}", model.seed),
            ModelSource::Config(path) => format!("{}, seed {}", path.display(), model.seed),
            ModelSource::Checkpoint(folder) => folder.display().to_string(),
        });
        let stream = inputs.and_then(|inputs| inputs.stream.as_ref());
        ScenarioInfo {
            name: scenario.name.clone(),
            path: scenario.path.display().to_string(),
            model,
            checkpoint_digest: inputs.and_then(|inputs| Some(inputs.seed.as_ref()?.digest.clone())),
            data: stream.map(|stream| stream.description.clone()),
            data_digest: stream.map(|stream| stream.digest.clone()),
            settings: inputs.and_then(|inputs| inputs.training.clone()),
        }
    }
}
