//! Every fault that can be planted, as a suite, and the checks of other tools to hold it against.

use parity_engine::Fault::{self, *};
use parity_schema::result::PairResult;

use crate::{Result, Scenario, Suite};

/// A scenario for each fault, whose pairs pass when the fault is caught.
pub fn fault_suite(is_exact: bool) -> Result<Suite> {
    // Exact sums have no order to lose, and no fp16.
    let is_native = |fault| matches!(fault, UnorderedSum | OverflowNotSkipped | GradsLeftScaled);
    let faults = Fault::ALL.iter().filter(|&&fault| !is_exact || !is_native(fault));
    let scenarios = faults.map(|&fault| scenario(fault, is_exact)).collect::<Result<_>>()?;
    let mut arguments = vec!["faults".to_owned(), "--run".to_owned()];
    if is_exact {
        arguments.push("--exact".into());
    }
    Ok(Suite { scenarios, generated_by: Some(arguments), ..Suite::default() })
}

fn scenario(fault: Fault, is_exact: bool) -> Result<Scenario> {
    let (preset, arm) = smallest_case(fault);
    let data = match fault {
        // Id 0 is the stream's commonest, so ranks count different numbers of targets.
        MeanOfMeans | MicrobatchMeanOfMeans => ", ignore_id = 0",
        AttentionCrossesDocuments => ", document_end = 0",
        _ => "",
    };
    let train = match fault {
        AuxLossTimesRanks => ", aux_loss_coef = 0.01",
        // Its first steps overflow.
        OverflowNotSkipped => ", initial_loss_scale = 4194304",
        _ => "",
    };
    let arithmetic = if is_exact || fault == OneUlpGradient { "exact" } else { "native" };
    let precisions = match fault {
        UncastCollective => "'bf16'",
        OverflowNotSkipped | GradsLeftScaled => "'fp16'",
        _ => "['fp32', 'bf16']",
    };
    let text = format!(
        "model.preset = '{preset}'\n\
         data = {{ seq_len = 32, global_batch = 8{data} }}\n\
         train = {{ steps = 10, lr = 3e-3, arithmetic = '{arithmetic}'{train} }}\n\
         [[pair]]\nbaseline = 'single'\ncandidate = {{ {arm}, fault = '{fault}' }}\n\
         precision = {precisions}\nexpect = 'diverge'"
    );
    Scenario::parse(&text, fault.name().as_ref())
}

/// A preset, and the smallest arm of it that the fault can be planted in.
fn smallest_case(fault: Fault) -> (&'static str, &'static str) {
    let llama = "llama-tiny";
    let tied = "llama-tiny-tied";
    let deepseek = "deepseek-tiny";
    match fault {
        OwnInit | OneUlpGradient => (llama, "layout = 'single'"),
        UncastCollective | UnwaitedCollective | GradScale | SkipGradSync | MeanOfMeans => {
            (llama, "layout = 'ddp2'")
        }
        NoBackwardGather | ReadBeforeWait | LocalClipNorm | NoWeightDecay | StaleGather => {
            (llama, "layout = 'fsdp2'")
        }
        ReplicatedNormTwice | PartialInputGrad | FusedSplit => (llama, "layout = 'tp2'"),
        TiedGradTwice => (tied, "layout = 'single'"),
        ClearedAccumulation | Bf16Accumulation => (llama, "layout = 'single', microbatches = 4"),
        LastMicrobatchUnsynced => (llama, "layout = 'ddp2', microbatches = 2"),
        UnorderedSum => (llama, "layout = 'ddp4'"),
        ExtraAllToAll | MissingAllToAll | ExpertGradScale | ExpertsLeftOutOfNorm => {
            (deepseek, "layout = 'fsdp2+ep2'")
        }
        ExpertGradUnscattered | ExpertScatterFirst => (deepseek, "layout = 'fsdp4+ep2'"),
        WrongRouting => (deepseek, "layout = 'single'"),
        RouterGradUnsummed => (deepseek, "layout = 'tp2+ep2'"),
        RopeKeyUnsummed => (deepseek, "layout = 'tp2'"),
        SpNormUnsummed => (llama, "layout = 'tp2', sequence_parallel = true"),
        CpNoGradSync | CpLossScale => (llama, "layout = 'cp2'"),
        PpRescale => (llama, "layout = 'pp2'"),
        PpTiedUnsynced => (tied, "layout = 'pp2'"),
        HeadNormUnsummed => ("qwen3-tiny", "layout = 'tp2'"),
        Zero2LastMicrobatch => (llama, "layout = 'ddp2', zero = 2, microbatches = 2"),
        AuxLossTimesRanks => ("qwen3-moe-tiny", "layout = 'ddp2'"),
        MicrobatchMeanOfMeans => (llama, "layout = 'single', microbatches = 2"),
        AttentionCrossesDocuments => (llama, "layout = 'ddp2'"),
        GradsLeftScaled => (llama, "layout = 'single'"),
        OverflowNotSkipped => (llama, "layout = 'fsdp2'"),
        ResumeDropsState => (llama, "layout = 'fsdp2', resume = { step = 2, layout = 'fsdp2' }"),
    }
}

/// A tolerance that is set by hand, as other tools have. No verdict of ours rests on one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FixedRule {
    /// What it asks, in words.
    pub name: &'static str,
    /// Whether it would have failed a pair.
    pub fails: fn(&PairResult) -> bool,
}

/// Megatron-LM's rule for losses, a far tighter one, and Megatron-LM's rule for gradients.
pub const FIXED_RULES: &[FixedRule] = &[
    FixedRule { name: "loss within 5%", fails: |pair| loss_exceeds(pair, |due| 0.05 * due.abs()) },
    FixedRule { name: "loss within 1e-3", fails: |pair| loss_exceeds(pair, |_| 1e-3) },
    FixedRule {
        name: "gradients within 8.3%",
        fails: |pair| pair.gradients.iter().any(|it| it.step == 1 && exceeds(it.gap, 0.083)),
    },
];

fn exceeds(gap: f64, limit: f64) -> bool {
    gap.is_nan() || gap > limit
}

fn loss_exceeds(pair: &PairResult, limit: fn(f64) -> f64) -> bool {
    let mut losses = pair.baseline.curve.loss.iter().zip(&pair.candidate.curve.loss);
    losses.any(|(&due, &seen)| exceeds((due - seen).abs(), limit(due)))
}
