//! Gets the Python package into a command that knows nothing of it, and says what went wrong if no
//! record comes of that. A burn program has its recorder built in, which reads the same orders.

use std::path::{Path, PathBuf};

use parity_import::recorded::{Files, Imported};
use parity_process::{WaitError, log_tail};
use parity_schema::record::ArmRecord;
use parity_schema::record_folder::METRICS;
use parity_spec::read_text;
use serde_json::{Value, json};

use super::invocation::{Invocation, LINES_SHOWN};
use crate::listing::sorted_entries;
use crate::python::SITE_CUSTOMIZE;
use crate::scenario::Controls;
use crate::{Error, Result};

/// What a process leaves among the signs is a line or two.
const MAX_SIGN_BYTES: u64 = 1 << 16;
/// Room for all of torchrun's account of a failure.
const LAUNCHER_LINES: usize = 60;
/// Ends PyTorch's complaint about an op that it cannot make repeat.
const NO_FIXED_ORDER: &str = "does not have a deterministic implementation";

pub(super) struct Attachment {
    /// Where the command's processes leave word of how far they got.
    signs: PathBuf,
    record: PathBuf,
    /// The command's log. Each rank has one of its own beside it.
    output: PathBuf,
    steps: usize,
}

/// The folders of one attached run.
pub(super) struct Places<'a> {
    /// Holds the Python package.
    pub(super) python: &'a Path,
    /// The run's own, which lasts as long as its record.
    pub(super) scratch: &'a Path,
    pub(super) record: &'a Path,
    pub(super) output: &'a Path,
}

/// Leaves the tensors of only those steps that every rank kept.
pub(super) fn drop_partial_steps(arm: &mut ArmRecord) {
    let recorded = arm.observed.recording.iter().flat_map(|recording| &recording.steps);
    let kept: Vec<i64> = recorded.take_while(|it| it.is_kept).map(|it| it.step).collect();
    arm.updated.retain(|step, _| kept.contains(step));
    arm.samples.retain(|step, _| kept.contains(step));
    for (_, probe) in arm.measured.probes.iter_mut().filter(|(step, _)| !kept.contains(step)) {
        probe.gradients.clear();
    }
    arm.observed.probe_steps = Some(kept);
}

impl Attachment {
    /// Puts a folder in front of the command's `PYTHONPATH`, with all that the package must know.
    pub(super) fn new(
        command: &mut Invocation,
        places: &Places,
        mut orders: Value,
        controls: Controls,
        steps: usize,
    ) -> Result<Self> {
        let site = places.scratch.join("site");
        let signs = places.scratch.join("signs");
        orders["steps"] = json!(steps);
        orders["out"] = json!(places.record.to_string_lossy());
        orders["signs"] = json!(signs.to_string_lossy());
        orders["output"] = json!(places.output.to_string_lossy());
        let write = || {
            std::fs::create_dir(&site)?;
            std::fs::create_dir(&signs)?;
            std::os::unix::fs::symlink(
                places.python.join("parity_torch"),
                site.join("parity_torch"),
            )?;
            std::fs::write(site.join("sitecustomize.py"), SITE_CUSTOMIZE)?;
            std::fs::write(site.join("orders.json"), orders.to_string())
        };
        write().map_err(Error::writing(&site))?;

        let mut path = site.display().to_string();
        if path.contains(':') {
            return Err(Error::BadInput(format!(
                "PYTHONPATH cannot hold {path}, which has a colon; choose another --out"
            )));
        }
        if let Some(own) = command.variable("PYTHONPATH").filter(|own| !own.is_empty()) {
            path += &format!(":{own}");
        }
        command.env.push(("PYTHONPATH".into(), path));
        command.env.push(("PARITY_ORDERS".into(), site.join("orders.json").display().to_string()));
        if controls.seed && command.variable("PYTHONHASHSEED").is_none() {
            command.env.push(("PYTHONHASHSEED".into(), "0".into()));
        }
        // A rank that is killed would take its last words with it.
        command.env.push(("PYTHONUNBUFFERED".into(), "1".into()));
        Ok(Self { signs, record: places.record.into(), output: places.output.into(), steps })
    }

