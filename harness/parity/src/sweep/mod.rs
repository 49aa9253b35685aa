//! Every valid layout against `single`, as a scenario that is written on the spot.

mod layouts;
mod template;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use parity_engine::{Fault, choose_pieces};
use parity_schema::arm::{Precision, Strategy};
use parity_schema::judged::JudgedRun;
use parity_schema::layout::Layout;
use parity_schema::result::Verdict;
use parity_spec::Table;

use self::template::Template;
use crate::plan::{Inputs, model_config};
use crate::{Error, Event, Options, Outcome, Result, Scenario, Suite, plan};

const DEFAULT_BASE: &str = "\
model.preset = 'llama-tiny'
data = { seq_len = 32, global_batch = 8 }
train = { steps = 10, lr = 3e-3 }";
const SHRUNK_FILE: &str = "shrunk.toml";

/// What to sweep. Start from [`SweepOptions::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SweepOptions {
    /// Gives the model, the data and the settings. By default, a tiny Llama.
    pub scenario: Option<PathBuf>,
    /// The most ranks that a layout may have.
    pub ranks: usize,
    /// Whether to use exact arithmetic, so that every layout owes equal bits.
    pub is_exact: bool,
    /// By default those of the scenario's pairs, or else fp32 and bf16.
    pub precisions: Vec<Precision>,
    /// The trainer to sweep. By default the scenario's, if it has just one.
    pub trainer: Option<String>,
    /// A fault to plant in every layout that has a place for it.
    pub fault: Option<Fault>,
}

impl SweepOptions {
    /// The `ranks` of [`SweepOptions::default`].
    pub const DEFAULT_RANKS: usize = 4;
    /// The number of layouts grows faster than the ranks do.
    pub const MAX_RANKS: usize = 128;

    /// The binary's arguments for the same sweep.
    fn arguments(&self) -> Vec<String> {
        let mut words = vec!["sweep".into(), "--ranks".into(), self.ranks.to_string()];
        words.extend(self.scenario.iter().map(|path| path.display().to_string()));
        words.extend(self.is_exact.then(|| "--exact".into()));
        words.extend(self.precisions.iter().map(|precision| format!("--precision={precision}")));
        words.extend(self.trainer.iter().map(|name| format!("--trainer={name}")));
        words.extend(self.fault.map(|fault| format!("--fault={fault}")));
        words
    }

    fn trainer(&self, base: &Scenario) -> Option<String> {
        if self.trainer.is_none() && self.fault.is_none() && base.trainers.len() == 1 {
            return base.trainers.keys().next().cloned();
        }
        self.trainer.clone()
    }

    fn precisions(&self, base: &Scenario) -> Vec<Precision> {
        if !self.precisions.is_empty() {
            return self.precisions.clone();
        }
        if base.pairs.is_empty() {
            return vec![Precision::Fp32, Precision::Bf16];
        }
        let stated = base.pairs.iter().map(|pair| pair.candidate.strategy.precision);
        stated.collect::<BTreeSet<_>>().into_iter().rev().collect()
    }
}

impl Default for SweepOptions {
    fn default() -> Self {
        Self {
            scenario: None,
            ranks: Self::DEFAULT_RANKS,
            is_exact: false,
            precisions: Vec::new(),
            trainer: None,
            fault: None,
        }
    }
}

/// The layouts of a sweep, ready to run.
pub struct Sweep {
    suite: Suite,
    template: Template,
    options: Options,
}

/// A scenario of the simplest layout that failed a sweep.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// Where it was written, in the output folder.
    pub path: PathBuf,
    /// What was written.
    pub text: String,
}

