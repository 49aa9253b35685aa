//! `result.json`: the one document that every report is rendered from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::arm::Precision;
use crate::collective::Count;
use crate::names::named_enum;
use crate::record::Curve;
use crate::settings::Training;
use crate::{StoredError, float, stored};

named_enum! {
    /// One way in which a pair is examined. Those of the first release are ordered so that a cause
    /// comes before its effects, and later ones follow them.
    Check {
        /// Both arms started from the same weights, and saw the same batches.
        Inputs = "inputs",
        /// Every rank's trace shows what its layout owes, and every call was waited for.
        Collectives = "collectives",
        /// An arm run again gives the same bits.
        Repeat = "repeat",
        /// An arm agrees with itself: its loss, norm, new weights and moments follow from what it
        /// computed.
        Update = "update",
        /// From identical weights the scores that choose experts agree, and the candidate's choices
        /// follow its scores.
        Routing = "routing",
        /// Every whole gradient agrees, at the first step and at the last.
        Gradients = "gradients",
        /// Copies of a weight are equal to the bit across ranks, after every step.
        Replicas = "replicas",
        /// The global gradient norms agree at every step.
        GradNorm = "grad_norm",
        /// The losses are finite and agree at every step.
        Loss = "loss",
        /// Each arm equals its accepted curve to the bit.
        Golden = "golden",
        /// From identical weights, what passes between the modules agrees, in value and in dtype.
        Activations = "activations",
    }
}

named_enum! {
    /// What became of one check of a pair.
    Status {
        /// It ran, and found nothing.
        Passed = "passed",
        /// It made at least one finding.
        Failed = "failed",
        /// It was not asked for, or the records did not allow it. That vouches for nothing.
        NotRun = "not run",
    }
}

named_enum! {
    /// What all the checks of a pair come to.
    Verdict {
        /// No finding, and every compared number is equal.
        Bitwise = "bitwise",
        /// No finding, though some numbers differ.
        Close = "close",
        /// Any finding, even with equal losses.
        Diverged = "diverged",
        /// The pair could not be judged, as when an arm crashed. It has not passed.
        Error = "error",
        /// The pair was not tried, as when it needs a GPU and there is none. It has not passed.
        Skipped = "skipped",
    }
}

named_enum! {
    /// The standard that a pair was held to, with `auto` resolved.
    Expected {
        /// Losses, norms and gradients have equal bits.
        Bitwise = "bitwise",
        /// Within the rounding noise that was measured.
        Noise = "noise",
        /// The loss is within `atol + rtol * abs(baseline)`. Norms and gradients are not compared.
        Tolerance = "tolerance",
        /// Equal to the precision that the logs print.
        Printed = "printed",
        /// The pair passes only if it diverges, as with a planted fault.
        Diverge = "diverge",
    }
}

/// A run with each pair's verdict. A [`JudgedRun`](crate::judged::JudgedRun) has their coverage
/// too.
pub type RunResult = Run<PairResult>;

/// Every verdict of one command, and what is needed to run it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run<Pair> {
    /// The [`FORMAT`](crate::FORMAT) of the release that wrote it.
    pub format: u32,
    /// Whether the run is complete and its exit code is 0.
    pub passed: bool,
    /// False while the run goes on, and for good if it was interrupted or stopped early.
    pub complete: bool,
    /// In RFC 3339 form, UTC.
    pub started: String,
    /// Wall-clock time since `started`.
    pub seconds: f64,
    /// The command line, ready for a shell.
    pub command: String,
    /// The commit of the repository that the run started in.
    pub commit: Option<String>,
    /// What it ran on.
    pub platform: Platform,
    /// The model, data and settings behind the pairs.
    pub scenarios: Vec<ScenarioInfo>,
    /// Those that were reached, which is all of them if `complete`.
    pub pairs: Vec<Pair>,
    /// Layouts that a sweep could not run.
    pub left_out: Vec<LeftOut>,
}

