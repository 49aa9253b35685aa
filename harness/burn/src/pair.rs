//! Two closures in, a verdict out: what `parity compare` does to two commands, inside one process.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use parity_import::recorded::Files;
use parity_judge::attached::State;
use parity_judge::{
    ArmPlan, Criterion, Evidence, NoiseSource, PairPlan, RerunError, ShadowPerturbation, Shadowing,
    Terms, attached, decide, measure_noise,
};
use parity_render::file_stem;
use parity_schema::arm::Precision;
use parity_schema::judged::JudgedPair;
use parity_schema::record::ArmRecord;
use parity_schema::result::{Check, PairResult, Verdict};

use crate::error::{Error, Result};
use crate::outcome::Outcome;
use crate::plan::{Controls, Orders, Plan};
use crate::run::Run;
use crate::untrained::Untrained;

const DEFAULT_DISK_BYTES: u64 = 2_000_000_000;

/// By test, how many pairs it has run.
static PAIRS_RUN: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

/// Panics unless two ways of training differ by rounding at most. The message has the findings, and
/// the path of the report. See [`Pair`] for what the closures must do.
#[track_caller]
pub fn assert_parity<T, U>(baseline: impl Fn() -> T, candidate: impl Fn() -> U) -> Outcome {
    match Pair::new(baseline, candidate).run() {
        Ok(outcome) => outcome.assert_passed(),
        Err(error) => panic!("{error}"),
    }
}

/// Two ways of training one model: a baseline that is trusted, and a candidate that is tested.
///
/// Each closure builds a model and an optimizer, passes them to [`record`](crate::record), and trains
/// them on its own thread. It is run several times, and must see the same data each time.
#[must_use]
pub struct Pair<'a> {
    baseline: Box<dyn Fn() + 'a>,
    candidate: Box<dyn Fn() + 'a>,
    terms: Terms,
    out: Option<PathBuf>,
    disk_bytes: u64,
    shares_weights: bool,
    must_repeat: bool,
}

/// One run of a closure.
struct Trained {
    folder: PathBuf,
    record: ArmRecord,
    untrained: Untrained,
}

/// The runs of one pair, each in a folder of its own.
struct Runs<'a> {
    pair: &'a Pair<'a>,
    scratch: &'a Path,
    count: Cell<usize>,
}

/// The baseline, ready to follow the candidate's record.
struct Shadow<'a> {
    runs: &'a Runs<'a>,
    orders: Orders,
    first: OnceCell<PathBuf>,
    /// What each run ended with. The first is the plain one.
    states: RefCell<Vec<State>>,
}

impl<'a> Pair<'a> {
    /// The candidate starts from the baseline's weights, and is held to measured noise.
    pub fn new<T, U>(baseline: impl Fn() -> T + 'a, candidate: impl Fn() -> U + 'a) -> Self {
        Self {
            baseline: Box::new(move || drop(baseline())),
            candidate: Box::new(move || drop(candidate())),
            terms: Terms::new(Criterion::Noise),
            out: None,
            disk_bytes: DEFAULT_DISK_BYTES,
            shares_weights: true,
            must_repeat: true,
        }
    }

    /// Asks for equal bits.
    pub fn bitwise(mut self) -> Self {
        self.terms.criterion = Criterion::Bitwise;
        self
    }

    /// Gives no verdict unless this check has run.
    pub fn require(mut self, check: Check) -> Self {
        self.terms.require.push(check);
        self
    }

    /// Leaves the candidate its own starting weights, which must then equal the baseline's.
    pub fn own_weights(self) -> Self {
        Self { shares_weights: false, ..self }
    }

    /// Allows a backend whose sums have no fixed order, so that a closure need not repeat its bits.
    pub fn keep_kernels(self) -> Self {
        Self { must_repeat: false, ..self }
    }

    /// The folder for the report. By default it is in `parity-out`, and is named after the test.
    pub fn out(self, folder: impl Into<PathBuf>) -> Self {
        Self { out: Some(folder.into()), ..self }
    }

    /// About how much temporary room whole tensors may take. Default 2 GB. Later steps are compared
    /// by their curves and their gradients' norms.
    pub fn disk_bytes(self, disk_bytes: u64) -> Self {
        Self { disk_bytes, ..self }
    }