impl Sweep {
    /// Finds the layouts that fit. Fails if none does.
    pub fn new(sweep: &SweepOptions, options: &Options) -> Result<Self> {
        if sweep.ranks > SweepOptions::MAX_RANKS {
            let most = SweepOptions::MAX_RANKS;
            return Err(Error::BadInput(format!("a sweep may have {most} ranks; lower `ranks`")));
        }
        options.check()?;
        let path = sweep.scenario.as_deref().unwrap_or(Path::new("sweep"));
        let text = match &sweep.scenario {
            Some(path) => Scenario::read_text(path)?,
            None => DEFAULT_BASE.to_owned(),
        };
        let base = Scenario::parse(&text, path)?;
        let trainer = sweep.trainer(&base);
        let table = model_table(&base, trainer.is_some())?;
        let (layouts, left_out) = layouts::fitting(&base, table.as_ref(), sweep.ranks);
        if layouts.is_empty() {
            return Err(Error::BadInput(format!(
                "no layout of up to {} ranks fits this model and batch; raise --ranks",
                sweep.ranks
            )));
        }
        let template = Template {
            faulty: faulty_layouts(&base, &layouts, sweep, options)?,
            head: template::head(&text, &base.folder, sweep.is_exact)?,
            trainer,
            fault: sweep.fault,
        };
        let scenario = Scenario::parse(&template.text(&layouts, &sweep.precisions(&base)), path)?;
        let generated_by = Some(sweep.arguments());
        let suite = Suite { left_out, generated_by, ..scenario.into() };
        Ok(Self { suite, template, options: options.clone() })
    }

    /// As [`Plan::run`](crate::Plan::run). If a layout fails, the simplest is written as a scenario.
    pub fn run(self, listener: &(dyn Fn(Event) + Sync)) -> Result<(Outcome, Option<Shrunk>)> {
        let plan = plan(self.suite, &self.options)?;
        let outcome = plan.run_holding_folder(listener)?;
        let Some((layout, precision)) = simplest_failure(&outcome.result) else {
            return Ok((outcome, None));
        };
        let scenario = self.template.text(&[layout], &[precision]);
        let text = format!("# The smallest layout that still fails is {layout}.\n{scenario}");
        plan.out.write(SHRUNK_FILE, &text)?;
        Ok((outcome, Some(Shrunk { path: self.options.out.join(SHRUNK_FILE), text })))
    }
}

/// A trainer may have a model that the engine does not know.
fn model_table(base: &Scenario, has_trainer: bool) -> Result<Option<Table>> {
    match base.model.as_ref().map(model_config) {
        Some(Ok(config)) => Ok(Some(config.table())),
        Some(Err(error)) if !has_trainer => Err(error),
        Some(Err(_)) | None => Ok(None),
    }
}

/// The layouts that have a place for the sweep's fault.
fn faulty_layouts(
    base: &Scenario,
    layouts: &[Layout],
    sweep: &SweepOptions,
    options: &Options,
) -> Result<BTreeSet<Layout>> {
    let Some(fault) = sweep.fault else { return Ok(BTreeSet::new()) };
    let scratch = tempfile::tempdir().map_err(Error::writing(&std::env::temp_dir()))?;
    let inputs = Inputs::prepare(base, base.steps(options.steps), scratch.path(), None)?;
    let Some(mut engine) = inputs.engine else {
        return Err(Error::bad_input(
            "--fault needs a scenario that the built-in engine can train",
        ));
    };
    if sweep.is_exact {
        engine.training.pieces = Some(choose_pieces(engine.training.seq_len, []));
    }
    let has_place = |&layout: &Layout| {
        fault.check_arm(&engine.job(Strategy::new(layout, Precision::Fp32))).is_ok()
    };
    let faulty: BTreeSet<Layout> = layouts.iter().copied().filter(has_place).collect();
    if faulty.is_empty() {
        return Err(Error::BadInput(format!(
            "no layout of this sweep can host `{fault}`, which needs {}",
            fault.needs()
        )));
    }
    Ok(faulty)
}

/// Every part of a layout has been run too, so nothing is left to shrink.
fn simplest_failure(result: &JudgedRun) -> Option<(Layout, Precision)> {
    let failed = result.pairs.iter().filter(|pair| pair.verdict == Verdict::Diverged);
    let arms = failed.map(|pair| &pair.candidate);
    let failures =
        arms.filter_map(|arm| Some((arm.layout.as_ref()?.parse().ok()?, arm.precision?)));
    failures.min_by_key(|(layout, _)| layouts::complexity(*layout))
}
