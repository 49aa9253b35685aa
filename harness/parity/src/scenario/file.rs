//! A scenario file, key by key. serde reads it, and schemars makes its JSON Schema, with these
//! comments as the descriptions that editors show.

use std::collections::BTreeMap;

use parity_engine::Fault;
use parity_schema::arm::{Precision, Schedule};
use parity_schema::layout::Layout;
use parity_schema::result::Check;
use parity_schema::settings::{Arithmetic, Decay, Kernels};
use schemars::JsonSchema;
use serde::Deserialize;

use super::shapes::{Located, OneOrMany, Table, TextOrTable, Textual};
use super::values::{
    Betas, ClipNorm, Count, Gpu, LossScale, Name, Positive, Preset, Rate, Seconds, Seed, Stage,
    Text, TokenId, Tolerance, Whole, Words,
};

const MAX_STEPS: i64 = 10_000_000;
const MAX_BATCH: i64 = 1 << 20;
const MAX_SEQ_LEN: i64 = 1 << 20;
const MAX_LAYERS: i64 = 1 << 16;
const MAX_VOCAB: i64 = 1 << 24;

/// Pairs of ways to train one model on the same data.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "parity scenario")]
pub(super) struct ScenarioFile {
    pub(super) model: Option<Located<Table<ModelTable>>>,
    pub(super) data: Option<Located<Table<DataTable>>>,
    pub(super) train: Option<Table<TrainTable>>,
    /// Commands that train, by the name that arms call them.
    pub(super) trainer: Option<BTreeMap<String, Table<TrainerTable>>>,
    /// What to compare.
    pub(super) pair: Option<Vec<Located<Table<PairTable>>>>,
    /// What the machine must have, or the scenario is skipped.
    pub(super) needs: Option<Located<OneOrMany<Gpu>>>,
}

/// The seed checkpoint. Give one of `preset`, `checkpoint` and `config`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ModelTable {
    /// A model that needs no files.
    pub(super) preset: Option<Located<Preset>>,
    /// A Hugging Face folder.
    pub(super) checkpoint: Option<Located<Text>>,
    /// A config.json to draw weights for.
    pub(super) config: Option<Located<Text>>,
    /// Draws the weights of a preset or a config. Default 0.
    pub(super) seed: Option<Seed>,
    /// Train only so many layers, from the first. Default: all.
    pub(super) layers: Option<Count<MAX_LAYERS>>,
}

/// The tokens that every arm reads. Give at most one of `tokens`, `text` and `seed`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DataTable {
    /// A 1-D integer .npy file.
    pub(super) tokens: Option<Located<Text>>,
    /// A text file, read with the checkpoint's tokenizer, or else as bytes.
    pub(super) text: Option<Located<Text>>,
    /// Of the built-in stream. Default 0.
    pub(super) seed: Option<Located<Seed>>,
    /// Tokens in a sequence.
    pub(super) seq_len: Count<MAX_SEQ_LEN>,
    /// Sequences in a step.
    pub(super) global_batch: Count<MAX_BATCH>,
    /// Targets with this id do not count.
    pub(super) ignore_id: Option<TokenId>,
    /// Packed documents: attention and positions start afresh after each token with this id.
    pub(super) document_end: Option<Whole<0, { u32::MAX as i64 }>>,
    /// For the built-in stream, where no config gives the vocabulary.
    pub(super) vocab: Option<Count<MAX_VOCAB>>,
}

