//! Keeps a run's record, a step at a time. It knows no backend: tensors come and go on the host.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::ThreadId;

use parity_judge::attached::kept_steps;
use parity_schema::judged::ObservedStep;
use parity_schema::record_folder::{SAMPLES, TensorKind, UPDATED};
use parity_schema::recording::{Microbatch, RecordedStep, RecordedTensor};
use parity_spec::{HostTensor, TensorSet, checkpoint_files, digest, write_tensors};

use crate::backend::dtype_name;
use crate::error::{Result, unrecordable, write};
use crate::folder::{Folder, INITIAL, tensor_file};
use crate::params::{Gradient, Names, Naming, Weight, Writes};
use crate::pass::Pass;
use crate::plan::Plan;
use crate::samples::Samples;
use crate::shadow::{self, Shadow};
use crate::untrained::Untrained;

/// Of the steps that a shadow follows, so many have their activations sampled.
const SAMPLED_STEPS: i64 = 8;

type Named = Vec<(String, HostTensor)>;

pub(crate) struct Ledger {
    pub(crate) plan: Plan,
    pub(crate) naming: Naming,
    folder: Folder,
    shadow: Shadow,
    untrained: Untrained,
    /// The weights that `record` returned. They are kept until the first update.
    initial: Vec<Weight>,
    /// The step under way.
    step: Step,
    has_started: bool,
    /// The one that steps the optimizer.
    thread: Option<ThreadId>,
    /// How many steps the files have.
    written_steps: usize,
}

#[derive(Default)]
struct Step {
    recorded: RecordedStep,
    /// The length of each distinct row, by its digest.
    rows: BTreeMap<u64, usize>,
    tokens: u64,
    samples: Samples,
    /// Present once the gradients have been read.
    grad_norm: Option<f64>,
}

impl Step {
    fn new(number: i64) -> Self {
        let mut step = Self::default();
        step.recorded.step = number;
        step
    }
}

fn named(weights: Vec<Weight>) -> Named {
    weights.into_iter().map(|weight| (weight.name, weight.tensor)).collect()
}

