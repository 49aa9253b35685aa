//! `[model]`, `[data]`, `[train]` and `[trainer.NAME]`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use parity_schema::recipe::Recipe;
use parity_schema::settings::{Arithmetic, Kernels, Training};
use serde::Serialize;
use serde_json::{Value, json};

use super::Location;
use super::file::{DataTable, ModelTable, TrainTable, TrainerTable};
use super::reader::{Reader, key};
use super::shapes::{Located, Table};
use super::values::Text;
use crate::Result;

/// Long enough for a short run of a real model, and short enough to end a hang the same night.
const DEFAULT_TRAINER_TIMEOUT: Duration = Duration::from_secs(3600);

pub(crate) struct Model {
    pub(crate) source: ModelSource,
    pub(crate) seed: u64,
    /// Present if only so many are to be trained.
    pub(crate) layers: Option<usize>,
    pub(crate) location: Location,
}

pub(crate) enum ModelSource {
    Preset(String),
    Config(PathBuf),
    Checkpoint(PathBuf),
}

impl ModelSource {
    pub(crate) fn path(&self) -> Option<PathBuf> {
        match self {
            Self::Preset(_) => None,
            Self::Config(path) | Self::Checkpoint(path) => Some(path.clone()),
        }
    }
}

pub(crate) struct Data {
    pub(crate) source: DataSource,
    pub(crate) seq_len: usize,
    pub(crate) global_batch: usize,
    pub(crate) ignore_id: Option<i64>,
    pub(crate) document_end: Option<u32>,
    /// For a model whose config is not at hand.
    pub(crate) vocab: Option<usize>,
    pub(crate) location: Location,
}

pub(crate) enum DataSource {
    Stream { seed: u64 },
    Tokens(PathBuf),
    Text(PathBuf),
}

/// `[train]`. A scenario of trainers may leave out the rate, and the data.
pub(crate) struct Train {
    lr: Option<f64>,
    /// All but the rate and the data's sizes.
    rest: Training,
    /// But for what `[data]` says.
    pub(super) recipe: Recipe,
    pub(crate) is_exact: bool,
    pub(crate) kernels: Kernels,
}

/// A command's template. Its strings hold placeholders.
#[derive(Serialize)]
pub(crate) struct Trainer {
    pub(crate) command: Vec<String>,
    /// Present if the Python package is to attach to it.
    pub(crate) attach: Option<Attach>,
    pub(crate) seed_command: Option<Vec<String>>,
    /// Commands that must succeed, or its pairs are skipped.
    pub(crate) needs: Vec<Vec<String>>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) cwd: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) platform: Option<String>,
    pub(crate) outputs: Outputs,
    #[serde(skip)]
    pub(crate) location: Location,
}

/// How a script is attached to.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Attach {
    pub(crate) controls: Controls,
    /// Whether, as a candidate, it starts from the baseline's weights.
    pub(crate) shares_weights: bool,
}

/// What is changed in an attached script, so that two layouts of it can be compared.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Controls {
    pub(crate) seed: bool,
    pub(crate) deterministic: bool,
    pub(crate) no_dropout: bool,
    pub(crate) no_shuffle: bool,
}

/// Where a trainer's files will be: the keys of a recorded arm.
#[derive(Serialize)]
pub(crate) struct Outputs {
    pub(crate) record: Option<String>,
    pub(crate) log: Option<String>,
    pub(crate) metric: Option<String>,
    pub(crate) pattern: Option<String>,
    pub(crate) gradients: Option<String>,
    pub(crate) trace: Option<String>,
}

