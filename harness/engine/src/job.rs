//! What the engine is asked to do.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use parity_nn::Failure;
use parity_schema::arm::{Resume, Strategy};
use parity_schema::settings::Training;
use parity_spec::{Checkpoint, ModelConfig, Table, TensorSet, Tokens};
use serde::{Deserialize, Serialize};

use crate::Fault;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The model's `config.json`.
    pub config: serde_json::Value,
    pub weights: Vec<PathBuf>,
    /// A `.npy` file.
    pub tokens: PathBuf,
    pub training: Training,
    pub strategy: Strategy,
    pub resume: Option<Resume>,
    pub fault: Option<Fault>,
    /// Counted from 1. The optimizer starts fresh at the first.
    pub steps: RangeInclusive<usize>,
    /// The steps whose whole gradients and routing are kept.
    pub probes: Vec<usize>,
    /// Whether to record digests, replicas and traces, and each probe's weights and audit.
    pub watched: bool,
    pub perturbation: Option<Perturbation>,
    /// A probe's routing, which the first step follows in place of its own.
    pub pinned_routing: Vec<PathBuf>,
    /// The step at which every op's output and gradient is digested.
    pub tapped_step: Option<usize>,
    /// Tells runs of one arm apart. Only a fault may depend on it.
    pub attempt: usize,
    /// Receives the probes' tensors and the saved state.
    pub folder: PathBuf,
}

/// Moves each starting weight up or down by `relative` of its size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Perturbation {
    pub seed: u64,
    pub relative: f64,
}

impl Job {
    /// An honest, unwatched run of the whole schedule.
    pub fn new(
        checkpoint: &Checkpoint,
        tokens: PathBuf,
        training: Training,
        strategy: Strategy,
        folder: PathBuf,
    ) -> Self {
        Self {
            config: checkpoint.config.json.clone(),
            weights: checkpoint.files.clone(),
            tokens,
            steps: 1..=training.steps,
            training,
            strategy,
            resume: None,
            fault: None,
            probes: Vec::new(),
            watched: false,
            perturbation: None,
            pinned_routing: Vec::new(),
            tapped_step: None,
            attempt: 0,
            folder,
        }
    }

    /// A resumed job is two segments, and any other is one.
    pub(crate) fn segments(&self) -> Vec<Segment> {
        let whole = Segment { job: self.clone(), saves: false, loads: None };
        let (first, last) = self.steps.clone().into_inner();
        let Some(resume) = self.resume.filter(|resume| resume.step >= first) else {
            return vec![whole];
        };
        let before = Self {
            strategy: resume.strategy(self.strategy),
            steps: first..=last.min(resume.step),
            // A fault belongs to the arm's own layout.
            fault: self.fault.filter(|_| resume.layout == self.strategy.layout),
            ..self.clone()
        };
        if last <= resume.step {
            return vec![Segment { job: before, ..whole }];
        }
        let after = Self { steps: resume.step + 1..=last, perturbation: None, ..self.clone() };
        vec![
            Segment { job: before, saves: true, loads: None },
            Segment {
                job: after,
                saves: false,
                loads: Some(crate::saved_state::folder(&self.folder)),
            },
        ]
    }
}

/// Steps that are trained under one layout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub(crate) job: Job,
    pub(crate) saves: bool,
    /// The saved state to start from, in place of the job's weights.
    pub(crate) loads: Option<PathBuf>,
}

/// A segment's files, opened. Ranks in one process share them.
pub(crate) struct Inputs {
    pub(crate) config: ModelConfig,
    pub(crate) table: Table,
    /// The weights and, after a resume, their two moments.
    pub(crate) state: Vec<TensorSet>,
    pub(crate) tokens: Tokens,
    pub(crate) pinned_routing: TensorSet,
}

impl Inputs {
    pub(crate) fn open(Segment { job, loads, .. }: &Segment) -> Result<Self, Failure> {
        let config = ModelConfig::from_json(job.config.clone()).map_err(Failure)?;
        let state = match loads {
            Some(folder) => crate::saved_state::open(folder, job.steps.start() - 1)?,
            None => vec![TensorSet::open(&job.weights)?],
        };
        let needed = job.steps.end() * job.training.global_batch * job.training.seq_len + 1;
        Ok(Self {
            tokens: Tokens::read_npy(&job.tokens, config.vocab, needed)?,
            pinned_routing: TensorSet::open(&job.pinned_routing)?,
            table: config.table(),
            config,
            state,
        })
    }
}