fn norm(tensor: &HostTensor) -> f64 {
    tensor.values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

fn norm_of_all(norms: impl Iterator<Item = f64>) -> f64 {
    norms.map(|norm| norm * norm).sum::<f64>().sqrt()
}

fn checksum((name, tensor): &(String, HostTensor)) -> u64 {
    digest::mix(digest::of_text(name) ^ digest::of_floats(0, &tensor.values))
}

fn digest_of_all(tensors: &Named) -> String {
    digest::hex(tensors.iter().map(checksum).fold(0, u64::wrapping_add))
}

fn note(dtypes: &mut Vec<String>, dtype: &str) {
    if let Err(place) = dtypes.binary_search(&dtype.to_owned()) {
        dtypes.insert(place, dtype.to_owned());
    }
}

/// Gives each of `weights` the values that the checkpoint in `folder` has for it.
fn load_seed(folder: &Path, weights: &mut [Weight], names: Names) -> Result<Writes> {
    let seed = TensorSet::open(&checkpoint_files(folder)?)?;
    let mut writes = Writes::new();
    for Weight { name, tensor, .. } in weights {
        if seed.shape(name) != Some(&tensor.shape) {
            let found = match (seed.shape(name), parity_spec::closest(name, seed.names())) {
                (Some(shape), _) => format!("has it as {shape:?}"),
                (None, Some(nearest)) => format!("lacks it, and has `{nearest}`"),
                (None, None) => "lacks it".into(),
            };
            let advice = match names {
                Names::Burn => "for a PyTorch checkpoint, use `record_as(Names::PyTorch, ..)`",
                Names::PyTorch => "give the model's fields the checkpoint's names and sizes",
            };
            let shape = &tensor.shape;
            return unrecordable(format!(
                "the model has `{name}` as {shape:?}, and the seed {found}; {advice}"
            ));
        }
        *tensor = seed.read(name)?;
        writes.insert(name.clone(), tensor.clone());
    }
    Ok(writes)
}

impl Ledger {
    pub(crate) fn new(plan: Plan) -> Self {
        let mut folder = Folder::default();
        folder.recording.is_attached = plan.is_attached;
        folder.recording.can_follow = true;
        folder.observed.ranks = Some(1);
        let controls = plan.orders.controls;
        folder.observed.controls.extend(controls.seed.then(|| "seed".into()));
        folder.observed.controls.extend(controls.deterministic.then(|| "repeatable".into()));
        Self {
            naming: Naming { renamed: plan.orders.names.clone(), ..Naming::default() },
            plan,
            folder,
            shadow: Shadow::default(),
            untrained: Untrained::default(),
            initial: Vec::new(),
            step: Step::new(1),
            has_started: false,
            thread: None,
            written_steps: 0,
        }
    }

    fn number(&self) -> i64 {
        self.step.recorded.step
    }

    pub(crate) fn is_over(&self) -> bool {
        self.plan.steps.is_some_and(|last| self.number() > last)
    }

    fn is_kept(&self) -> bool {
        self.number() <= self.plan.orders.kept_steps
    }

    fn is_probed(&self) -> bool {
        self.plan.probe_steps.contains(&self.number())
    }

    pub(crate) fn is_sampled(&self) -> bool {
        self.is_probed() || (self.is_kept() && self.number() <= SAMPLED_STEPS)
    }

    pub(crate) fn has_gradients(&self) -> bool {
        self.step.grad_norm.is_some()
    }

    /// Whether [`Self::before_update`] does.
    pub(crate) fn needs_weights(&self) -> bool {
        self.number() == 1 || self.is_probed() || self.shadow.has_moved_weights()
    }

    pub(crate) fn describe_backend(&mut self, name: String, uses_tf32: bool) {
        let observed = &mut self.folder.observed;
        observed.wrappers = vec![format!("burn on {name}")];
        observed.versions.insert("parity-burn".into(), env!("CARGO_PKG_VERSION").into());
        if uses_tf32 {
            note(&mut observed.dtypes.compute, "tfloat32");
        }
    }

    /// Returns the weights that the first step starts from, where they are not the model's own.
    pub(crate) fn start(&mut self, mut weights: Vec<Weight>) -> Result<Writes> {
        if std::mem::replace(&mut self.has_started, true) {
            return unrecordable(
                "`record` was called twice; a run has one model and one optimizer",
            );
        }
        if !weights.iter().any(|weight| weight.is_trained) {
            return unrecordable("the model has no weight that asks for a gradient");
        }
        if let Some(signs) = &self.plan.signs {
            write(&signs.join("burn"), "")?;
        }
        for weight in &weights {
            let mut recorded = RecordedTensor::default();
            recorded.name = weight.name.clone();
            recorded.elements = weight.tensor.values.len() as u64;
            recorded.is_trained = weight.is_trained;
            self.folder.recording.tensors.push(recorded);
            if weight.is_trained {
                let dtypes = &mut self.folder.observed.dtypes;
                note(&mut dtypes.weights, dtype_name(weight.dtype));
                note(&mut dtypes.compute, dtype_name(weight.dtype));
                self.folder.recording.has_coarse_weights |= weight.dtype.size() < size_of::<f32>();
            }
        }
        if let Some(bytes) = self.plan.disk_bytes {
            self.plan.orders.kept_steps = kept_steps(&self.folder.recording.tensors, bytes) as i64;
        }
        let mut writes = match &self.plan.checkpoint {
            Some(folder) => load_seed(folder, &mut weights, self.naming.names)?,
            None => Writes::new(),
        };
        writes.extend(self.shadow.begin(&self.plan.orders, 1, &weights)?);
        self.untrained = Untrained::new(&weights, &writes);
        for weight in &mut weights {
            if let Some(written) = writes.get(&weight.name) {
                weight.tensor = written.clone();
            }
        }
        self.initial = weights;
        Ok(writes)
    }

    pub(crate) fn add_pass(&mut self, Pass { batch, loss, loss_dtype, excerpts }: Pass) {
        note(&mut self.folder.observed.dtypes.loss, dtype_name(loss_dtype));
        let mut microbatch = Microbatch::default();
        microbatch.loss = loss;
        self.step.recorded.microbatches.push(microbatch);
        self.step.tokens += batch.token_keys.len() as u64;
        self.step.rows.extend(batch.rows);
        excerpts.into_iter().for_each(|excerpt| self.step.samples.add(excerpt));
    }

    /// Returns the leader's, where they take the place of the run's `own`.
    pub(crate) fn take_gradients(&mut self, own: Vec<Gradient>, is_early: bool) -> Result<Writes> {
        let number = self.number();
        if self.has_gradients() {
            return unrecordable(format!(
                "step {number} calls `before_clip` twice; call it once, on the sum over microbatches"
            ));
        }
        let writes = shadow::leaders_gradients(&self.plan.orders, number, &own)?;
        let mut norms = Vec::new();
        for Gradient { name, dtype, tensor } in &own {
            dtype
                .iter()
                .for_each(|&it| note(&mut self.folder.observed.dtypes.gradients, dtype_name(it)));
            let own_norm = *norms.push_mut(norm(tensor));
            self.folder.gradient_norms.entry(name.clone()).or_default().insert(number, own_norm);
        }
        self.step.grad_norm = Some(norm_of_all(norms.into_iter()));

        let own = Named::from_iter(own.into_iter().map(|it| (it.name, it.tensor)));
        let recorded = &mut self.step.recorded;
        recorded.reads_early = is_early;
        recorded.gradients = Some(digest_of_all(&own));
        if number == 1 {
            recorded.checksums = own.iter().map(|it| (it.0.clone(), checksum(it))).collect();
            // It is likely to equal the baseline to the end, and is run again if not.
            if recorded.checksums == self.plan.orders.equal_gradients {
                self.plan.orders.kept_steps = 0;
            }
        }
        if self.is_kept() || self.is_probed() {
            self.keep(TensorKind::Gradients.folder(), &own)?;
        }
        Ok(writes)
    }

    /// Stores a step's tensors, or in a later shadow their gaps from the first's.
    fn keep(&mut self, kind: &str, tensors: &Named) -> Result<()> {
        let number = self.number();
        let Some(reference) = self.plan.orders.reference.as_ref().filter(|_| self.is_kept()) else {
            return Ok(write_tensors(&tensor_file(&self.plan.out, kind, number), tensors)?);
        };
        let recorded = &mut self.step.recorded;
        for (name, gap) in shadow::gaps(reference, kind, number, tensors)? {
            if kind == UPDATED {
                recorded.updated_distances.insert(name, gap.distance);
            } else {
                recorded.gradient_slopes.insert(name.clone(), gap.slope);
                recorded.worst_rows.insert(name.clone(), gap.worst_row);
                recorded.gradient_distances.insert(name, gap.distance);
            }
        }
        Ok(())
    }

    /// `used` are the gradients that the optimizer gets. Returns the weights that it is to start from.
    pub(crate) fn before_update(
        &mut self,
        used: &[Gradient],
        weights: Option<Vec<Weight>>,
    ) -> Result<Writes> {
        self.check_step()?;
        let norms = BTreeMap::from_iter(used.iter().map(|it| (it.name.clone(), norm(&it.tensor))));
        self.step.recorded.used_norm = Some(norm_of_all(norms.values().copied()));
        if self.is_kept() {
            self.step.recorded.used_norms = norms;
        }
        let Some(mut weights) = weights else { return Ok(Writes::new()) };
        let writes = self.shadow.restore(&mut weights);
        if self.number() == 1 {
            self.keep_initial(&mut weights)?;
        }
        if self.number() == 1 || self.is_probed() {
            let weights = named(weights);
            let file = tensor_file(&self.plan.out, TensorKind::Weights.folder(), self.number());
            write_tensors(&file, &weights)?;
        }
        Ok(writes)
    }

    /// Code may change weights between `record` and the first update. The other arm must not be given
    /// that change, since it would hide a missing one, and double one that both arms make.
    fn keep_initial(&mut self, weights: &mut [Weight]) -> Result<()> {
        let initial = std::mem::take(&mut self.initial);
        let mut has_changed = false;
        for (weight, first) in weights.iter_mut().zip(&initial) {
            if weight.is_trained || weight.name != first.name {
                has_changed |= weight.tensor != first.tensor;
            } else {
                // Forward has moved running statistics, which is no difference in the start.
                weight.tensor = first.tensor.clone();
            }
        }
        if has_changed && self.plan.orders.perturbation.is_none() {
            write_tensors(&tensor_file(&self.plan.out, INITIAL, 1), &named(initial))?;
        }
        Ok(())
    }

    fn check_step(&mut self) -> Result<()> {
        let thread = std::thread::current().id();
        if *self.thread.get_or_insert(thread) != thread {
            return unrecordable(
                "several threads step the optimizer, as under DDP; use one device, or burn-train's multi-device strategy",
            );
        }
        if self.step.recorded.microbatches.is_empty() {
            return unrecordable(format!(
                "step {} has no loss; call `parity_burn::backward(&loss)` in place of \
                 `loss.backward()`, and in a test on the closure's own thread",
                self.number()
            ));
        }
        Ok(())
    }

    /// Ends the step. Returns the weights that the next starts from, where they are not these.
    pub(crate) fn after_update(&mut self, rate: f64, weights: Vec<Weight>) -> Result<Writes> {
        let number = self.number();
        self.untrained.update(&weights);
        let trained = weights.iter().filter(|weight| weight.is_trained);
        let updated = Named::from_iter(trained.map(|it| (it.name.clone(), it.tensor.clone())));
        self.folder.digests.updated.insert(number, digest_of_all(&updated));
        if self.is_kept() {
            self.step.recorded.is_kept = true;
            self.keep(UPDATED, &updated)?;
        }
        self.step.samples.write(&tensor_file(&self.plan.out, SAMPLES, number))?;

        let step = std::mem::replace(&mut self.step, Step::new(number + 1));
        self.add_step(step, rate);
        // Ever less often, so that a long run's writing grows no faster than the run does.
        if self.is_over() || (number as u64).is_power_of_two() {
            self.flush()?;
        }
        if self.is_over() {
            return Ok(Writes::new());
        }
        self.shadow.begin(&self.plan.orders, number + 1, &weights)
    }

    fn add_step(&mut self, Step { mut recorded, rows, tokens, grad_norm, .. }: Step, rate: f64) {
        let Folder { curve, digests, observed, recording, .. } = &mut self.folder;
        // Devices finish in any order, which must change no bit.
        recorded.microbatches.sort_by(|one, other| one.loss.total_cmp(&other.loss));
        curve.steps.push(recorded.step);
        curve.loss.push(recorded.microbatches.iter().map(|pass| pass.loss).sum());
        curve.grad_norm.push(grad_norm);
        recorded.rows = [rows.len() as u64, rows.values().sum::<usize>() as u64];
        if !rows.is_empty() {
            digests.batches.insert(recorded.step, digest::hex(digest::of_batch(rows.into_keys())));
        }
        let mut seen = ObservedStep::default();
        seen.step = recorded.step;
        seen.rates = vec![rate];
        seen.tokens = (tokens > 0).then_some(tokens);
        observed.steps.push(seen);
        recording.steps.push(recorded);
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        let steps = self.folder.curve.steps.len();
        if std::mem::replace(&mut self.written_steps, steps) < steps {
            self.folder.write(&self.plan.out)?;
        }
        Ok(())
    }

    /// For a closure that has returned.
    pub(crate) fn finish(mut self) -> Result<Untrained> {
        let passes = self.step.recorded.microbatches.len();
        // Fewer are what an epoch leaves over when gradients are accumulated.
        let last_step = self.folder.recording.steps.last();
        let has_unseen_step = last_step.is_some_and(|last| passes >= last.microbatches.len());
        match (self.has_started, self.number()) {
            (false, _) => unrecordable("it never calls `parity_burn::record` on its own thread"),
            (true, 1) => unrecordable("it never steps the optimizer that `record` gave it"),
            (true, next) if has_unseen_step => unrecordable(format!(
                "after step {} it goes on calling `backward`, and never steps the optimizer that \
                 `record` gave it; train with that one to the end",
                next - 1
            )),
            (true, _) => self.flush().map(|()| self.untrained),
        }
    }
}
