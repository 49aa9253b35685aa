//! What the judge needs beyond two records: how far honest rounding moves this model, and what to
//! hold each of the candidate's probes to.

mod from_engine;
mod from_variants;

use std::sync::Arc;

use parity_judge::{Band, Comparison};
use parity_schema::arm::Precision;
use parity_schema::record::Record;

pub(crate) use self::from_variants::bound_by_variants;
use super::arms::{Arms, Run, Setting};
use crate::scenario::{Arm, Pair};

pub(super) struct Evidence {
    pub(super) band: Band,
    pub(super) comparisons: Vec<Comparison>,
    pub(super) notes: Vec<String>,
    /// The replays whose files the comparisons name.
    _replays: Vec<Arc<Run>>,
}

/// A pair, trained.
#[derive(Clone, Copy)]
pub(super) struct Trial<'a> {
    pub(super) arms: &'a Arms<'a>,
    pub(super) setting: Setting<'a>,
    pub(super) pair: &'a Pair,
    pub(super) baseline: (&'a Arm, &'a Record),
    pub(super) candidate: &'a Record,
}

impl Trial<'_> {
    /// A pair is judged by the coarser of its precisions, and by fp32 at the finest.
    fn precision(&self) -> Precision {
        self.baseline
            .0
            .strategy
            .precision
            .min(self.pair.candidate.strategy.precision)
            .min(Precision::Fp32)
    }

    /// As `precision`, counting that of the reductions too.
    fn coarsest(&self) -> Precision {
        [self.baseline.0, &self.pair.candidate]
            .iter()
            .map(|arm| arm.strategy.coarsest_precision())
            .fold(self.precision(), Ord::min)
    }

    pub(super) fn evidence(&self) -> Result<Evidence, String> {
        match self.pair.noise.is_empty() && self.setting.inputs.built_in.is_some() {
            true => from_engine::gather(self),
            false => from_variants::gather(self),
        }
    }
}

fn finer(precision: Precision) -> Precision {
    if precision == Precision::Bf16 { Precision::Fp32 } else { Precision::Fp64 }
}

/// The two changes to the starting weights that stand for a precision's rounding.
fn perturbations(precision: Precision) -> [(u64, f64); 2] {
    let relative = if precision == Precision::Bf16 { 2f64.powi(-9) } else { 2f64.powi(-23) };
    [(1, relative), (2, relative)]
}