// Deriving it would ask for a default pair.
impl<Pair> Default for Run<Pair> {
    fn default() -> Self {
        Self {
            format: 0,
            passed: false,
            complete: false,
            started: String::new(),
            seconds: 0.0,
            command: String::new(),
            commit: None,
            platform: Platform::default(),
            scenarios: Vec::new(),
            pairs: Vec::new(),
            left_out: Vec::new(),
        }
    }
}

impl<Pair> Run<Pair> {
    /// The same run, with each pair converted.
    pub fn map_pairs<Other>(self, convert: impl FnMut(Pair) -> Other) -> Run<Other> {
        Run {
            format: self.format,
            passed: self.passed,
            complete: self.complete,
            started: self.started,
            seconds: self.seconds,
            command: self.command,
            commit: self.commit,
            platform: self.platform,
            scenarios: self.scenarios,
            pairs: self.pairs.into_iter().map(convert).collect(),
            left_out: self.left_out,
        }
    }
}

impl RunResult {
    /// Reads a `result.json`, and refuses one of a newer format.
    pub fn from_json(text: &str) -> Result<Self, StoredError> {
        stored::from_json(text)
    }
}

/// The device and software of a run, which its bits may depend on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Platform {
    /// Names the goldens that apply, such as `cpu-x86_64`.
    pub key: String,
    /// `cpu` or `cuda`; empty if nothing was trained.
    pub device: String,
    /// The model of the processor or GPU.
    pub device_name: String,
    /// Of parity and its libraries, and the settings that decide NCCL's order of summation.
    pub versions: BTreeMap<String, String>,
}

/// What the pairs of one scenario were trained on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ScenarioInfo {
    /// Its file's stem, or its path if two files of the run share one.
    pub name: String,
    /// The TOML file that it was read from.
    pub path: String,
    /// The preset, config or checkpoint, in words.
    pub model: Option<String>,
    /// Of the starting weights; `None` if none were prepared.
    pub checkpoint_digest: Option<String>,
    /// The token file, text or stream, in words.
    pub data: Option<String>,
    /// Of the tokens; `None` if none were prepared.
    pub data_digest: Option<String>,
    /// With defaults filled in; `None` if the scenario has none, or was not prepared.
    pub settings: Option<Training>,
}

/// A layout that a sweep could not run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeftOut {
    /// As a scenario spells it, such as `fsdp2+tp2`.
    pub layout: String,
    /// Why not, in words. Reports group the layouts that share one.
    pub reason: String,
}

/// A candidate held to a baseline: the verdict, and the evidence for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairResult {
    /// The `name` of its [`ScenarioInfo`].
    pub scenario: String,
    /// Unique within its scenario.
    pub name: String,
    /// How far its losses, norms and gradients were allowed to differ.
    pub expected: Expected,
    /// What the checks found, whatever was expected.
    pub verdict: Verdict,
    /// With `expected` at `diverge`, a `diverged` pair passes.
    pub passed: bool,
    /// Why the verdict is `error` or `skipped`, or why an expected divergence did not count.
    pub reason: Option<String>,
    /// The largest absolute difference at a step that both arms have.
    #[serde(with = "float")]
    pub max_loss_gap: Option<f64>,
    /// Relative to the baseline's norm.
    #[serde(with = "float")]
    pub max_grad_norm_gap: Option<f64>,
    /// Where the losses first differ at all, even within their band.
    pub first_differing_step: Option<i64>,
    /// The last step whose loss says much: after it the band is too wide, or an arm has ended.
    pub judged_through_step: Option<i64>,
    /// Every check, with those that were not run.
    pub checks: BTreeMap<Check, Status>,
    /// The arm that gaps are measured from.
    pub baseline: ArmResult,
    /// The arm under test.
    pub candidate: ArmResult,
    /// Failures only, likeliest cause first.
    pub findings: Vec<Finding>,
    /// What the reader should know and is no failure, such as what could not be seen.
    pub notes: Vec<String>,
    /// The gaps that were allowed; `None` where the standard is equal bits.
    pub band: Option<Band>,
    /// Every compared tensor at every probe step, in backward order.
    pub gradients: Vec<TensorGap>,
    /// The command that runs this pair again, ready for a shell.
    pub rerun: String,
    /// Changes whenever anything that decides this pair's outcome does.
    pub fingerprint: String,
    /// The wall-clock time that the run spent on this pair.
    pub seconds: f64,
}

