//! An arm that the built-in engine trains.

use std::sync::Arc;

use parity_engine::{ArmJob, Fault};
use parity_judge::{AskedSteps, Code, collectives_due_with};
use parity_render::{chrome_trace, file_stem};
use parity_schema::record::ArmRecord;
use parity_schema::result::{ArmResult, Platform};
use parity_schema::words::named_steps;
use serde_json::json;

use super::{ArmRunner, ArmWork, Attempt, CheckedArm, Origin, Run, Variation};
use crate::plan::{EngineInputs, Machine, PlannedScenario, runs_on_cpu};
use crate::run::{RunKey, Session};
use crate::scenario::Arm;
use crate::{Error, Result};

/// A repeat covers this many steps, or a quarter of the run if that is more. A sum with no fixed
/// order shows within a few.
const REPEATED_STEPS: usize = 10;

pub(super) struct BuiltInRunner<'a> {
    pub(super) scenario: &'a PlannedScenario,
    pub(super) arm: &'a Arm,
    pub(super) fault: Option<Fault>,
    pub(super) machine: &'a Machine,
}

impl BuiltInRunner<'_> {
    fn inputs(&self) -> Result<&EngineInputs> {
        let inputs = self.scenario.engine_inputs();
        inputs.ok_or_else(|| Error::bad_input("the built-in engine cannot train this scenario"))
    }

    fn repeated_steps(&self) -> Option<usize> {
        self.scenario.steps.map(|steps| steps.min(REPEATED_STEPS.max(steps / 4)))
    }

    fn skips_note(&self, record: &ArmRecord) -> Option<String> {
        let scaled = &record.observed.scaled_steps;
        let skipped = Vec::from_iter(scaled.keys().copied().filter(|&it| record.overflowed_at(it)));
        if !skipped.is_empty() {
            return Some(format!("{} overflowed fp16 at {}", self.arm.name, named_steps(&skipped)));
        }
        (self.fault == Some(Fault::OverflowNotSkipped) && !scaled.is_empty()).then(|| {
            "no step overflowed, so the fault did nothing; raise `initial_loss_scale`".into()
        })
    }

    fn job(&self, variation: Variation) -> Result<ArmJob> {
        let mut job = self.inputs()?.job_of(self.arm);
        let last = variation.steps.unwrap_or(*job.steps.end());
        job.steps = 1..=last;
        job.resume = self.arm.resume;
        job.watched = true;
        job.attempt = variation.attempt as usize;
        job.perturbation = variation.perturbation;
        if variation.digests_ops {
            job.probes = vec![last];
            job.tapped_step = Some(last);
        } else if variation.attempt != Attempt::Repeat {
            job.probes =
                if variation.steps.is_none() { self.inputs()?.probes() } else { vec![1, last] };
        }
        Ok(job)
    }
}

impl ArmRunner for BuiltInRunner<'_> {
    fn arm(&self) -> &Arm {
        self.arm
    }

    fn check(&self) -> Result<CheckedArm> {
        let transport = self.machine.transport(self.arm)?.name();
        let inputs = self.inputs().map_err(|error| self.arm.location.refuse(error))?;
        let bytes =
            self.machine.estimate_bytes(self.arm, &inputs.checkpoint.config, &inputs.training);
        Ok(ArmWork::BuiltIn { transport, bytes }.into())
    }

    fn run(&self, session: &Session, variation: Variation) -> Result<Arc<Run>> {
        let job = self.job(variation)?;
        let transport = self.machine.transport(self.arm)?;
        let engine = session.engine_for(self.arm.strategy.precision);
        let train = || {
            let mut run = session.train(self.scenario, engine, &job, transport, &self.arm.name)?;
            run.record.observed.repeat_steps = self.repeated_steps().map(|steps| steps as i64);
            Ok(run)
        };
        // A look at one step serves one pair, so its tensors go when that is judged.
        if variation.steps.is_some() && variation.attempt != Attempt::Repeat {
            return train().map(Arc::new);
        }
        session.runs.get(RunKey::of_job(self.scenario, &job, transport), train)
    }

    fn origin(&self) -> Origin {
        Origin { settings: json!({ "fault": self.fault }), files: Vec::new() }
    }

    fn asked_steps(&self, steps: Option<usize>) -> Option<AskedSteps> {
        Some(AskedSteps { steps: steps?, was_told: true, is_from_start: true, has_probes: false })
    }

    fn known_code(&self, uses_nccl: bool) -> Option<Code> {
        let is_exact = self.scenario.scenario.is_exact();
        Some(if is_exact { Code::Exact } else { Code::RankOrdered { uses_nccl } })
    }

    fn transport(&self) -> Option<&'static str> {
        self.machine.transport(self.arm).ok().map(|transport| transport.name())
    }

    fn uses_nccl(&self) -> bool {
        self.machine.uses_nccl(self.arm)
    }

    fn repetition(&self, _is_required: bool) -> Option<Variation> {
        let steps = self.repeated_steps();
        Some(Variation { attempt: Attempt::Repeat, steps, ..Variation::default() })
    }

    /// Only exact arithmetic owes equal bits op by op.
    fn closer_look(&self, step: usize) -> Option<Variation> {
        let look = Variation { steps: Some(step), digests_ops: true, ..Variation::default() };
        self.scenario.scenario.is_exact().then_some(look)
    }

    fn probe_at(&self, step: usize) -> Option<Variation> {
        Some(Variation { steps: Some(step), ..Variation::default() })
    }

    fn replayable_job(&self) -> Option<ArmJob> {
        Some(self.inputs().ok()?.job_of(self.arm))
    }

    fn scratch_key(&self) -> Option<RunKey> {
        let job = self.job(Variation::default()).ok()?;
        let transport = self.machine.transport(self.arm).ok()?;
        Some(RunKey::of_job(self.scenario, &job, transport))
    }

    fn platform(&self, session: &Session) -> Option<Platform> {
        if self.fault.is_some_and(Fault::is_race) {
            return None;
        }
        let precision = self.arm.strategy.precision;
        if runs_on_cpu(precision) {
            return Some(session.engine_for(precision).platform());
        }
        // The engine's own platform names NCCL as soon as any arm has used it.
        let mut platform = if self.uses_nccl() {
            session.engine.platform()
        } else {
            self.machine.hardware.platform()
        };
        self.scenario.name_cublas(&mut platform);
        Some(platform)
    }

    fn annotate(
        &self,
        session: &Session,
        run: &Run,
        result: &mut ArmResult,
    ) -> Result<Vec<String>> {
        let Arm { strategy, zero, name, .. } = self.arm;
        let inputs = self.inputs()?;
        result.collectives_due =
            collectives_due_with(&inputs.table, &inputs.training, inputs.recipe, *strategy, *zero);
        if self.arm.ranks() > 1 {
            let scenario = file_stem(&self.scenario.scenario.name);
            let file = format!("traces/{scenario}/{}.{}.json", file_stem(name), strategy.precision);
            session.out.write(&file, &chrome_trace(&run.record.measured.traces))?;
        }

        let mut notes = Vec::new();
        if let Some(fault) = self.fault.filter(|fault| fault.is_inert(strategy)) {
            notes.push(format!(
                "the fault `{fault}` is inert in this precision, so the arm ran honestly"
            ));
        }
        notes.extend(self.skips_note(&run.record));
        if self.machine.shares_gpus(self.arm) {
            notes.push("there are fewer GPUs than ranks, so NCCL's ranks share them".into());
        }
        Ok(notes)
    }
}
