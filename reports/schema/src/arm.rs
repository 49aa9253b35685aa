//! What an arm declares about the way it trains.

use serde::{Deserialize, Serialize};

use crate::layout::Layout;
use crate::names::named_enum;

named_enum! {
    /// Ordered from the coarsest to the finest.
    Precision {
        Bf16 = "bf16",
        Fp32 = "fp32",
        Fp64 = "fp64",
    }
}

named_enum! {
    /// The order in which pipeline stages run their microbatches.
    Schedule {
        OneForwardOneBackward = "1f1b",
        GPipe = "gpipe",
        Interleaved = "interleaved",
    }
}

/// A layout with its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Strategy {
    pub layout: Layout,
    pub precision: Precision,
    pub reduce_precision: Precision,
    pub reshard_after_forward: bool,
    pub microbatches: usize,
    pub sequence_parallel: bool,
    pub loss_parallel: bool,
    pub recompute: bool,
    pub schedule: Schedule,
}

impl Strategy {
    /// The layout with every option at its default.
    pub fn new(layout: Layout, precision: Precision) -> Self {
        Self {
            layout,
            precision,
            reduce_precision: precision.max(Precision::Fp32),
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
    pub step: usize,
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
}