    /// Trains and judges the arms, and writes the report. A pair that fails is no error.
    pub fn run(self) -> Result<Outcome> {
        let started = SystemTime::now();
        let name = next_name();
        let out =
            self.out.clone().unwrap_or_else(|| Path::new("parity-out").join(file_stem(&name)));
        let unwritten = |cause| Error::Unwritten { path: std::env::temp_dir(), cause };
        let scratch = tempfile::tempdir().map_err(unwritten)?;

        let runs = Runs { pair: &self, scratch: scratch.path(), count: Cell::new(0) };
        let baseline = runs.baseline(Orders::default(), Some(self.disk_bytes))?;
        let leader = self.shares_weights.then(|| baseline.folder.clone());
        let mut orders = Orders { leader, ..Orders::default() };
        let mut candidate = runs.candidate(&orders)?;
        // With the same tensors under other names, it has yet to be given the baseline's weights.
        orders.names = attached::renaming(&baseline.record, &candidate.record);
        // If only one arm calls `before_clip`, both are read where their optimizers get them.
        orders.after_clipping = attached::clips_by_hand(&baseline.record, &candidate.record);
        if !orders.names.is_empty() || orders.after_clipping {
            candidate = runs.candidate(&orders)?;
        }
        // Sharing is for weights that are drawn. A mask or a table that differs is a finding.
        if candidate.untrained.has_replaced() {
            orders.constants = candidate.untrained.constants(&runs.candidate(&orders)?.untrained);
        }
        if !orders.constants.is_empty() {
            candidate = runs.candidate(&orders)?;
        }
        // Its reruns start as it did, also in weights that the baseline lacks.
        orders.leader = Some(candidate.folder.clone());
        if self.terms.require.contains(&Check::Repeat) {
            candidate.record.repeat = Some(runs.candidate(&orders)?.record.measured);
        }

        let mut heading =
            PairResult::unjudged(name, "baseline vs candidate".into(), self.terms.expected());
        heading.baseline.name = "baseline".into();
        heading.baseline.curve = baseline.record.measured.curve.clone();
        heading.candidate.name = "candidate".into();
        heading.candidate.curve = candidate.record.measured.curve.clone();
        let result =
            runs.judge(&baseline, &candidate, &orders, heading.clone()).unwrap_or_else(|why| {
                PairResult { verdict: Verdict::Error, reason: Some(why.to_string()), ..heading }
                    .into()
            });
        Outcome::write(result, [baseline.record, candidate.record], scratch, started, &out)
    }
}

/// `cargo test` names a thread after its test.
fn next_name() -> String {
    let test = std::thread::current().name().unwrap_or("pair").to_owned();
    let mut counts = PAIRS_RUN.lock().unwrap_or_else(PoisonError::into_inner);
    let count = counts.entry(test.clone()).or_default();
    *count += 1;
    if *count == 1 { test } else { format!("{test}-{count}") }
}

impl Runs<'_> {
    fn baseline(&self, orders: Orders, disk_bytes: Option<u64>) -> Result<Trained> {
        self.train("baseline", &self.pair.baseline, orders, disk_bytes)
    }

    fn candidate(&self, orders: &Orders) -> Result<Trained> {
        self.train("candidate", &self.pair.candidate, orders.clone(), Some(self.pair.disk_bytes))
    }

    fn train(
        &self,
        role: &str,
        closure: &dyn Fn(),
        mut orders: Orders,
        disk_bytes: Option<u64>,
    ) -> Result<Trained> {
        let folder = self.scratch.join(self.count.replace(self.count.get() + 1).to_string());
        // A backend has one generator for the whole process, which other tests may be drawing from.
        orders.controls = Controls { seed: false, deterministic: self.pair.must_repeat };
        let plan =
            Plan { out: folder.clone(), orders, is_attached: true, disk_bytes, ..Plan::default() };
        let unrecorded =
            |error| Error::Unrecordable(format!("the {role} cannot be recorded: {error}"));
        let untrained = Run::of_closure(plan, closure).map_err(unrecorded)?;
        let mut record = Files { folder: Some(folder.clone()), ..Files::default() }.import()?.arm;
        record.observed.probe_steps = Some(record.updated.keys().copied().collect());
        Ok(Trained { folder, record, untrained })
    }

    /// `orders` are for a rerun of the candidate.
    fn judge(
        &self,
        baseline: &Trained,
        candidate: &Trained,
        orders: &Orders,
        heading: PairResult,
    ) -> Result<JudgedPair, RerunError> {
        let terms = &self.pair.terms;
        let mut evidence = Evidence::new(Some(&baseline.record), &candidate.record, terms);
        let mut noise = None;
        let mut states = Vec::new();
        if terms.criterion == Criterion::Noise && !attached::is_settled(&evidence) {
            let orders = Orders {
                kept_steps: candidate.record.updated.len() as i64,
                leader: Some(candidate.folder.clone()),
                follows: true,
                after_clipping: orders.after_clipping,
                ..Orders::default()
            };
            let shadow =
                Shadow { runs: self, orders, first: OnceCell::new(), states: RefCell::default() };
            let unknown = ArmPlan::recorded(Precision::Fp32);
            let plan = PairPlan::new(unknown, unknown);
            noise = Some(measure_noise(&evidence, &plan, NoiseSource::Shadow(&shadow))?);
            states = shadow.states.take();
        }
        evidence.noise = noise.as_ref();
        let mut result = decide(&evidence, heading);
        let (due, perturbed) = states.split_first().unwrap_or((&baseline.untrained.state, &[]));
        attached::check_state(&mut result, terms, [due, &candidate.untrained.state], perturbed);
        // A finding counts only if it is not of chance.
        if result.verdict == Verdict::Diverged {
            attached::check_repeats(&candidate.record, &self.candidate(orders)?.record, true)?;
        }
        Ok(result)
    }
}

impl Shadowing for Shadow<'_> {
    fn follow(&self, perturbation: Option<ShadowPerturbation>) -> Result<ArmRecord, RerunError> {
        let reference = self.first.get().cloned();
        let run =
            self.runs.baseline(Orders { perturbation, reference, ..self.orders.clone() }, None)?;
        self.first.get_or_init(|| run.folder);
        self.states.borrow_mut().push(run.untrained.state);
        Ok(run.record)
    }

    fn reads_alike(&self) -> bool {
        !self.orders.after_clipping
    }
}
