//! Each fault's name, what goes wrong, and what an arm needs for it.

#[derive(Clone, Copy)]
pub(super) enum Need {
    TwoRanks,
    DataParallel,
    Ddp,
    Fsdp,
    FsdpOrTp,
    Tp,
    Cp,
    Pp,
    Ep,
    ShardedExperts,
    Resharding,
    Microbatches,
    SequenceParallel,
    ThreeAddends,
    Native,
    Exact,
    UnevenCounts,
    TwoSteps,
    WeightDecay,
    Tied,
    RotaryKey,
    RoutingBias,
    Resume,
    HeadNorms,
    Zero2,
    AuxLoss,
    UnevenMicrobatches,
    Documents,
}

impl Need {
    pub(super) fn words(self) -> &'static str {
        match self {
            Self::TwoRanks => "two ranks",
            Self::DataParallel => "ddp or fsdp",
            Self::Ddp => "ddp",
            Self::Fsdp => "fsdp",
            Self::FsdpOrTp => "fsdp or tp",
            Self::Tp => "tp",
            Self::Cp => "cp",
            Self::Pp => "pp",
            Self::Ep => "ep",
            Self::ShardedExperts => "ranks left to shard experts",
            Self::Resharding => "reshard_after_forward",
            Self::Microbatches => "two microbatches or more",
            Self::SequenceParallel => "sequence_parallel",
            Self::ThreeAddends => "a sum of three ranks or microbatches",
            Self::Native => "native arithmetic",
            Self::Exact => "exact arithmetic",
            Self::UnevenCounts => "an ignore_id that leaves ranks with uneven counts",
            Self::TwoSteps => "two steps or more",
            Self::WeightDecay => "weight decay",
            Self::Tied => "tied embeddings",
            Self::RotaryKey => "latent attention",
            Self::RoutingBias => "a routing bias that is not zero",
            Self::Resume => "a resume",
            Self::HeadNorms => "norms on each head",
            Self::Zero2 => "zero = 2",
            Self::AuxLoss => "an aux_loss_coef",
            Self::UnevenMicrobatches => "an ignore_id that leaves microbatches with uneven counts",
            Self::Documents => "a document_end that comes inside a sequence",
        }
    }
}

macro_rules! faults {
    ($($variant:ident $name:literal [$($need:ident),*] $summary:literal;)+) => {
        /// A bug that real trainers have had, which a job can plant in its arm.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Fault {
            $(#[doc = $summary] $variant),+
        }

        impl Fault {
            /// Every fault, in the order of declaration.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its spelling in scenarios and flags, such as `own-init`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),+
                }
            }

            /// What goes wrong, as a clause in lower case.
            pub fn summary(self) -> &'static str {
                match self {
                    $(Self::$variant => $summary),+
                }
            }

            pub(super) fn requirements(self) -> &'static [Need] {
                match self {
                    $(Self::$variant => &[$(Need::$need),*]),+
                }
            }
        }
    };
}

