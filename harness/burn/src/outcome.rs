//! A pair's verdict, its report, and what was recorded of its arms.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parity_render::judged::{terminal_summary, write_reports};
use parity_schema::judged::{JudgedPair, JudgedRun};
use parity_schema::record::{ArmRecord, Curve};
use parity_schema::result::Run;
use parity_spec::{HostTensor, TensorSet};
use tempfile::TempDir;

use crate::error::{Result, unrecordable, write};

/// What came of a [`Pair`](crate::Pair). It prints as the table that `parity` does.
#[non_exhaustive]
pub struct Outcome {
    /// The verdict, the findings, and how much each check saw.
    pub result: JudgedPair,
    /// The page that plots and explains it.
    pub report: PathBuf,
    /// Its own run, and not the one in the candidate's shadow.
    pub baseline: Arm,
    /// The run that was judged.
    pub candidate: Arm,
    summary: String,
}

/// What was recorded of one run. Curves and tensors can be compared with the macros of [`approx`].
pub struct Arm {
    /// The loss and the gradient norm of each step.
    pub curve: Curve,
    record: ArmRecord,
    /// Holds the tensors.
    _scratch: Arc<TempDir>,
}

impl Outcome {
    pub(crate) fn write(
        mut result: JudgedPair,
        records: [ArmRecord; 2],
        scratch: TempDir,
        started: SystemTime,
        out: &Path,
    ) -> Result<Self> {
        result.seconds = started.elapsed().unwrap_or_default().as_secs_f64();
        let started = chrono::DateTime::<chrono::Utc>::from(started);
        let run = JudgedRun::from(Run {
            format: parity_schema::FORMAT,
            passed: result.passed,
            complete: true,
            started: started.to_rfc3339_opts(chrono::SecondsFormat::Secs, true),
            seconds: result.seconds,
            pairs: vec![result.clone()],
            ..Run::default()
        });
        write(&out.join("result.json"), &format!("{:#}\n", serde_json::json!(run)))?;
        write_reports(&run, out)?;

        let report = out.join("report.html");
        let scratch = Arc::new(scratch);
        let [baseline, candidate] = records.map(|record| Arm {
            curve: record.measured.curve.clone(),
            record,
            _scratch: scratch.clone(),
        });
        Ok(Self {
            result,
            report: std::path::absolute(&report).unwrap_or(report),
            baseline,
            candidate,
            summary: anstream::adapter::strip_str(&terminal_summary(&run)).to_string(),
        })
    }

    /// Panics with the findings and the path of the report, unless the pair has passed.
    #[track_caller]
    pub fn assert_passed(self) -> Self {
        assert!(self.result.passed, "\n{self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}report: {}", self.summary, self.report.display())
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Arm {
    /// A weight's gradient at a step, counted from 1.
    pub fn gradient(&self, step: usize, name: &str) -> Result<HostTensor> {
        let probe = self.record.measured.probes.get(&(step as i64));
        self.read(probe.map(|probe| &probe.gradients), step, name)
    }

    /// A trained weight after so many steps. With 0, any weight as it started.
    pub fn weight(&self, step: usize, name: &str) -> Result<HostTensor> {
        let files = match step {
            0 => self.record.measured.probes.get(&1).map(|probe| &probe.weights),
            _ => self.record.updated.get(&(step as i64)),
        };
        self.read(files, step, name)
    }

    fn read(&self, files: Option<&Vec<PathBuf>>, step: usize, name: &str) -> Result<HostTensor> {
        let Some(files) = files else {
            let kept = self.record.updated.len();
            return unrecordable(format!(
                "step {step} is not among the first {kept}, whose tensors were kept"
            ));
        };
        let tensors = TensorSet::open(files)?;
        if tensors.shape(name).is_none() {
            let guess = parity_spec::closest(name, tensors.names()).or(tensors.names().next());
            let guess = guess.unwrap_or_default();
            return unrecordable(format!("there is no tensor `{name}`; one of them is `{guess}`"));
        }
        Ok(tensors.read(name)?)
    }
}
