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
    /// Ordered so that a cause comes before its effects.
    Check {
        Inputs = "inputs",
        Collectives = "collectives",
        Repeat = "repeat",
        Update = "update",
        Routing = "routing",
        Gradients = "gradients",
        Replicas = "replicas",
        GradNorm = "grad_norm",
        Loss = "loss",
        Golden = "golden",
    }
}

named_enum! {
    Status {
        Passed = "passed",
        Failed = "failed",
        NotRun = "not run",
    }
}

named_enum! {
    Verdict {
        Bitwise = "bitwise",
        Close = "close",
        Diverged = "diverged",
        Error = "error",
        Skipped = "skipped",
    }
}

named_enum! {
    /// The standard that a pair was held to, with `auto` resolved.
    Expected {
        Bitwise = "bitwise",
        Noise = "noise",
        Tolerance = "tolerance",
        /// Equal to the precision that the logs print.
        Printed = "printed",
        Diverge = "diverge",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunResult {
    pub format: u32,
    pub passed: bool,
    /// False while the run goes on, and for good if it was interrupted or stopped early.
    pub complete: bool,
    /// In RFC 3339 form, UTC.
    pub started: String,
    pub seconds: f64,
    /// The command line, ready for a shell.
    pub command: String,
    /// The commit of the repository that the run started in.
    pub commit: Option<String>,
    pub platform: Platform,
    pub scenarios: Vec<ScenarioInfo>,
    pub pairs: Vec<PairResult>,
    /// Layouts that a sweep could not run.
    pub left_out: Vec<LeftOut>,
}

impl RunResult {
    pub fn from_json(text: &str) -> Result<Self, StoredError> {
        stored::from_json(text)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Platform {
    /// Names the goldens that apply, such as `cpu-x86_64`.
    pub key: String,
    /// `cpu` or `cuda`; empty if nothing was trained.
    pub device: String,
    pub device_name: String,
    /// Of parity and its libraries, and the settings that decide NCCL's order of summation.
    pub versions: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ScenarioInfo {
    pub name: String,
    pub path: String,
    /// The preset, config or checkpoint, in words.
    pub model: Option<String>,
    pub checkpoint_digest: Option<String>,
    /// The token file, text or stream, in words.
    pub data: Option<String>,
    pub data_digest: Option<String>,
    pub settings: Option<Training>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeftOut {
    pub layout: String,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairResult {
    pub scenario: String,
    /// Unique within its scenario.
    pub name: String,
    pub expected: Expected,
    pub verdict: Verdict,
    /// With `expected` at `diverge`, a `diverged` pair passes.
    pub passed: bool,
    /// Why the verdict is `error` or `skipped`, or why an expected divergence did not count.
    pub reason: Option<String>,
    #[serde(with = "float")]
    pub max_loss_gap: Option<f64>,
    /// Relative to the baseline's norm.
    #[serde(with = "float")]
    pub max_grad_norm_gap: Option<f64>,
    pub first_differing_step: Option<i64>,
    pub judged_through_step: Option<i64>,
    pub checks: BTreeMap<Check, Status>,
    pub baseline: ArmResult,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ArmResult {
    /// The layout with the options that are not default, or a log's file name.
    pub name: String,
    pub layout: Option<String>,
    pub precision: Option<Precision>,
    /// `local` or `nccl`, for a built-in arm.
    pub transport: Option<String>,
    /// For a recorded or trainer arm: the format, metric and steps that were read.
    pub source: Option<String>,
    #[serde(flatten)]
    pub curve: Curve,
    /// One step on rank 0.
    pub collectives: Vec<Count>,
    /// What its layout owes, where that is known. `elements` is 0.
    pub collectives_due: Vec<Count>,
    /// Of the weights after the last step.
    pub final_weights_digest: Option<String>,
    pub median_step_seconds: Option<f64>,
    pub commit: Option<String>,
    pub dirty: Option<bool>,
    /// What `parity accept` stores beside the curve; `None` if this arm has no golden.
    pub golden: Option<crate::golden::Identity>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub check: Check,
    pub message: String,
    pub step: Option<i64>,
    pub tensor: Option<String>,
}

/// The largest gap allowed at each step that both arms have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Band {
    pub steps: Vec<i64>,
    #[serde(with = "float")]
    pub loss: Vec<f64>,
    /// Relative to the baseline's norm; infinite where it was not judged, empty if it never was.
    #[serde(with = "float")]
    pub grad_norm: Vec<f64>,
    /// The largest share of the loss band that a step used: above 1 fails.
    #[serde(with = "float")]
    pub loss_used: f64,
    #[serde(with = "float")]
    pub grad_norm_used: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorGap {
    pub step: i64,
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
    pub passed: bool,
}