/// The optimizer and its schedule.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TrainTable {
    /// Steps to train.
    pub(super) steps: Count<MAX_STEPS>,
    /// The peak learning rate.
    pub(super) lr: Option<Positive>,
    /// Steps over which the rate rises to its peak. Default 0.
    pub(super) warmup_steps: Option<Whole<0, MAX_STEPS>>,
    /// How the rate falls after that. Default "none".
    pub(super) decay: Option<Name<Decay>>,
    /// AdamW's. Default [0.9, 0.95].
    pub(super) betas: Option<Betas>,
    /// AdamW's. Default 1e-8.
    pub(super) eps: Option<Positive>,
    /// On every parameter. Default 0.1.
    pub(super) weight_decay: Option<Rate>,
    /// The largest gradient norm. Default 1; inf turns clipping off.
    pub(super) clip_norm: Option<ClipNorm>,
    /// "exact" gives every layout the same bits. Default "native".
    pub(super) arithmetic: Option<Name<Arithmetic>>,
    /// What makes large products on a GPU. Default "auto": cuBLAS where it is present.
    pub(super) kernels: Option<Located<Name<Kernels>>>,
    /// How far a routing bias moves towards an even load in a step. Default 0.
    pub(super) load_balance_rate: Option<Rate>,
    /// The weight of the experts' load-balancing loss, taken over the global batch. Default 0.
    pub(super) aux_loss_coef: Option<Rate>,
    /// What fp16 multiplies the loss by at first: a power of two. Default 65536.
    pub(super) initial_loss_scale: Option<LossScale>,
    /// After so many steps with no overflow, fp16's loss scale doubles. Default 2000.
    pub(super) loss_scale_window: Option<Count<MAX_STEPS>>,
}

/// A command that trains. Its strings may hold placeholders, such as {out}.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TrainerTable {
    /// A list of words, never a shell string.
    pub(super) command: Located<Words>,
    /// Whether it is a PyTorch script that knows nothing of parity, which attaches to it.
    pub(super) attach: Option<Located<bool>>,
    /// With `attach`: set no seeds before it starts. Default false.
    pub(super) keep_seeds: Option<Located<bool>>,
    /// With `attach`: allow kernels that do not repeat. Default false.
    pub(super) keep_kernels: Option<Located<bool>>,
    /// With `attach`: leave dropout on. Default false.
    pub(super) keep_dropout: Option<Located<bool>>,
    /// With `attach`: let it shuffle its samples. Default false.
    pub(super) keep_shuffle: Option<Located<bool>>,
    /// With `attach`: as a candidate, start from the baseline's weights. Default false.
    pub(super) share_weights: Option<Located<bool>>,
    /// Runs once, and writes {checkpoint}.
    pub(super) seed_command: Option<Words>,
    /// Commands that must succeed, or this trainer's pairs are skipped.
    pub(super) needs: Option<Vec<Words>>,
    /// Environment variables for its commands.
    pub(super) env: Option<BTreeMap<String, Located<Text>>>,
    /// Where they run. Default: the scenario's folder.
    pub(super) cwd: Option<Text>,
    /// In seconds. Default 3600.
    pub(super) timeout: Option<Seconds>,
    /// Names this trainer's goldens.
    pub(super) platform: Option<Text>,
    /// The log that it writes.
    pub(super) log: Option<Text>,
    /// The record folder that it writes. Default: {out}.
    pub(super) record: Option<Text>,
    /// The series to read from its log.
    pub(super) metric: Option<Text>,
    /// A regular expression that reads its log.
    pub(super) pattern: Option<Text>,
    /// The safetensors file of its gradients at step 1, before clipping.
    pub(super) gradients: Option<Text>,
    /// Its profiler trace of one step.
    pub(super) trace: Option<Text>,
}

/// One pair for each candidate and precision.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PairTable {
    /// The arm that is trusted, or "golden" to hold the candidate to its golden alone.
    pub(super) baseline: Located<ArmEntry>,
    /// The arm that is tested, or a list of them.
    pub(super) candidate: Located<OneOrMany<ArmEntry>>,
    /// Of both arms, or a list. Default "fp32".
    pub(super) precision: Option<Located<OneOrMany<Name<Precision>>>>,
    /// The numeric standard. Default "auto".
    pub(super) expect: Option<Located<TextOrTable<ExpectWord, ExpectTable>>>,
    /// Checks that must run.
    pub(super) require: Option<Located<OneOrMany<Name<Check>>>>,
    /// The trainer of each arm that names none.
    pub(super) trainer: Option<Located<Text>>,
    /// Honest variants of the baseline, to measure noise from.
    pub(super) noise: Option<Located<OneOrMany<ArmEntry>>>,
    /// Replaces the name that is made from the arms.
    pub(super) name: Option<Text>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum ExpectWord {
    Auto,
    Bitwise,
    Noise,
    Diverge,
}

