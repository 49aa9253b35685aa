//! What an arm declares about the way it trains.

use serde::{Deserialize, Serialize};

use crate::layout::Layout;
use crate::names::named_enum;

named_enum! {
    /// The type that an arm computes in, ordered from the coarsest to the finest.
    Precision {
        /// Mixed precision: bf16 in forward and backward, with fp32 master weights.
        Bf16 = "bf16",
        /// As `bf16` but in IEEE half precision, with a dynamic loss scale.
        Fp16 = "fp16",
        /// IEEE single precision, never TF32.
        Fp32 = "fp32",
        /// Double precision, as a reference.
        Fp64 = "fp64",
    }
}

named_enum! {
    /// The order in which pipeline stages run their microbatches.
    Schedule {
        /// After a warm-up, one forward and one backward in turn.
        OneForwardOneBackward = "1f1b",
        /// Every forward, and then every backward.
        GPipe = "gpipe",
        /// As `1f1b`, with two stages on each rank.
        Interleaved = "interleaved",
    }
}

/// What ddp ranks shard among themselves: a stage of ZeRO. It is written as that stage's number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(into = "u8", try_from = "u8")]
#[non_exhaustive]
pub enum Zero {
    /// Nothing.
    #[default]
    Off = 0,
    /// The master weights and the optimizer's moments.
    Optimizer = 1,
    /// Those, and the reduced gradients.
    Gradients = 2,
}

impl Zero {
    /// Whether it is plain ddp.
    pub fn is_off(&self) -> bool {
        *self == Self::Off
    }
}

impl From<Zero> for u8 {
    fn from(zero: Zero) -> Self {
        zero as Self
    }
}

impl TryFrom<u8> for Zero {
    type Error = String;

    fn try_from(stage: u8) -> Result<Self, String> {
        let stages = [Self::Off, Self::Optimizer, Self::Gradients];
        let known = stages.get(usize::from(stage)).copied();
        known.ok_or_else(|| format!("`zero` must be 0, 1 or 2, not {stage}; stage 3 is `fsdpN`"))
    }
}

/// A layout with its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Strategy {
    /// How many ranks each axis has.
    pub layout: Layout,
    /// Of forward and backward.
    pub precision: Precision,
    /// Of the sums of gradients over ranks.
    pub reduce_precision: Precision,
    /// Whether FSDP frees gathered weights after forward, and gathers them again in backward.
    pub reshard_after_forward: bool,
    /// The parts that a rank's share of the batch is run in.
    pub microbatches: usize,
    /// Whether tp ranks split the tokens between their blocks of matrix products.
    pub sequence_parallel: bool,
    /// Whether the loss is taken from logits that stay sharded over tp.
    pub loss_parallel: bool,
    /// Whether backward runs each block's forward again, in place of keeping its activations.
    pub recompute: bool,
    /// Applies under pp.
    pub schedule: Schedule,
}

impl Strategy {
    /// The layout with every option at its default.
    pub fn new(layout: Layout, precision: Precision) -> Self {
        Self {
            layout,
            precision,
            reduce_precision: match precision {
                Precision::Bf16 | Precision::Fp16 | Precision::Fp32 => Precision::Fp32,
                Precision::Fp64 => Precision::Fp64,
            },
            reshard_after_forward: true,
            microbatches: layout.pp,
            sequence_parallel: false,
            loss_parallel: false,
            recompute: false,
            schedule: Schedule::OneForwardOneBackward,
        }
    }

    /// The options that are not at their default, as a scenario spells them.
    pub fn changed_options(&self) -> Vec<(&'static str, String)> {
        let spelt = |it: &Self| {
            [
                ("reduce_precision", format!("\"{}\"", it.reduce_precision)),
                ("reshard_after_forward", it.reshard_after_forward.to_string()),
                ("microbatches", it.microbatches.to_string()),
                ("sequence_parallel", it.sequence_parallel.to_string()),
                ("loss_parallel", it.loss_parallel.to_string()),
                ("recompute", it.recompute.to_string()),
                ("schedule", format!("\"{}\"", it.schedule)),
            ]
        };
        let defaults = spelt(&Self::new(self.layout, self.precision));
        spelt(self).into_iter().filter(|option| !defaults.contains(option)).collect()
    }

    /// The coarsest precision that any of its arithmetic has.
    pub fn coarsest_precision(&self) -> Precision {
        self.precision.min(self.reduce_precision)
    }

    /// The number of pipeline stages, counting each of a rank's interleaved chunks.
    pub fn stages(&self) -> usize {
        match self.schedule {
            Schedule::Interleaved if self.layout.pp > 1 => 2 * self.layout.pp,
            _ => self.layout.pp,
        }
    }

    /// The layers of one stage. Stage `s` runs on pipeline rank `s % pp`.
    pub fn stage_layers(&self, stage: usize, layers: usize) -> std::ops::Range<usize> {
        stage * layers / self.stages()..(stage + 1) * layers / self.stages()
    }
}

/// Train through `step` under `layout`, save, and go on under the arm's own layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Resume {
    /// The last step before the save.
    pub step: usize,
    /// What those steps are trained under.
    pub layout: Layout,
}

impl Resume {
    /// How an arm whose strategy is `own` trains before it saves.
    pub fn strategy(&self, own: Strategy) -> Strategy {
        if self.layout == own.layout {
            return own;
        }
        let defaults = Strategy::new(self.layout, own.precision);
        Strategy { reduce_precision: own.reduce_precision, ..defaults }
    }

    /// The same for its stage of ZeRO, which is an option of its `own` layout.
    pub fn zero(&self, own: Layout, zero: Zero) -> Zero {
        if self.layout == own { zero } else { Zero::Off }
    }
}

/// How an arm says that it trained.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Declared {
    /// Its own layout and options.
    pub strategy: Strategy,
    /// What came before those, if it resumed.
    pub resume: Option<Resume>,
    /// Whether the precision was stated, and not assumed.
    pub states_precision: bool,
}

impl Declared {
    /// The strategy that `step` was trained under.
    pub fn at(&self, step: i64) -> Strategy {
        match self.resume {
            Some(resume) if step <= resume.step as i64 => resume.strategy(self.strategy),
            _ => self.strategy,
        }
    }
}
