//! What the engine is asked to do.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, RangeInclusive};
use std::path::PathBuf;

use parity_judge::Perturbation;
use parity_nn::Failure;
use parity_schema::arm::{Resume, Strategy, Zero};
use parity_schema::optimizer::{AdamWState, StateSlot};
use parity_schema::recipe::Recipe;
use parity_schema::settings::Training;
use parity_spec::{Checkpoint, ModelConfig, Table, TensorSet, Tokens};
use serde::{Deserialize, Serialize};

use crate::scaler::Scaler;
use crate::{Fault, saved_state};

/// One run of one arm: what to train, under which layout, and what to record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The model's `config.json`.
    pub config: serde_json::Value,
    /// The safetensors files that together hold the starting weights.
    pub weights: Vec<PathBuf>,
    /// A `.npy` file of token ids.
    pub tokens: PathBuf,
    /// The batch's shape, the optimizer's settings and the learning-rate schedule.
    pub training: Training,
    /// The layout that the run ends under, with its options.
    pub strategy: Strategy,
    /// Where to save, stop and load again, and the layout until then.
    pub resume: Option<Resume>,
    /// The bug to plant. Without one, the run is honest.
    pub fault: Option<Fault>,
    /// Counted from 1. The optimizer starts fresh at the first.
    pub steps: RangeInclusive<usize>,
    /// The steps whose whole gradients and routing are kept, with a sample of their activations.
    pub probes: Vec<usize>,
    /// Whether to record digests, replicas and traces, and each probe's weights and audit.
    pub watched: bool,
    /// Noise for the starting weights, to measure how fast nearby runs drift apart.
    pub perturbation: Option<Perturbation>,
    /// A probe's routing, which the first step follows in place of its own.
    pub pinned_routing: Vec<PathBuf>,
    /// The step at which every op's output and gradient is digested.
    pub tapped_step: Option<usize>,
    /// Tells runs of one arm apart, for a caller that keeps them. The engine does not read it.
    pub attempt: usize,
    /// Receives the probes' tensors and the saved state.
    pub folder: PathBuf,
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
}

/// A [`Job`], with the settings that it lacks. A program may spell out every field of that type, so it
/// cannot grow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ArmJob {
    /// Its fields can be read and set through this type too.
    pub job: Job,
    /// Packing, the auxiliary loss and the loss scale.
    pub recipe: Recipe,
    /// What ddp ranks shard.
    pub zero: Zero,
    /// Steps that make no update, as another run's did not. In fp16 each is tried at its loss scale
    /// here, and the run's own scale stays as it was.
    pub forced_skips: BTreeMap<usize, f64>,
}

impl From<Job> for ArmJob {
    fn from(job: Job) -> Self {
        Self { job, recipe: Recipe::default(), zero: Zero::Off, forced_skips: BTreeMap::new() }
    }
}

impl Deref for ArmJob {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}

impl DerefMut for ArmJob {
    fn deref_mut(&mut self) -> &mut Job {
        &mut self.job
    }
}

impl ArmJob {
    /// A resumed job is two segments, and any other is one.
    pub(crate) fn segments(&self) -> Vec<Segment> {
        let whole = Segment { job: self.clone(), saves: false, loads: None };
        let (first, last) = self.steps.clone().into_inner();
        let resume = match self.resume {
            Some(resume) if resume.step >= first => resume,
            _ => return vec![whole],
        };
        let mut before = self.clone();
        before.strategy = resume.strategy(self.strategy);
        before.zero = resume.zero(self.strategy.layout, self.zero);
        before.steps = first..=last.min(resume.step);
        // A fault belongs to the arm's own layout.
        before.fault = self.fault.filter(|_| resume.layout == self.strategy.layout);
        if last <= resume.step {
            return vec![Segment { job: before, ..whole }];
        }
        let mut after = self.clone();
        after.steps = resume.step + 1..=last;
        after.perturbation = None;
        vec![
            Segment { job: before, saves: true, loads: None },
            Segment { job: after, saves: false, loads: Some(saved_state::folder(&self.folder)) },
        ]
    }
}

/// Steps that are trained under one layout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub(crate) job: ArmJob,
    pub(crate) saves: bool,
    /// The saved state to start from, in place of the job's weights.
    pub(crate) loads: Option<PathBuf>,
}

/// The whole tensors that a segment starts from.
pub(crate) enum InitialState {
    /// The job's weights. The moments start at zero.
    Fresh(TensorSet),
    Resumed(AdamWState<TensorSet>),
}

impl InitialState {
    pub(crate) fn weights(&self) -> &TensorSet {
        match self {
            Self::Fresh(weights) => weights,
            Self::Resumed(state) => &state.weight,
        }
    }

    /// `None` for a slot that starts at zero.
    pub(crate) fn slot(&self, slot: StateSlot) -> Option<&TensorSet> {
        match (self, slot) {
            (Self::Fresh(weights), StateSlot::Weight) => Some(weights),
            (Self::Fresh(_), StateSlot::ExpAvg | StateSlot::ExpAvgSq) => None,
            (Self::Resumed(state), _) => Some(state.slot(slot)),
        }
    }
}

/// A segment's files, opened. Ranks in one process share them.
pub(crate) struct SegmentFiles {
    pub(crate) config: ModelConfig,
    pub(crate) table: Table,
    pub(crate) state: InitialState,
    /// Present if it resumes a run in fp16.
    pub(crate) saved_scaler: Option<Scaler>,
    pub(crate) tokens: Tokens,
    pub(crate) pinned_routing: TensorSet,
}

impl SegmentFiles {
    pub(crate) fn open(Segment { job, loads, .. }: &Segment) -> Result<Self, Failure> {
        let config = ModelConfig::from_json(job.config.clone()).map_err(Failure)?;
        let table = config.table();
        let (state, saved_scaler) = match loads {
            Some(folder) => {
                let saved = saved_state::open(folder, job.steps.start() - 1)?;
                (InitialState::Resumed(saved.tensors), saved.scaler)
            }
            None => (InitialState::Fresh(table.open_weights(&job.weights)?), None),
        };
        let needed = job.steps.end() * job.training.global_batch * job.training.seq_len + 1;
        Ok(Self {
            tokens: Tokens::read_npy(&job.tokens, config.vocab, needed)?,
            pinned_routing: TensorSet::open(&job.pinned_routing)?,
            table,
            config,
            state,
            saved_scaler,
        })
    }
}
