//! Real trainers' bugs, replayed. The `catalogue` says what each is and needs, and `planted` is
//! all of their code.

mod catalogue;
mod planted;

use std::fmt;
use std::str::FromStr;

use parity_nn::ActivationLabel;
use parity_schema::arm::{Precision, Strategy};
use parity_schema::settings::Training;
use parity_spec::Placement;
use serde::{Deserialize, Serialize};

pub use self::catalogue::Fault;
use self::catalogue::Need;
use crate::job::{Job, Segment, SegmentFiles};

/// The arm that a fault is planted in.
struct TargetArm<'a> {
    job: &'a Job,
    inputs: SegmentFiles,
}

impl TargetArm<'_> {
    fn has(&self, need: Need) -> bool {
        let Job { strategy, training, .. } = self.job;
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
            Need::UnevenCounts => self.has_uneven_counts(),
            Need::TwoSteps => *self.job.steps.end() > 1,
            Need::WeightDecay => training.weight_decay > 0.0,
            Need::Tied => self.inputs.config.tied,
            Need::RotaryKey => {
                let colwise_inputs = &self.inputs.table.blocks[0].colwise_inputs;
                colwise_inputs.contains(&ActivationLabel::RotaryKey.name())
            }
            Need::RoutingBias => self.has_routing_bias(),
            Need::Resume => self.job.resume.is_some(),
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

    fn has_uneven_counts(&self) -> bool {
        let Training { seq_len, global_batch, ignore_id, .. } = self.job.training.clone();
        let ranks = self.job.strategy.layout.data_parallel();
        let held = global_batch / ranks;
        // The ignored targets of one data-parallel rank in one step. Steps count from 0 here.
        let ignored = |step: usize, rank: usize| {
            let first = (step * ranks + rank) * held;
            let sequences =
                (first..first + held).map(|it| self.inputs.tokens.sequence(it, seq_len));
            let targets = sequences.flat_map(|ids| &ids[1..]);
            targets.filter(|&&id| Some(i64::from(id)) == ignore_id).count()
        };
        let is_uneven =
            |step: usize| (1..ranks).any(|rank| ignored(step, rank) != ignored(step, 0));
        (0..*self.job.steps.end()).any(is_uneven)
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

    /// Whether the arm's precision leaves this fault nothing to break.
    pub fn is_inert(self, strategy: &Strategy) -> bool {
        if self != Self::UncastCollective {
            return false;
        }
        // The cast that it loses widens bf16 gradients.
        match (strategy.precision, strategy.reduce_precision) {
            (Precision::Bf16, Precision::Fp32 | Precision::Fp64) => false,
            (Precision::Bf16, Precision::Bf16) => true,
            (Precision::Fp32 | Precision::Fp64, _) => true,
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