impl PairResult {
    /// A pair of which nothing has been checked yet.
    pub fn unjudged(scenario: String, name: String, expected: Expected) -> Self {
        Self {
            scenario,
            name,
            expected,
            verdict: Verdict::Error,
            passed: false,
            reason: None,
            max_loss_gap: None,
            max_grad_norm_gap: None,
            first_differing_step: None,
            judged_through_step: None,
            checks: Check::ALL.iter().map(|&check| (check, Status::NotRun)).collect(),
            baseline: ArmResult::default(),
            candidate: ArmResult::default(),
            findings: Vec::new(),
            notes: Vec::new(),
            band: None,
            gradients: Vec::new(),
            rerun: String::new(),
            fingerprint: String::new(),
            seconds: 0.0,
        }
    }
}

/// What is kept of one side of a pair.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ArmResult {
    /// The layout with the options that are not default, or a log's file name.
    pub name: String,
    /// As a scenario spells it; `None` if the arm declares none.
    pub layout: Option<String>,
    /// What it computed in; `None` if the arm does not declare it.
    pub precision: Option<Precision>,
    /// `local` or `nccl`, for a built-in arm.
    pub transport: Option<String>,
    /// For a recorded or trainer arm: the format, metric and steps that were read.
    pub source: Option<String>,
    /// Its loss and gradient norm at each step. Empty if it did not train.
    #[serde(flatten)]
    pub curve: Curve,
    /// One step on rank 0.
    pub collectives: Vec<Count>,
    /// What its layout owes, where that is known. `elements` is 0.
    pub collectives_due: Vec<Count>,
    /// Of the weights after the last step.
    pub final_weights_digest: Option<String>,
    /// Wall-clock time; `None` if its steps were not timed.
    pub median_step_seconds: Option<f64>,
    /// For a trainer arm: the commit of the trainer's own repository.
    pub commit: Option<String>,
    /// Whether tracked files there had uncommitted changes; `None` if that is not known.
    pub dirty: Option<bool>,
    /// What `parity accept` stores beside the curve; `None` if this arm has no golden.
    pub golden: Option<crate::golden::Identity>,
}

/// One failure of a check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// The check that it fails.
    pub check: Check,
    /// What is wrong, in words, with the cause where the pattern shows one.
    pub message: String,
    /// Where it was seen, if it belongs to one step.
    pub step: Option<i64>,
    /// The name of the parameter, if it belongs to one.
    pub tensor: Option<String>,
}

/// The largest gap allowed at each step that both arms have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Band {
    /// Rising. The lists beside it have an entry for each.
    pub steps: Vec<i64>,
    /// An absolute difference.
    #[serde(with = "float")]
    pub loss: Vec<f64>,
    /// Relative to the baseline's norm; infinite where it was not judged, empty if it never was.
    #[serde(with = "float")]
    pub grad_norm: Vec<f64>,
    /// The largest share of the loss band that a step used: above 1 fails.
    #[serde(with = "float")]
    pub loss_used: f64,
    /// Likewise of the norm's band; `None` if no norm was judged.
    #[serde(with = "float")]
    pub grad_norm_used: Option<f64>,
}

/// How far apart the two arms' gradients of one parameter are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorGap {
    /// The probe step at which they were compared.
    pub step: i64,
    /// The name of the parameter.
    pub tensor: String,
    /// The L2 distance between the two gradients, relative to the baseline's.
    #[serde(with = "float")]
    pub gap: f64,
    /// The largest gap that rounding explains, and so the smallest scale error that would be
    /// caught. 0 where the standard is equal bits.
    #[serde(with = "float")]
    pub bound: f64,
    /// The factor that best maps the baseline's gradient onto the candidate's.
    #[serde(with = "float")]
    pub scale: f64,
    /// Whether rounding explains the difference.
    pub passed: bool,
}