impl Reader<'_> {
    pub(super) fn model(&self, located: Located<Table<ModelTable>>) -> Result<Model> {
        let ModelTable { preset, checkpoint, config, seed, layers } = located.value.0;
        let given = self.at_most_one(&[
            key("preset", &preset),
            key("checkpoint", &checkpoint),
            key("config", &config),
        ])?;
        let location = self.source.locate(given.map_or(located.offset, |key| key.offset));
        let source = match (preset, checkpoint, config) {
            (Some(preset), ..) => ModelSource::Preset(preset.value.0.0),
            (_, Some(folder), _) => ModelSource::Checkpoint(self.path(&folder.value)),
            (.., Some(config)) => ModelSource::Config(self.path(&config.value)),
            (None, None, None) => {
                let problem = "[model] needs a `preset`, a `checkpoint` or a `config`";
                return Err(location.refuse(problem));
            }
        };
        let seed = seed.map_or(0, |seed| seed.0 as u64);
        Ok(Model { source, seed, layers: layers.map(|layers| layers.size()), location })
    }

    pub(super) fn train(&self, table: TrainTable) -> Result<Train> {
        let offset = table.kernels.as_ref().map(|kernels| kernels.offset);
        let train = Train::new(table);
        if train.is_exact && train.kernels == Kernels::Cublas {
            let problem = "cuBLAS has no exact arithmetic; remove `kernels` or `arithmetic`";
            return Err(self.source.refuse(offset.unwrap_or(0), problem));
        }
        Ok(train)
    }

    pub(super) fn data(&self, located: Located<Table<DataTable>>) -> Result<Data> {
        let DataTable { tokens, text, seed, seq_len, global_batch, ignore_id, document_end, vocab } =
            located.value.0;
        let given =
            self.at_most_one(&[key("tokens", &tokens), key("text", &text), key("seed", &seed)])?;
        let source = match (tokens, text) {
            (Some(tokens), _) => DataSource::Tokens(self.path(&tokens.value)),
            (_, Some(text)) => DataSource::Text(self.path(&text.value)),
            (None, None) => DataSource::Stream { seed: seed.map_or(0, |seed| seed.value.0 as u64) },
        };
        Ok(Data {
            source,
            seq_len: seq_len.size(),
            global_batch: global_batch.size(),
            ignore_id: ignore_id.map(|id| id.0),
            document_end: document_end.map(|id| id.0 as u32),
            vocab: vocab.map(|vocab| vocab.size()),
            location: self.source.locate(given.map_or(located.offset, |key| key.offset)),
        })
    }

    pub(super) fn variables(
        &self,
        table: Option<&BTreeMap<String, Located<Text>>>,
    ) -> Result<BTreeMap<String, String>> {
        let mut env = BTreeMap::new();
        for (name, Located { value, offset }) in table.into_iter().flatten() {
            if name.is_empty() || name.contains(['=', '\0']) {
                let problem = "this cannot be the name of an environment variable";
                return Err(self.source.refuse(*offset, problem));
            }
            env.insert(name.clone(), value.0.clone());
        }
        Ok(env)
    }

    fn attach(&self, table: &TrainerTable) -> Result<Option<Attach>> {
        let is_on = |switch: &Option<Located<bool>>| switch.as_ref().is_some_and(|it| it.value);
        let Some(attach) = table.attach.as_ref().filter(|attach| attach.value) else {
            let switches = [
                key("keep_seeds", &table.keep_seeds),
                key("keep_kernels", &table.keep_kernels),
                key("keep_dropout", &table.keep_dropout),
                key("keep_shuffle", &table.keep_shuffle),
                key("share_weights", &table.share_weights),
            ];
            self.forbid(&switches, "a trainer without `attach = true`")?;
            return Ok(None);
        };
        let outputs = [
            &table.log,
            &table.record,
            &table.metric,
            &table.pattern,
            &table.gradients,
            &table.trace,
        ];
        if outputs.iter().any(|output| output.is_some()) {
            let problem =
                "parity records an attached trainer itself; remove the keys that name its files";
            return Err(self.source.refuse(attach.offset, problem));
        }
        let controls = Controls {
            seed: !is_on(&table.keep_seeds),
            deterministic: !is_on(&table.keep_kernels),
            no_dropout: !is_on(&table.keep_dropout),
            no_shuffle: !is_on(&table.keep_shuffle),
        };
        Ok(Some(Attach { controls, shares_weights: is_on(&table.share_weights) }))
    }

    pub(super) fn trainer(&self, table: TrainerTable) -> Result<Trainer> {
        let env = self.variables(table.env.as_ref())?;
        let attach = self.attach(&table)?;
        let string = |text: Option<Text>| text.map(|text| text.0);
        let timeout = table.timeout.map(|seconds| Duration::from_secs_f64(seconds.0));
        Ok(Trainer {
            command: table.command.value.0,
            attach,
            seed_command: table.seed_command.map(|words| words.0),
            needs: table.needs.into_iter().flatten().map(|words| words.0).collect(),
            env,
            cwd: string(table.cwd),
            timeout: timeout.unwrap_or(DEFAULT_TRAINER_TIMEOUT),
            platform: string(table.platform),
            outputs: Outputs {
                record: string(table.record),
                log: string(table.log),
                metric: string(table.metric),
                pattern: string(table.pattern),
                gradients: string(table.gradients),
                trace: string(table.trace),
            },
            location: self.source.locate(table.command.offset),
        })
    }
}

impl Train {
    fn new(table: TrainTable) -> Self {
        let defaults = Training::new(0, 0, table.steps.size(), 0.0);
        let rest = Training {
            warmup_steps: table.warmup_steps.map_or(defaults.warmup_steps, |steps| steps.size()),
            decay: table.decay.map_or(defaults.decay, |decay| decay.0),
            betas: table.betas.map_or(defaults.betas, |betas| betas.0),
            eps: table.eps.map_or(defaults.eps, |eps| eps.0),
            weight_decay: table.weight_decay.map_or(defaults.weight_decay, |rate| rate.0),
            clip_norm: table.clip_norm.map_or(defaults.clip_norm, |norm| norm.0),
            load_balance_rate: table
                .load_balance_rate
                .map_or(defaults.load_balance_rate, |it| it.0),
            ..defaults
        };
        let mut recipe = Recipe::default();
        recipe.aux_loss_coef = table.aux_loss_coef.map_or(recipe.aux_loss_coef, |it| it.0);
        recipe.initial_loss_scale =
            table.initial_loss_scale.map_or(recipe.initial_loss_scale, |it| it.0);
        recipe.loss_scale_window =
            table.loss_scale_window.map_or(recipe.loss_scale_window, |it| it.size());
        let is_exact = table.arithmetic.is_some_and(|name| name.0 == Arithmetic::Exact);
        let kernels = table.kernels.map_or(Kernels::Auto, |name| name.value.0);
        Self { lr: table.lr.map(|lr| lr.0), rest, recipe, is_exact, kernels }
    }

    /// The contract's defaults, for a trainer whose scenario has no `[train]`.
    pub(crate) fn unstated() -> Self {
        Self {
            lr: None,
            rest: Training::new(0, 0, 0, 0.0),
            recipe: Recipe::default(),
            is_exact: false,
            kernels: Kernels::Auto,
        }
    }

    /// The length of the schedule.
    pub(crate) fn steps(&self) -> usize {
        self.rest.steps
    }

    /// `None` without a rate.
    pub(super) fn training(&self, data: &Data) -> Option<Training> {
        let Data { seq_len, global_batch, ignore_id, .. } = *data;
        Some(Training { lr: self.lr?, seq_len, global_batch, ignore_id, ..self.rest.clone() })
    }

    /// As the fields of a [`Training`], with null for a rate that is not given and 0 for the sizes.
    pub(crate) fn to_json(&self) -> Value {
        let mut settings = json!(self.rest);
        settings["lr"] = json!(self.lr);
        settings
    }
}
