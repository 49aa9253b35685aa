//! One step of training, from its batch to its report.

use std::time::Instant;

use parity_kernels::Tensor;
use parity_nn::{Failure, TokenLosses};
use parity_schema::collective::Axis;
use parity_schema::optimizer::StateSlot;
use parity_schema::record::Audit;

use super::Rank;
use super::batches::Batches;
use super::observer::StepObserver;
use super::passes::Passes;
use super::state::State;
use super::update::Norms;
use crate::report::{ExportFile, Report, StepReport};

/// A gradient of this size or more rounds to infinity in fp16.
const FP16_OVERFLOW: f64 = 65_520.0;

/// A step's gradients, free of any loss scale.
struct Unscaled {
    /// This rank's shard of each unit's.
    gradients: Vec<Tensor>,
    norms: Norms,
    overflowed: bool,
}

impl Rank<'_> {
    pub(super) fn step(&self, state: &mut State, step: usize) -> Result<StepReport, Failure> {
        let job = self.job;
        let wants_probe = job.probes.contains(&step) || state.owes_probe;
        let mut audit = (wants_probe && job.watched).then(Audit::default);
        let loss_scale = self.loss_scale(state, step);
        self.seams.begin_step(step);

        let mut started = Instant::now();
        let batches = Batches::take(self, step, loss_scale.unwrap_or(1.0))?;
        let observer = StepObserver::new(self, state, &batches, step, wants_probe)?;
        let (gradients, losses) = Passes::run(self, state, &batches, &observer, audit.as_mut())?;
        let seen = observer.finish()?;
        let losses = self.read_losses(&losses, &batches, wants_probe.then_some(step))?;
        let loss = batches.mean_loss(self, &losses)? + seen.aux_loss.unwrap_or(0.0);
        let Unscaled { gradients, mut norms, overflowed } = self.unscale(gradients, loss_scale)?;

        // A skipped step has no gradients to keep, so the next takes its place.
        let is_forced = job.forced_skips.contains_key(&step);
        let is_skipped = overflowed || is_forced;
        let is_probe = wants_probe && !is_skipped;
        state.owes_probe = wants_probe && is_skipped;
        audit = audit.filter(|_| is_probe);
        if is_skipped {
            norms.global = f64::INFINITY;
        }
        if audit.is_some() && step > 1 {
            let paused = Instant::now();
            state.export(self, StateSlot::Weight, ExportFile::Weights { step })?;
            started += paused.elapsed();
        }
        if self.updates_at(step) {
            let skips = is_skipped && self.seams.skips_overflow();
            if !skips {
                self.update(state, &gradients, step, norms.global, audit.as_mut())?;
            }
            // Their collectives run in a skipped step too, so that every step owes the same.
            self.balance_load(state, &seen.expert_tokens, skips)?;
            self.share_new_weights(state)?;
        }
        if let Some(scaler) = state.scaler.as_mut().filter(|_| !is_forced) {
            scaler.end_step(overflowed, &job.recipe);
        }
        if self.device.overflowed()? {
            return Err(Failure(format!(
                "a sum left the range of exact arithmetic, or met a NaN, at step {step}; lower \
                 the learning rate, or use native arithmetic"
            )));
        }
        let seconds = started.elapsed().as_secs_f64();

        if is_probe {
            self.export(&gradients, ExportFile::Gradients { step })?;
        }
        let are_all_probes = job.steps.clone().all(|step| job.probes.contains(&step));
        // NaN has many spellings, and ranks that all hold one agree.
        let grad_norm = if norms.global.is_nan() { f64::NAN } else { norms.global };
        let updated =
            if job.watched { state.digest_terms(self, StateSlot::Weight)? } else { Vec::new() };
        Ok(StepReport {
            step,
            loss_bits: loss.to_bits(),
            aux_loss_bits: seen.aux_loss.map(f64::to_bits),
            grad_norm_bits: grad_norm.to_bits(),
            loss_scale,
            overflowed,
            is_probe,
            square_bits: if are_all_probes { Vec::new() } else { norms.square_bits() },
            token_loss_sum: losses.iter().flatten().filter(|loss| loss.is_finite()).sum(),
            token_count: losses.iter().map(Vec::len).sum(),
            seconds,
            sequences: batches.digests.into_values().collect(),
            updated,
            routing: seen.routing,
            ops: seen.ops,
            trace: None,
            audit,
        })
    }

    /// `None` unless it runs in fp16.
    fn loss_scale(&self, state: &State, step: usize) -> Option<f64> {
        let own = state.scaler?.scale;
        Some(self.job.forced_skips.get(&step).copied().unwrap_or(own))
    }

    /// Those of each microbatch. At a `probe`, the collector gets them too.
    fn read_losses(
        &self,
        on_device: &[TokenLosses],
        batches: &Batches,
        probe: Option<usize>,
    ) -> Result<Vec<Vec<f64>>, Failure> {
        let losses: Vec<_> = on_device.iter().map(TokenLosses::read).collect::<Result<_, _>>()?;
        // Every tp rank has the same losses.
        if let Some(step) = probe.filter(|_| self.mesh.place(Axis::Tp).index == 0) {
            for (microbatch, own) in losses.iter().enumerate() {
                let report = Report::Losses { step, targets: batches.targets(self, microbatch) };
                self.reporter.send(report, &Vec::from_iter(own.iter().map(|&it| it as f32)))?;
            }
        }
        Ok(losses)
    }

    /// The norm's first collective tells every rank of an overflow. The whole gradient must fit fp16,
    /// and not only each rank's part, so that layouts agree on which steps to skip.
    fn unscale(&self, scaled: Vec<Tensor>, loss_scale: Option<f64>) -> Result<Unscaled, Failure> {
        let mut norms = self.gradient_norm(&scaled)?;
        let Some(loss_scale) = loss_scale else {
            return Ok(Unscaled { gradients: scaled, norms, overflowed: false });
        };
        let factor = self.seams.unscaling(loss_scale);
        let overflowed = norms.largest >= FP16_OVERFLOW;
        norms.scale_by(factor);
        let gradients = scaled.into_iter().map(|gradient| gradient.scaled(factor)).collect();
        Ok(Unscaled { gradients, norms, overflowed })
    }
}
