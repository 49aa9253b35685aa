//! The optimizer that records each step, and in a shadow run takes over the weights and gradients.

use std::sync::Arc;

use burn_core::module::AutodiffModule;
use burn_core::tensor::DType;
use burn_core::tensor::backend::AutodiffBackend;
use burn_optim::{GradientsParams, LearningRate, MultiGradientsParams, Optimizer};

use crate::backend::multiplies_in_tf32;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::params::Names;
use crate::run::Run;

/// An optimizer that [`record`] has wrapped. It steps as the one inside does.
#[derive(Clone)]
pub struct Recorded<O> {
    optimizer: O,
    run: Option<Flushing>,
}

/// Training may end at any step, and its optimizer is then dropped.
#[derive(Clone)]
struct Flushing(Arc<Run>);

impl Drop for Flushing {
    fn drop(&mut self) {
        self.0.with(Ledger::flush);
    }
}

/// Starts to record a model's training. Train with the model and the optimizer that come back.
///
/// In a comparison the model may come back with other weights: a scenario's seed, or the other arm's.
/// Outside one, nothing is changed or recorded.
pub fn record<B, M, O>(model: M, optimizer: O) -> (M, Recorded<O>)
where
    B: AutodiffBackend,
    M: AutodiffModule<B>,
    O: Optimizer<M, B>,
{
    record_as(Names::Burn, model, optimizer)
}

/// As [`record`], with the tensors under other names.
pub fn record_as<B, M, O>(names: Names, model: M, optimizer: O) -> (M, Recorded<O>)
where
    B: AutodiffBackend,
    M: AutodiffModule<B>,
    O: Optimizer<M, B>,
{
    let run = Run::current();
    let start = |ledger: &mut Ledger| {
        // Asking a model for its device would draw its weights, which must follow the seed.
        if ledger.plan.orders.controls.seed {
            B::seed(&B::Device::default(), 0);
        }
        ledger.naming.names = names;
        let weights = ledger.naming.weights(&model);
        ledger.naming.check_ties(&model)?;
        let device = model.devices().into_iter().next().unwrap_or_default();
        let has_fp32 = weights.iter().any(|weight| weight.dtype == DType::F32);
        let uses_tf32 = has_fp32 && multiplies_in_tf32::<B::InnerBackend>(&device);
        ledger.describe_backend(B::name(&device), uses_tf32);
        Ok((ledger.naming.clone(), ledger.start(weights)?))
    };
    let model = match run.as_ref().and_then(|run| run.with(start)) {
        Some((naming, writes)) => naming.write_weights(model, &writes),
        None => model,
    };
    (model, Recorded { optimizer, run: run.map(Flushing) })
}

/// Call this if you clip or otherwise change the gradients by hand, before you do. They are then
/// compared as backward left them, and what follows is checked as part of the update.
pub fn before_clip<B: AutodiffBackend>(
    model: &impl AutodiffModule<B>,
    mut gradients: GradientsParams,
) -> GradientsParams {
    let read = |ledger: &mut Ledger| match ledger.plan.orders.after_clipping {
        true => Ok(()),
        false => read_gradients(ledger, model, &mut [&mut gradients], true),
    };
    if let Some(run) = Run::current() {
        run.with(read);
    }
    gradients
}

fn read_gradients<B: AutodiffBackend>(
    ledger: &mut Ledger,
    model: &impl AutodiffModule<B>,
    parts: &mut [&mut GradientsParams],
    is_early: bool,
) -> Result<()> {
    let own = ledger.naming.gradients(model, parts);
    let writes = ledger.take_gradients(own, is_early)?;
    ledger.naming.write_gradients(model, parts, &writes);
    Ok(())
}

impl<O> Recorded<O> {
    /// Gives the model whatever weights `work` asks for.
    fn rewrite<B: AutodiffBackend, M: AutodiffModule<B>>(
        &self,
        model: M,
        work: impl FnOnce(&mut Ledger, &M) -> Result<crate::params::Writes>,
    ) -> M {
        let with_names = |ledger: &mut Ledger| Ok((work(ledger, &model)?, ledger.naming.clone()));
        match self.run.as_ref().and_then(|run| run.0.with(with_names)) {
            Some((writes, naming)) => naming.write_weights(model, &writes),
            None => model,
        }
    }

    fn before_update<B: AutodiffBackend, M: AutodiffModule<B>>(
        &self,
        model: M,
        parts: &mut [&mut GradientsParams],
    ) -> M {
        self.rewrite(model, |ledger, model| {
            ledger.naming.check_ties(model)?;
            if !ledger.has_gradients() {
                read_gradients(ledger, model, parts, false)?;
            }
            let used = ledger.naming.gradients(model, parts);
            let weights = ledger.needs_weights().then(|| ledger.naming.weights(model));
            ledger.before_update(&used, weights)
        })
    }

    fn after_update<B: AutodiffBackend, M: AutodiffModule<B>>(&self, model: M, rate: f64) -> M {
        self.rewrite(model, |ledger, model| ledger.after_update(rate, ledger.naming.weights(model)))
    }
}

impl<B, M, O> Optimizer<M, B> for Recorded<O>
where
    B: AutodiffBackend,
    M: AutodiffModule<B>,
    O: Optimizer<M, B>,
{
    type Record = O::Record;

    fn step(&mut self, rate: LearningRate, model: M, mut gradients: GradientsParams) -> M {
        let model = self.before_update(model, &mut [&mut gradients]);
        let model = self.optimizer.step(rate, model, gradients);
        self.after_update(model, rate)
    }

    fn step_multi(
        &mut self,
        rate: LearningRate,
        model: M,
        mut gradients: MultiGradientsParams,
    ) -> M {
        let mut parts = Vec::from_iter(gradients.grads.iter_mut().map(|(part, _)| part));
        let model = self.before_update(model, &mut parts);
        let model = self.optimizer.step_multi(rate, model, gradients);
        self.after_update(model, rate)
    }

    fn to_record(&self) -> Self::Record {
        self.optimizer.to_record()
    }

    fn load_record(self, record: Self::Record) -> Self {
        Self { optimizer: self.optimizer.load_record(record), run: self.run }
    }
}
