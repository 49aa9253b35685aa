//! All that a pair's result says beside its verdict: its arms, and the command that repeats it.

use parity_schema::collective::{Count, Trace};
use parity_schema::record::ArmRecord;
use parity_schema::result::{ArmResult, PairResult};

use super::pair::PairRun;
use crate::arms::{ArmRunner, Run};
use crate::scenario::Arm;
use crate::{Device, Options, Result, Transport, goldens, shell_line};

/// Puts a record's curve, and one step's collectives on its first rank, in an arm's result.
pub(crate) fn describe_record(record: &ArmRecord, result: &mut ArmResult) {
    let resume = record.declared.and_then(|declared| declared.resume);
    let is_own_layout = |trace: &&Trace| match (resume, trace.step) {
        (Some(resume), Some(step)) => step > resume.step as i64,
        _ => true,
    };
    let trace = record.measured.traces.iter().filter(is_own_layout).min_by_key(|trace| trace.rank);
    result.curve = record.measured.curve.clone();
    result.collectives = Count::table(trace.iter().flat_map(|trace| &trace.events));
}

impl PairRun<'_> {
    /// The result before any arm has run.
    pub(super) fn heading(&self) -> PairResult {
        let scenario = self.scenario.scenario.name.clone();
        let name = self.pair.name.clone();
        let mut heading = PairResult::unjudged(scenario, name, self.planned.terms.expected());
        heading.baseline.name = self.pair.baseline_name().to_owned();
        if let Some(arm) = &self.pair.baseline {
            heading.baseline = self.arm_heading(arm);
        }
        heading.candidate = self.arm_heading(&self.pair.candidate);
        heading.rerun = self.rerun_command();
        heading.fingerprint = self.fingerprint.clone();
        heading.notes.extend(self.planned.stored.as_ref().map(|stored| stored.note()));
        heading
    }

    fn arm_heading(&self, arm: &Arm) -> ArmResult {
        let declared = arm.declared().filter(|_| arm.states_layout || !arm.is_attached);
        ArmResult {
            name: arm.name.clone(),
            layout: declared.map(|declared| declared.strategy.layout.to_string()),
            precision: (arm.states_precision || !arm.is_attached).then_some(arm.strategy.precision),
            transport: self.runner(arm).transport().map(String::from),
            ..ArmResult::default()
        }
    }

    pub(super) fn rerun_command(&self) -> String {
        let options = self.session.options;
        let mut words = vec!["parity".to_owned()];
        match self.session.generated_by {
            Some(arguments) => words.extend_from_slice(arguments),
            None => words.extend(["run".into(), self.scenario.scenario.path.display().to_string()]),
        }
        let mut flag = |name: &str, value: &str| words.extend([name.into(), value.into()]);
        // A comparison of two commands has named its one pair already.
        let is_named = self.session.generated_by.is_some()
            && self.pair.candidate.is_attached
            && self.scenario.scenario.pairs.len() == 1;
        if !is_named {
            flag("-k", &self.pair.name);
        }
        if options.disk_bytes != Options::default().disk_bytes {
            flag("--disk", &(options.disk_bytes as f64 / 1e9).to_string());
        }
        if let Some(bytes) = options.device_memory_bytes {
            flag("--device-memory", &(bytes as f64 / 1e9).to_string());
        }
        if options.device != Device::Auto {
            flag("--device", &self.session.machine.hardware.platform().device);
        }
        match options.transport {
            Transport::Auto => {}
            Transport::Local => flag("--transport", "local"),
            Transport::Nccl => flag("--transport", "nccl"),
            Transport::Sockets => flag("--transport", "sockets"),
        }
        if let Some(steps) = options.steps {
            flag("--steps", &steps.to_string());
        }
        for (name, value) in &options.set {
            flag("--set", &format!("{name}={value}"));
        }
        if let Some(prefix) = &options.command_prefix {
            flag("--launcher", prefix);
        }
        if let Some(folder) = &options.golden {
            flag("--golden", &folder.to_string_lossy());
        }
        shell_line(words)
    }

    /// Adds a run to its arm's result. Returns notes for the pair.
    pub(super) fn describe(
        &self,
        runner: &dyn ArmRunner,
        run: &Run,
        result: &mut ArmResult,
    ) -> Result<Vec<String>> {
        let arm = runner.arm();
        let measured = &run.record.measured;
        describe_record(&run.record, result);
        result.final_weights_digest = measured.digests.updated.values().next_back().cloned();
        result.median_step_seconds = measured.median_step_seconds;
        result.source = run.source.clone();
        result.commit = run.commit.clone();
        result.dirty = run.dirty;
        if let Some(platform) = runner.platform(self.session) {
            result.golden = Some(goldens::identity(self.scenario, arm, result, &platform));
        }

        let warning = |warning| format!("{}: {warning}", arm.name);
        let mut notes: Vec<String> = run.warnings.iter().map(warning).collect();
        if let Some(resume) = arm.resume
            && self.scenario.resumes_early
        {
            notes.push(format!("with --steps, the resume comes after step {}", resume.step));
        }
        notes.extend(runner.annotate(self.session, run, result)?);
        Ok(notes)
    }
}
