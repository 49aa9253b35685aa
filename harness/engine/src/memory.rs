//! What an arm will cost in memory.

use std::collections::BTreeMap;

use parity_schema::arm::{Precision, Strategy, Zero};
use parity_schema::layout::Layout;
use parity_schema::settings::Training;
use parity_spec::{ModelConfig, Param, Site, Table};

const MIB: f64 = (1 << 20) as f64;

/// The sizes that both estimates are made of.
struct Sizes {
    /// Bytes for each element.
    activation: f64,
    master: f64,
    accumulator: f64,
    /// Elements of the whole model.
    parameters: f64,
    /// Bytes on all ranks together: weights, moments and gradients.
    state: f64,
    /// The same of what forward keeps for backward.
    tape: f64,
    /// Elements of the logits that are in flight.
    logits: f64,
}

impl Sizes {
    fn of(config: &ModelConfig, table: &Table, training: &Training, strategy: &Strategy) -> Self {
        let layout = strategy.layout;
        let (activation, master) = match strategy.precision {
            Precision::Bf16 | Precision::Fp16 => (2.0, 4.0),
            Precision::Fp32 => (4.0, 4.0),
            Precision::Fp64 => (8.0, 8.0),
        };
        let accumulator = if training.pieces.is_some() { 8.0 } else { master };
        let parameters: f64 = table.params.iter().map(|param| param.elements() as f64).sum();
        let copies = (layout.ddp * layout.cp) as f64;
        // Until the last microbatch, every rank keeps whole gradients.
        let unreduced = if strategy.microbatches > 1 { layout.fsdp as f64 } else { 1.0 };
        let state =
            parameters * copies * (3.0 * master + activation + accumulator * (1.0 + unreduced));

        // The tape keeps about one input for each weight that a token meets.
        let visits = |param: &&Param| match (param.expert, table.routing()) {
            (Some(expert), Some(routing)) => expert < routing.per_token,
            _ => true,
        };
        let widths: f64 = table.trained().filter(visits).map(|it| it.matrix()[1] as f64).sum();
        let kept = if strategy.recompute { 2.0 / config.layers as f64 } else { 1.0 };
        let in_flight =
            strategy.microbatches.min(strategy.stages()) as f64 / strategy.microbatches as f64;
        let tokens = training.global_batch as f64 * training.seq_len as f64 * in_flight;
        let tape = tokens * activation * 1.5 * widths * kept;
        let logits = tokens * config.vocab as f64;
        Self { activation, master, accumulator, parameters, state, tape, logits }
    }

    fn tensors(&self, tp: usize) -> f64 {
        self.state + self.tape + 2.0 * self.logits * self.activation * tp as f64
    }
}

/// Roughly the most that all of an arm's ranks hold in tensors at once.
pub fn estimate_bytes(config: &ModelConfig, training: &Training, strategy: &Strategy) -> f64 {
    Sizes::of(config, &config.table(), training, strategy).tensors(strategy.layout.tp)
}

/// The most that all of a run's ranks hold in tensors at once, with no allowance for a heap. A run
/// of one step that makes no update has no moments.
pub fn estimate_device_bytes(
    config: &ModelConfig,
    training: &Training,
    strategy: &Strategy,
    zero: Zero,
    has_moments: bool,
) -> f64 {
    let table = config.table();
    let sizes = Sizes::of(config, &table, training, strategy);
    let Layout { ddp, fsdp, cp, tp, .. } = strategy.layout;
    let copies = (ddp * cp) as f64;
    let fsdp = fsdp as f64;
    let is_root = |param: &&Param| !matches!(param.site, Site::Block(_));
    let root: f64 = table.params.iter().filter(is_root).map(|it| it.elements() as f64).sum();
    let blocks = sizes.parameters - root;
    let in_use = root + largest_block(&table);

    let slots = if has_moments { 3.0 } else { 1.0 };
    let mut masters = sizes.parameters * copies * slots * sizes.master;
    if !zero.is_off() {
        // Each rank then keeps the cast weights of its fsdp shard between steps.
        masters /= ddp as f64;
        let is_counted_below = fsdp == 1.0 && sizes.activation < sizes.master;
        masters +=
            if is_counted_below { 0.0 } else { sizes.parameters * copies * sizes.activation };
    }
    let gathered = match fsdp > 1.0 {
        true if strategy.reshard_after_forward => in_use * fsdp,
        true => sizes.parameters * fsdp,
        // Unsharded master weights are computed with as they are, unless they are cast.
        false if sizes.activation == sizes.master => 0.0,
        false => sizes.parameters,
    };
    let open_gradients = in_use * fsdp * copies * sizes.accumulator;
    let activations = sizes.tape + 2.0 * sizes.logits * sizes.activation * tp as f64;
    let backward = if strategy.microbatches > 1 {
        activations + sizes.parameters * fsdp * copies * sizes.accumulator
    } else {
        // The tape goes as the blocks' gradients come.
        activations.max(blocks * copies * sizes.accumulator + root * sizes.accumulator)
    };
    masters + gathered * copies * sizes.activation + open_gradients + backward
}

