//! Real trainers' bugs, replayed. The `catalogue` says what each is and needs, and `planted` is
//! all of their code.

mod catalogue;
mod planted;

use std::fmt;
use std::str::FromStr;

use parity_nn::ActivationLabel;
use parity_schema::arm::{Precision, Strategy, Zero};
use parity_schema::settings::Training;
use parity_spec::Placement;
use serde::{Deserialize, Serialize};

pub use self::catalogue::Fault;
use self::catalogue::Need;
use crate::job::{ArmJob, Job, Segment, SegmentFiles};

/// The arm that a fault is planted in.
struct TargetArm<'a> {
    job: &'a ArmJob,
    inputs: SegmentFiles,
}

impl TargetArm<'_> {
    fn has(&self, need: Need) -> bool {
        let Job { strategy, training, .. } = &self.job.job;
        let layout = self.job.strategy.layout;
        let is_exact = training.pieces.is_some();
        match need {
            Need::TwoRanks => layout.ranks() > 1,
            Need::DataParallel => layout.data_parallel() > 1,
            Need::Ddp => layout.ddp > 1,
            Need::Fsdp => layout.fsdp > 1,
            Need::FsdpOrTp => layout.fsdp > 1 || layout.tp > 1,
            Need::Tp => layout.tp > 1,
            Need::Cp => layout.cp > 1,
            Need::Pp => layout.pp > 1,
            Need::Ep => layout.ep > 1,
            Need::ShardedExperts => layout.expert_fsdp() > 1,
            Need::Resharding => strategy.reshard_after_forward,
            Need::Microbatches => strategy.microbatches > 1,
            Need::SequenceParallel => strategy.sequence_parallel,
            Need::ThreeAddends => {
                [layout.ddp, layout.fsdp, layout.tp, layout.cp, strategy.microbatches]
                    .iter()
                    .any(|&it| it > 2)
            }
            Need::Native => !is_exact,
            Need::Exact => is_exact,
            Need::UnevenCounts => self.has_uneven_counts(1, layout.data_parallel()),
            Need::TwoSteps => *self.job.steps.end() > 1,
            Need::WeightDecay => training.weight_decay > 0.0,
            Need::Tied => self.inputs.config.tied,
            Need::RotaryKey => {
                let colwise_inputs = &self.inputs.table.blocks[0].colwise_inputs;
                colwise_inputs.contains(&ActivationLabel::RotaryKey.name())
            }
            Need::RoutingBias => self.has_routing_bias(),
            Need::Resume => self.job.resume.is_some(),
            Need::HeadNorms => {
                self.inputs.table.params.iter().any(|param| param.placement == Placement::PerHead)
            }
            Need::Zero2 => self.job.zero == Zero::Gradients && layout.ddp > 1,
            Need::AuxLoss => {
                self.job.recipe.aux_loss_coef > 0.0 && self.inputs.table.routing().is_some()
            }
            Need::UnevenMicrobatches => {
                self.has_uneven_counts(layout.data_parallel(), strategy.microbatches)
            }
            Need::Documents => self.has_packed_documents(),
        }
    }

    fn has_routing_bias(&self) -> bool {
        let is_set = |name: &str| match self.inputs.state.weights().read(name) {
            Ok(bias) => bias.values.iter().any(|value| *value != 0.0),
            Err(_) => false,
        };
        let mut biases =
            self.inputs.table.params.iter().filter(|it| it.placement == Placement::Buffer);
        biases.any(|bias| self.job.training.load_balance_rate > 0.0 || is_set(&bias.name))
    }

    /// The `seq_len + 1` tokens of each sequence that the run takes.
    fn sequences(&self) -> Vec<&[u32]> {
        let Training { seq_len, global_batch, .. } = self.job.training;
        let indices = 0..self.job.steps.end() * global_batch;
        indices.map(|index| self.inputs.tokens.sequence(index, seq_len)).collect()
    }

    /// Whether, in one of a batch's equal `shares`, some of its `parts` ignore more targets.
    fn has_uneven_counts(&self, shares: usize, parts: usize) -> bool {
        let Training { global_batch, ignore_id, .. } = self.job.training;
        let ignored = |sequences: &[&[u32]]| {
            let targets = sequences.iter().flat_map(|ids| &ids[1..]);
            targets.filter(|&&id| Some(i64::from(id)) == ignore_id).count()
        };
        let size = (global_batch / shares / parts).max(1);
        let counts = Vec::from_iter(self.sequences().chunks(size).map(ignored));
        counts.chunks(parts).any(|share| share.iter().any(|&count| count != share[0]))
    }

    fn has_packed_documents(&self) -> bool {
        let Some(end) = self.job.recipe.document_end else { return false };
        let last_input = self.job.training.seq_len - 1;
        self.sequences().iter().any(|ids| ids[..last_input].contains(&end))
    }
}

impl Fault {
    /// What an arm must have for it to be planted, in words.
    pub fn needs(self) -> String {
        let words: Vec<_> = self.requirements().iter().map(|need| need.words()).collect();
        if words.is_empty() { "nothing".into() } else { words.join("; ") }
    }

    /// Fails with what the arm lacks, if this fault cannot be planted in it.
    pub fn check_host(self, job: &Job) -> Result<(), String> {
        self.check_arm(&job.clone().into())
    }

    /// As [`Self::check_host`], for a job with all of its settings.
    pub fn check_arm(self, job: &ArmJob) -> Result<(), String> {
        let segment = Segment { job: job.clone(), saves: false, loads: None };
        let inputs = SegmentFiles::open(&segment).map_err(|failure| failure.0)?;
        let arm = TargetArm { job, inputs };
        match self.requirements().iter().find(|&&need| !arm.has(need)) {
            Some(need) => {
                Err(format!("the fault `{self}` needs {}, which this arm lacks", need.words()))
            }
            None => Ok(()),
        }
    }

    /// Whether it is a race, whose numbers no run need repeat.
    pub fn is_race(self) -> bool {
        matches!(self, Self::UnwaitedCollective | Self::ReadBeforeWait | Self::UnorderedSum)
    }

    /// Whether the arm's precision leaves this fault nothing to break.
    pub fn is_inert(self, strategy: &Strategy) -> bool {
        let Strategy { precision, reduce_precision, .. } = *strategy;
        match self {
            // The cast that it loses widens gradients of 16 bits.
            Self::UncastCollective => precision >= Precision::Fp32 || reduce_precision == precision,
            Self::OverflowNotSkipped | Self::GradsLeftScaled => precision != Precision::Fp16,
            _ => false,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(&fault) = Self::ALL.iter().find(|fault| fault.name() == text) {
            return Ok(fault);
        }
        let guess = parity_spec::closest(text, Self::ALL.iter().map(|fault| fault.name()));
        let guess = guess.map_or_else(String::new, |name| format!("did you mean `{name}`? "));
        Err(format!("there is no fault `{text}`; {guess}`parity faults` lists them"))
    }
}

impl Serialize for Fault {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Fault {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}