faults! {
    UncastCollective "uncast-collective" [DataParallel]
        "gradients are reduced in bf16, because the cast before the collective is lost";
    NoBackwardGather "no-backward-gather" [Fsdp, Resharding]
        "weights stay gathered after forward, so backward never gathers them";
    UnwaitedCollective "unwaited-collective" [TwoRanks]
        "nothing waits for one of the collectives";
    ReadBeforeWait "read-before-wait" [TwoRanks]
        "a collective's buffer is copied before its wait";
    OwnInit "own-init" []
        "the arm draws weights of its own, and does not load the seed";
    GradScale "grad-scale" [DataParallel]
        "every gradient is multiplied by the data-parallel degree";
    SkipGradSync "skip-grad-sync" [Ddp]
        "one block's gradients miss their all-reduce";
    MeanOfMeans "mean-of-means" [DataParallel, UnevenCounts]
        "each rank takes its own mean loss, and the means are averaged";
    LocalClipNorm "local-clip-norm" [FsdpOrTp]
        "each rank clips by the norm of its own shard";
    ReplicatedNormTwice "replicated-norm-twice" [Tp]
        "the norm counts replicated weights on every tp rank";
    NoWeightDecay "no-weight-decay" [Fsdp, WeightDecay]
        "the last shard is updated without weight decay";
    StaleGather "stale-gather" [Fsdp, TwoSteps]
        "one block computes with the weights of the step before";
    PartialInputGrad "partial-input-grad" [Tp]
        "the gradient of a colwise layer's input is not summed over tp";
    FusedSplit "fused-split" [Tp]
        "a weight is cut one row off when it is sharded";
    TiedGradTwice "tied-grad-twice" [Tied]
        "the tied embedding's gradient is counted twice";
    ClearedAccumulation "cleared-accumulation" [Microbatches]
        "each microbatch overwrites the gradients of those before it";
    LastMicrobatchUnsynced "last-microbatch-unsynced" [Ddp, Microbatches]
        "the last microbatch is added after the reduction";
    Bf16Accumulation "bf16-accumulation" [Microbatches]
        "microbatches' gradients are added up in bf16";
    UnorderedSum "unordered-sum" [ThreeAddends, Native]
        "sums take their terms in another order in each run";
    ExtraAllToAll "extra-all-to-all" [Ep]
        "tokens are dispatched twice";
    MissingAllToAll "missing-all-to-all" [Ep]
        "backward skips the all-to-all that returns the tokens' gradients";
    ExpertGradUnscattered "expert-grad-unscattered" [Ep, ShardedExperts]
        "experts' gradients miss their reduce-scatter";
    ExpertScatterFirst "expert-scatter-first" [Ep, ShardedExperts, Resharding]
        "experts' reduce-scatter runs before their backward all-gather";
    WrongRouting "wrong-routing" [RoutingBias]
        "experts are chosen without the routing bias";
    ExpertGradScale "expert-grad-scale" [Ep]
        "experts' gradients are multiplied by the ep degree";
    RouterGradUnsummed "router-grad-unsummed" [Tp, Ep]
        "the router's gradient is not summed over tp";
    ExpertsLeftOutOfNorm "experts-left-out-of-norm" [Ep]
        "the norm counts only the first ep rank's experts";
    RopeKeyUnsummed "rope-key-unsummed" [RotaryKey, Tp]
        "the gradient of the shared rotary key is not summed over tp";
    SpNormUnsummed "sp-norm-unsummed" [Tp, SequenceParallel]
        "the final norm's gradient is not summed over tp";
    CpNoGradSync "cp-no-grad-sync" [Cp]
        "gradients miss their all-reduce over cp";
    CpLossScale "cp-loss-scale" [Cp]
        "the loss is multiplied by the cp degree";
    PpRescale "pp-rescale" [Pp, Microbatches]
        "gradients so far are divided again at each microbatch";
    PpTiedUnsynced "pp-tied-unsynced" [Pp, Tied]
        "the two stages that hold a tied embedding do not swap its gradient";
    ResumeDropsState "resume-drops-state" [Resume]
        "one block's second moments are zero after a resume";
    OneUlpGradient "one-ulp-gradient" [Exact]
        "one element of one gradient is off by one unit in the last place";
    HeadNormUnsummed "head-norm-unsummed" [HeadNorms, Tp]
        "the gradients of the norms on each head are not summed over tp";
    Zero2LastMicrobatch "zero2-last-microbatch" [Zero2, Microbatches]
        "each rank's part of the gradient keeps only the last microbatch";
    AuxLossTimesRanks "aux-loss-times-ranks" [AuxLoss, DataParallel]
        "the auxiliary loss is multiplied by the data-parallel degree";
    MicrobatchMeanOfMeans "microbatch-mean-of-means" [Microbatches, UnevenMicrobatches]
        "each microbatch takes its own mean loss, and a rank averages the means";
    AttentionCrossesDocuments "attention-crosses-documents" [Documents]
        "positions start afresh in each document, and attention does not";
    OverflowNotSkipped "overflow-not-skipped" [TwoRanks]
        "in fp16, the last rank applies a step that has overflowed";
    GradsLeftScaled "grads-left-scaled" []
        "in fp16, gradients are clipped and applied with the loss scale still in them";
}
