//! The layout under which the built-in engine measures a pair's noise: `single` if that fits one
//! device, and else the plainest that fits the machine.

use parity_engine::{TransportKind, estimate_device_bytes, find_misfit};
use parity_judge::ReferenceRuns;
use parity_schema::arm::{Precision, Strategy, Zero};
use parity_schema::layout::Layout;
use parity_schema::settings::Training;
use parity_spec::ModelConfig;

use super::Machine;
use crate::scenario::{Pair, spell_name};

/// The estimate has no allowance for a device's context, nor for what lies between tensors.
const USABLE_SHARE: f64 = 0.9;

/// How a pair's noise runs are made.
#[derive(Clone, Copy)]
pub(crate) struct NoiseLayout {
    pub(crate) runs: ReferenceRuns,
    layout: Layout,
    recompute: bool,
    microbatches: usize,
    pub(crate) transport: TransportKind,
    /// What the largest of them takes, on all its ranks together.
    pub(crate) bytes: f64,
}

impl NoiseLayout {
    /// `None` for a pair with no baseline.
    pub(crate) fn single(pair: &Pair, config: &ModelConfig, training: &Training) -> Option<Self> {
        let precision = pair.baseline.as_ref()?.strategy.precision;
        let single = Self {
            runs: ReferenceRuns::of(precision, pair.candidate.strategy.precision),
            layout: Layout::SINGLE,
            recompute: false,
            microbatches: 1,
            transport: TransportKind::Local,
            bytes: 0.0,
        };
        Some(single.estimated(config, training))
    }

    pub(crate) fn strategy(&self, precision: Precision) -> Strategy {
        let Self { layout, recompute, microbatches, .. } = *self;
        Strategy { recompute, microbatches, ..Strategy::new(layout, precision) }
    }

    /// As an arm would be named.
    pub(crate) fn name(&self) -> String {
        let options = self.strategy(self.runs.precision).changed_options();
        spell_name(self.layout.to_string(), &options)
    }

    /// Recomputing changes no number.
    pub(crate) fn adds_up_as_single(&self) -> bool {
        self.layout == Layout::SINGLE && self.microbatches == 1
    }

    fn estimated(self, config: &ModelConfig, training: &Training) -> Self {
        let training = &native(training);
        let of = |precision, has_moments| {
            estimate_device_bytes(
                config,
                training,
                &self.strategy(precision),
                Zero::Off,
                has_moments,
            )
        };
        Self { bytes: of(self.runs.precision, true).max(of(self.runs.finer, false)), ..self }
    }

    /// What it takes with every economy.
    pub(super) fn least_bytes(self, config: &ModelConfig, training: &Training) -> f64 {
        let smallest = Self { recompute: true, microbatches: training.global_batch, ..self };
        smallest.estimated(config, training).bytes
    }

    /// The first that fits, from this one on. `None` if none does.
    pub(super) fn fitted(
        self,
        config: &ModelConfig,
        training: &Training,
        machine: &Machine,
    ) -> Option<Self> {
        let Some(memory) = machine.device_memory() else { return Some(self) };
        let table = config.table();
        let can_train = |it: &Self| {
            find_misfit(&table, &native(training), &it.strategy(it.runs.precision)).is_none()
        };
        let candidates =
            || {
                let all =
                    layouts(machine).flat_map(|(layout, transport)| {
                        economies(training.global_batch).map(move |(recompute, microbatches)| {
                            Self { layout, recompute, microbatches, transport, ..self }
                        })
                    });
                all.filter(can_train).map(|it| it.estimated(config, training))
            };
        let within = |share: f64| {
            candidates().find(|it| it.bytes <= share * memory * it.layout.ranks() as f64)
        };
        within(USABLE_SHARE).or_else(|| within(1.0))
    }
}

fn native(training: &Training) -> Training {
    Training { pieces: None, ..training.clone() }
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

/// Fewer ranks come first. Among those, fsdp does, since it rounds most as `single` does. Each gives
/// its ranks equal shares of the memory, which a pipeline would not.
fn layouts(machine: &Machine) -> impl Iterator<Item = (Layout, TransportKind)> {
    let (workers, devices) = machine.workers().unwrap_or((TransportKind::Local, 1));
    (1..=devices).flat_map(move |ranks| {
        let transport = if ranks == 1 { TransportKind::Local } else { workers };
        divisors(ranks)
            .map(move |tp| (Layout { fsdp: ranks / tp, tp, ..Layout::SINGLE }, transport))
    })
}

/// Whether to recompute, and in how many microbatches, from the fastest to the smallest.
fn economies(global_batch: usize) -> impl Iterator<Item = (bool, usize)> {
    std::iter::once((false, 1))
        .chain(divisors(global_batch).map(|microbatches| (true, microbatches)))
}