/// A tolerance for the loss, or the check that must fail.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ExpectTable {
    /// The losses may be this far apart.
    pub(super) atol: Option<Located<Tolerance>>,
    /// And this share of the baseline's loss besides.
    pub(super) rtol: Option<Located<Tolerance>>,
    /// The pair passes exactly when this check fails.
    pub(super) diverge: Option<Located<Name<Check>>>,
}

impl Textual for ExpectTable {
    const AS_TEXT: &str = r#"one of: "auto", "bitwise", "noise", "diverge""#;
}

pub(super) type ArmEntry = TextOrTable<Text, Box<ArmTable>>;

/// One way of training: on the built-in engine, by a `trainer`, or as a `log` or `record` shows.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ArmTable {
    /// "single", or terms such as "fsdp2+tp2".
    pub(super) layout: Option<Name<Layout>>,
    /// Default: the pair's.
    pub(super) precision: Option<Name<Precision>>,
    /// Of the sums of gradients over ranks. Default "fp32".
    pub(super) reduce_precision: Option<Name<Precision>>,
    /// Whether FSDP gathers its weights again in backward. Default true.
    pub(super) reshard_after_forward: Option<bool>,
    /// The parts that a rank's share of the batch is run in. Default: the pp degree.
    pub(super) microbatches: Option<Count<MAX_BATCH>>,
    /// Whether tp ranks split the tokens between their matrix products. Default false.
    pub(super) sequence_parallel: Option<bool>,
    /// Whether the logits stay sharded over tp. Default false.
    pub(super) loss_parallel: Option<bool>,
    /// Whether backward runs each block's forward again. Default false.
    pub(super) recompute: Option<bool>,
    /// Of the pipeline. Default "1f1b".
    pub(super) schedule: Option<Name<Schedule>>,
    /// Under ddp, 1 shards the optimizer's state, and 2 the gradients too. Default 0.
    pub(super) zero: Option<Located<Stage>>,
    pub(super) resume: Option<Table<ResumeTable>>,
    /// A log to read, in place of training.
    pub(super) log: Option<Located<Text>>,
    /// A record folder to read, in place of training.
    pub(super) record: Option<Located<Text>>,
    /// The series to read from the log.
    pub(super) metric: Option<Located<Text>>,
    /// A regular expression that reads the log.
    pub(super) pattern: Option<Located<Text>>,
    /// A safetensors file of the gradients at step 1, before clipping.
    pub(super) gradients: Option<Located<Text>>,
    /// A profiler trace of one step.
    pub(super) trace: Option<Located<Text>>,
    /// A bug to plant in the built-in engine.
    pub(super) fault: Option<Located<Name<Fault>>>,
    /// The name of a trainer.
    pub(super) trainer: Option<Located<Text>>,
    /// Words to append to the trainer's command.
    pub(super) args: Option<Located<Vec<Text>>>,
    /// Environment variables, over the trainer's own.
    pub(super) env: Option<Located<BTreeMap<String, Located<Text>>>>,
    /// A commit, whose worktree becomes the trainer's {src}.
    pub(super) rev: Option<Located<Text>>,
}

impl Textual for Box<ArmTable> {
    const AS_TEXT: &str = r#"a layout such as "fsdp2""#;
}

/// Train through `step` under `layout`, save, and go on under the arm's own layout.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ResumeTable {
    /// The last step before the save.
    pub(super) step: Count<MAX_STEPS>,
    /// What those steps are trained under.
    pub(super) layout: Name<Layout>,
}