    /// The record of a command that has ended, with `failure` if it did not end well.
    pub(super) fn import(&self, failure: Option<WaitError>) -> Result<Imported> {
        if let Some(problem) = self.sign("problem") {
            return Err(Error::Trainer(format!("the command cannot be recorded: {problem}")));
        }
        let files = Files { folder: Some(self.record.clone()), ..Files::default() };
        let imported = self.record.join(METRICS).exists().then(|| files.import()).transpose()?;
        let is_whole = |it: &Imported| it.arm.measured.curve.steps.len() >= self.steps;
        match (imported, failure) {
            (Some(imported), None) => Ok(imported),
            // What follows a script that was stopped early may well fail, and gloo aborts at times.
            (Some(imported), Some(WaitError::Failed(_))) if is_whole(&imported) => Ok(imported),
            (_, Some(failure)) => Err(self.explain_failure(&failure)),
            (None, None) => Err(self.explain_silence()),
        }
    }

    fn sign(&self, name: &str) -> Option<String> {
        read_text(&self.signs.join(name), MAX_SIGN_BYTES).ok()
    }

    fn explain_silence(&self) -> Error {
        let problem = if self.sign("burn").is_some() {
            "never steps the optimizer that `parity_burn::record` gave it"
        } else if self.sign("python").is_none() {
            "started no Python that parity could attach to. That takes Python 3.10 or later, \
             without -I, -E or -S, and a wrapper that adds to PYTHONPATH and does not replace it. \
             A burn program must call `parity_burn::record`"
        } else if self.sign("torch").is_none() {
            "never imports torch; `parity diff` compares the logs of any other trainer"
        } else {
            "never takes a step: no torch.optim.Optimizer stepped after a backward pass"
        };
        let tail = log_tail(&self.output, LINES_SHOWN);
        let mut message = format!("the command {problem}");
        if !tail.is_empty() {
            message += &format!("\nits output, in {}, ends:\n{tail}", self.output.display());
        }
        Error::Trainer(message)
    }

    fn explain_failure(&self, failure: &WaitError) -> Error {
        let (whose, log) = match self.failing_rank() {
            Some(rank) => (format!("rank {rank}'s"), self.rank_log(rank)),
            None => ("its".into(), self.output.clone()),
        };
        let tail = log_tail(&log, LINES_SHOWN);
        let advice = match failure {
            WaitError::TimedOut(_) => "; raise --timeout, or the trainer's `timeout`",
            _ if tail.contains(NO_FIXED_ORDER) => "; --keep-kernels allows ops that do not repeat",
            _ => "",
        };
        let log = log.display();
        Error::Trainer(format!(
            "the command {failure}{advice}; {whose} output, in {log}, ends:\n{tail}"
        ))
    }

    fn rank_log(&self, rank: usize) -> PathBuf {
        self.output.with_file_name(format!("rank-{rank}.log"))
    }

    /// The first to end, since the others then fail for want of it. One that crashes leaves no
    /// word of its end, and is known from what torchrun says.
    fn failing_rank(&self) -> Option<usize> {
        let end = |rank: usize| self.sign(&format!("ended-{rank}"))?.parse::<u128>().ok();
        let logs = sorted_entries(self.output.parent()?);
        let rank_of =
            |log: &PathBuf| log.file_stem()?.to_str()?.strip_prefix("rank-")?.parse().ok();
        let ranks: Vec<usize> = logs.iter().filter_map(rank_of).collect();

        let account = log_tail(&self.output, LAUNCHER_LINES);
        let blamed = account.rsplit_once("Root Cause").and_then(|(_, cause)| {
            let (_, after) = cause.split_once("rank      : ")?;
            after.split_whitespace().next()?.parse().ok()
        });
        let crashed = blamed.filter(|&rank| ranks.contains(&rank) && end(rank).is_none());
        let first = ranks.iter().filter_map(|&rank| Some((end(rank)?, rank))).min();
        crashed.or(first.map(|(_, rank)| rank)).or(ranks.into_iter().min())
    }
}
