//! All that a pair's result says beside its verdict: its arms, and the command that repeats it.

use parity_render::{chrome_trace, file_stem};
use parity_schema::collective::Count;
use parity_schema::result::{ArmResult, PairResult};

use super::Judge;
use super::keep::keep_record;
use crate::args::{DeviceChoice, TransportChoice};
use crate::console::shell_line;
use crate::goldens;
use crate::plan::{Planned, Study};
use crate::run::arms::{Run, Setting};
use crate::scenario::{Arm, Kind};

impl Judge<'_> {
    pub(super) fn unjudged(&self, study: &Study, planned: &Planned) -> PairResult {
        let pair = study.pair(planned);
        let named = |arm: &Arm| ArmResult {
            name: arm.name.clone(),
            layout: arm.declared().map(|declared| declared.strategy.layout.to_string()),
            precision: Some(arm.strategy.precision),
            transport: self
                .arms
                .machine
                .transport(arm)
                .ok()
                .filter(|_| arm.is_built_in())
                .map(|it| it.name().into()),
            ..ArmResult::default()
        };
        PairResult {
            baseline: pair
                .baseline
                .as_ref()
                .map_or_else(|| ArmResult { name: "golden".into(), ..ArmResult::default() }, named),
            candidate: named(&pair.candidate),
            rerun: self.rerun_command(study, &pair.name),
            fingerprint: self.fingerprint(study, planned),
            ..PairResult::unjudged(
                study.scenario.name.clone(),
                pair.name.clone(),
                planned.expected(pair),
            )
        }
    }

    pub(super) fn rerun_command(&self, study: &Study, name: &str) -> String {
        let (plan, path) = (&self.args.plan, study.scenario.path.display().to_string());
        let mut words = vec!["parity".to_owned()];
        words
            .extend(self.generated_by.map_or_else(|| vec!["run".into(), path], <[String]>::to_vec));
        let mut flag = |name: &str, value: Option<String>| {
            words.extend(value.into_iter().flat_map(|it| [name.into(), it]))
        };
        flag("-k", Some(name.into()));
        flag(
            "--device",
            (plan.device != DeviceChoice::Auto)
                .then(|| self.arms.machine.hardware.platform().device),
        );
        let transport =
            clap::ValueEnum::to_possible_value(&plan.transport).map(|it| it.get_name().to_owned());
        flag("--transport", transport.filter(|_| plan.transport != TransportChoice::Auto));
        flag("--steps", plan.steps.map(|steps| steps.to_string()));
        plan.set.iter().for_each(|(name, value)| flag("--set", Some(format!("{name}={value}"))));
        flag("--launcher", plan.launcher.clone());
        flag("--golden", self.args.golden.as_ref().map(|folder| folder.display().to_string()));
        shell_line(words)
    }

    pub(super) fn describe(
        &self,
        setting: Setting,
        arm: &Arm,
        run: &Run,
        into: &mut ArmResult,
        notes: &mut Vec<String>,
    ) -> Result<(), String> {
        let (record, scenario) = (&run.record, &setting.study.scenario);
        let resumed = |step: &Option<i64>| {
            arm.resume.zip(*step).is_none_or(|(resume, step)| step > resume.step as i64)
        };
        let first_rank = record
            .traces
            .iter()
            .filter(|trace| resumed(&trace.step))
            .min_by_key(|trace| trace.rank);
        into.curve = record.curve.clone();
        into.collectives = Count::table(first_rank.iter().flat_map(|trace| &trace.events));
        into.final_weights_digest = record.digests.updated.values().next_back().cloned();
        into.median_step_seconds = record.median_step_seconds;
        (into.source, into.commit, into.dirty) =
            (run.source.clone(), run.commit.clone(), run.dirty);
        if !matches!(arm.kind, Kind::Recorded { .. }) {
            into.golden = Some(goldens::identity(
                scenario,
                setting.inputs,
                arm,
                into,
                &self.arms.platform(arm),
            ));
        }
        notes.extend(run.warnings.iter().map(|warning| format!("{}: {warning}", arm.name)));
        if let Some(resume) = arm.resume.filter(|_| setting.study.resumes_early) {
            notes.push(format!("with --steps, the resume comes after step {}", resume.step));
        }
        let (Ok(built_in), true) = (setting.built_in(), arm.is_built_in()) else { return Ok(()) };

        into.collectives_due =
            parity_judge::collectives_due(&built_in.table, &built_in.training, arm.strategy);
        if let Some(fault) = arm.fault().filter(|fault| fault.is_inert(&arm.strategy)) {
            notes.push(format!(
                "the fault `{fault}` is inert in this precision, so the arm ran honestly"
            ));
        }
        let shared = "there are fewer GPUs than ranks, so NCCL's ranks share them".to_owned();
        if self.arms.machine.shares_gpus(arm) && !notes.contains(&shared) {
            notes.push(shared);
        }
        let stem = format!(
            "{}/{}.{}",
            file_stem(&scenario.name),
            file_stem(&arm.name),
            arm.strategy.precision
        );
        if arm.ranks() > 1 {
            self.arms
                .out
                .write(&format!("traces/{stem}.json"), &chrome_trace(&record.traces))
                .map_err(|it| it.to_string())?;
        }
        if self.args.records {
            let folder = self.arms.out.path.join("records").join(stem);
            keep_record(run, &folder)
                .map_err(|error| format!("cannot write {}: {error}", folder.display()))?;
        }
        Ok(())
    }
}