// The next figures were fitted to the peak resident size of runs, as docs/limits.md describes.

/// The program, before it has any tensor.
const PROCESS_BYTES: f64 = 50.0 * MIB;
/// A rank's stack, and its heap's first pages.
const THREAD_BYTES: f64 = 1.9 * MIB;
/// Leaves room for each op's scratch.
const TENSOR_COPIES: f64 = 1.25;
/// Of the largest unit on each rank, with its gradient: it is gathered, cast and reduced whole.
const UNIT_COPIES: f64 = 2.5;
/// Of the embedding, which is drawn, loaded, audited and exported whole.
const EMBEDDING_COPIES: f64 = 9.0;
/// Of the logits in the master weights' precision, where the loss has to widen them.
const WIDENED_LOGITS: f64 = 4.0;
/// A heap keeps freed pages of every size that it has served, and so grows as the root of what
/// passes through it. These are in MiB for each root of a MiB.
const HEAP_FOR_EMBEDDING: f64 = 14.5;
const HEAP_FOR_BLOCK: f64 = 3.0;
const HEAP_FOR_CASTS: f64 = 6.0;
const HEAP_FOR_ACTIVATIONS: f64 = 4.8;
const HEAP_FOR_ALL: f64 = 4.8;

/// The most memory that a process takes to train an arm on the CPU, with a thread for each rank. It
/// seldom takes less than half of this.
pub fn estimate_process_bytes(
    config: &ModelConfig,
    training: &Training,
    strategy: &Strategy,
) -> f64 {
    let table = config.table();
    let sizes = Sizes::of(config, &table, training, strategy);
    let ranks = strategy.layout.ranks() as f64;
    let tp = strategy.layout.tp as f64;
    let pp = strategy.layout.pp as f64;
    let heap = |factor: f64, bytes: f64| factor * (bytes / MIB).sqrt() * MIB;

    let embedding = config.vocab as f64 * config.hidden as f64;
    let block = largest_block(&table);
    let with_gradient = (sizes.activation + sizes.accumulator) / tp;
    let mut rank = THREAD_BYTES + UNIT_COPIES * block.max(embedding) * with_gradient;
    rank += heap(HEAP_FOR_BLOCK, block * with_gradient);
    rank += heap(HEAP_FOR_EMBEDDING, embedding * sizes.master / tp) / pp;

    let logits = sizes.logits * sizes.master;
    let activations = sizes.tape * sizes.master / sizes.activation + logits * tp;
    let mut shared = PROCESS_BYTES + TENSOR_COPIES * sizes.tensors(strategy.layout.tp);
    shared += EMBEDDING_COPIES * embedding * sizes.master;
    shared += heap(HEAP_FOR_ACTIVATIONS, ranks * activations);
    shared += heap(HEAP_FOR_ALL, sizes.state + activations);

    if sizes.activation < sizes.master {
        rank += heap(HEAP_FOR_CASTS, sizes.parameters * sizes.master / (tp * pp));
        shared += WIDENED_LOGITS * logits;
    }
    shared + ranks * rank
}

/// In elements.
fn largest_block(table: &Table) -> f64 {
    let mut blocks = BTreeMap::new();
    for param in &table.params {
        if let Site::Block(index) = param.site {
            *blocks.entry(index).or_insert(0.0) += param.elements() as f64;
        }
    }
    blocks.into_values().fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// The peaks are by `nvidia-smi` on an H200. An estimate above one could refuse an arm that fits.
    #[test]
    fn a_gpus_estimate_is_a_little_under_the_measured_peak() {
        let peer = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/peer");
        let config = ModelConfig::read(&peer.join("llama-1b/config.json")).unwrap();
        let training = Training::new(2048, 4, 10, 3e-4);
        for (layout, precision, peak) in [
            ("single", Precision::Bf16, 32_425.0),
            ("single", Precision::Fp32, 43_563.0),
            ("ddp2+tp2", Precision::Bf16, 52_971.0),
        ] {
            let strategy = Strategy::new(layout.parse().unwrap(), precision);
            let share =
                estimate_device_bytes(&config, &training, &strategy, Zero::Off, true) / MIB / peak;
            assert!((0.9..1.0).contains(&share), "{layout}, {precision}: {share}");
        }
    }
}
