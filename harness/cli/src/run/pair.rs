//! One pair, from its arms to its verdict.

mod describe;
mod fingerprint;
mod golden;
mod keep;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use parity_engine::Job;
use parity_judge::{Comparison, Standard};
use parity_schema::record::Record;
use parity_schema::result::{ArmResult, Check, Expected, PairResult, Status, Verdict};

use super::arms::{Arms, Run, Setting, Variation};
use super::evidence::Trial;
use crate::args::RunArgs;
use crate::plan::{Planned, Study};
use crate::scenario::{Arm, Expect, Pair};

pub(super) struct Judge<'a> {
    pub(super) arms: &'a Arms<'a>,
    pub(super) args: &'a RunArgs,
    pub(super) generated_by: Option<&'a [String]>,
}

impl Judge<'_> {
    /// Whatever goes wrong here is this pair's result, and stops no other.
    pub(super) fn run(&self, study: &Study, planned: &Planned) -> PairResult {
        let (pair, started) = (study.pair(planned), Instant::now());
        let mut result = self.unjudged(study, planned);
        if let Some(reason) = self.arms.missing(study, pair) {
            (result.verdict, result.reason) = (Verdict::Skipped, Some(reason));
        } else {
            let outcome =
                catch_unwind(AssertUnwindSafe(|| self.judge(study, planned, &mut result)));
            if let Err(reason) =
                outcome.unwrap_or_else(|_| Err("parity itself failed; please report it".into()))
            {
                (result.verdict, result.passed, result.reason) =
                    (Verdict::Error, false, Some(reason));
            }
        }
        self.arms.release(study, pair);
        PairResult { seconds: started.elapsed().as_secs_f64(), ..result }
    }

    fn judge(
        &self,
        study: &Study,
        planned: &Planned,
        result: &mut PairResult,
    ) -> Result<(), String> {
        let (pair, setting, plain) =
            (study.pair(planned), self.arms.setting(study)?, Variation::default());
        result.notes.extend(setting.inputs.stream.iter().filter_map(|stream| stream.note.clone()));
        let run = |arm, variation, into: &mut ArmResult, notes: &mut Vec<String>| {
            let run = self.arms.run(setting, arm, variation)?;
            self.describe(setting, arm, &run, into, notes).map(|()| run)
        };
        let first = pair
            .baseline
            .as_ref()
            .map(|arm| run(arm, plain, &mut result.baseline, &mut result.notes))
            .transpose()?;
        // An arm is not compared with its own record.
        let is_twice = pair.baseline.as_ref().is_some_and(|arm| arm.trains_like(&pair.candidate));
        let variation = Variation { attempt: if is_twice { 2 } else { 0 }, ..plain };
        let second = run(&pair.candidate, variation, &mut result.candidate, &mut result.notes)?;
        check_length(study, pair, first.as_deref(), &second, &mut result.notes)?;

        self.compare(
            setting,
            planned,
            pair.baseline.as_ref().zip(first.as_deref()),
            &second,
            result,
        )?;
        if pair.baseline.is_none() {
            [Check::Inputs, Check::Loss, Check::GradNorm].into_iter().for_each(|check| {
                result.checks.entry(check).and_modify(|it| {
                    *it = if *it == Status::Passed { Status::NotRun } else { *it }
                });
            });
        }
        if let Expect::Diverge(check) = pair.expect {
            result.reason = unmet_divergence(check, result);
            result.passed = result.reason.is_none();
        }
        golden::hold(self.args, pair, result)?;
        match pair.require.iter().find(|check| result.checks.get(check) == Some(&Status::NotRun)) {
            Some(check) => Err(format!(
                "the pair requires the check `{check}`, and its records or its `expect` do not allow it"
            )),
            None => Ok(()),
        }
    }

    /// With no baseline, the candidate is held to itself alone.
    fn compare(
        &self,
        setting: Setting,
        planned: &Planned,
        baseline: Option<(&Arm, &Run)>,
        candidate: &Run,
        result: &mut PairResult,
    ) -> Result<(), String> {
        let (arms, pair) = (self.arms, setting.study.pair(planned));
        let repeat = |arm| arms.repeat(setting, arm, pair.require.contains(&Check::Repeat));
        let repeats =
            [baseline.map(|(arm, _)| repeat(arm)).transpose()?.flatten(), repeat(&pair.candidate)?];
        let curve_alone = Record { curve: candidate.record.curve.clone(), ..Record::default() };
        let mut records =
            [baseline.map_or(curve_alone, |(_, run)| run.record.clone()), candidate.record.clone()];

        let (mut evidence, mut tapped) = (None, None);
        let (standard, comparisons) = match (pair.expect, planned.standard, baseline) {
            (Expect::Tolerance { atol, rtol }, ..) => {
                (Standard::Tolerance { atol, rtol }, Vec::new())
            }
            (_, Expected::Noise, Some((arm, _))) => {
                let trial = Trial {
                    arms,
                    setting,
                    pair,
                    baseline: (arm, &records[0]),
                    candidate: &records[1],
                };
                let evidence = evidence.insert(trial.evidence()?);
                result.notes.append(&mut evidence.notes);
                (Standard::Noise(evidence.band.clone()), std::mem::take(&mut evidence.comparisons))
            }
            (_, Expected::Printed, _) => {
                (Standard::Printed, Comparison::direct(&records[0], &records[1]))
            }
            _ => {
                let are_built_in = baseline
                    .map(|(arm, _)| [arm, &pair.candidate])
                    .filter(|it| it.iter().all(|arm| arm.is_built_in()));
                if let Some(both) = are_built_in {
                    tapped = self.look_closer(setting, both, &mut records)?;
                }
                let mut comparisons = Comparison::direct(&records[0], &records[1]);
                // The engine's weights are digested at every step.
                comparisons.retain(|it| {
                    are_built_in.is_none() || it.subject == parity_judge::Subject::Gradients
                });
                (Standard::Bitwise, comparisons)
            }
        };
        let seen = |index: usize, arm: Option<&Arm>| parity_judge::Arm {
            record: &records[index],
            declared: arm.and_then(Arm::declared),
            is_built_in: arm.is_some_and(Arm::is_built_in),
            repeat: repeats[index].as_ref().map(|run| &run.record),
        };
        let pair = parity_judge::Pair {
            baseline: seen(0, baseline.map(|(arm, _)| arm)),
            candidate: seen(1, Some(&pair.candidate)),
            standard,
            comparisons,
            table: setting.inputs.built_in.as_ref().map(|built_in| &built_in.table),
            training: setting.inputs.training.as_ref(),
            slack: 0,
            tapped_step: tapped.as_ref().map(|(step, _)| *step),
        };
        parity_judge::judge(&pair, result).map_err(|error| error.to_string())
    }

    /// Under exact arithmetic, runs both arms again to the step where they part, and adds its
    /// gradients and the digest of each op to their records.
    fn look_closer(
        &self,
        setting: Setting,
        arms: [&Arm; 2],
        records: &mut [Record; 2],
    ) -> Result<Option<(i64, Vec<Run>)>, String> {
        let state = |record: &Record, step| {
            (format!("{:?}", record.curve.at(step)), record.digests.updated.get(&step).cloned())
        };
        let parting = records[0]
            .curve
            .steps
            .iter()
            .copied()
            .find(|&it| state(&records[0], it) != state(&records[1], it));
        let Some(step) = parting
            .filter(|_| setting.inputs.training.as_ref().is_some_and(|it| it.pieces.is_some()))
        else {
            return Ok(None);
        };
        let (last, mut runs) = (step as usize, Vec::new());
        for (arm, record) in arms.into_iter().zip(records) {
            let job = Job {
                steps: 1..=last,
                probes: vec![last],
                tapped_step: Some(last),
                ..setting.arm_job(arm)?
            };
            let run = runs.push_mut(self.arms.train_arm(arm, &job)?);
            record.digests.ops = run.record.digests.ops.clone();
            record.probes.extend(run.record.probes.clone());
        }
        Ok(Some((step, runs)))
    }
}

/// Two trainers that both stop early agree, and have not shown what was asked. One that stops
/// before the other is the judge's to report.
fn check_length(
    study: &Study,
    pair: &Pair,
    baseline: Option<&Run>,
    candidate: &Run,
    notes: &mut Vec<String>,
) -> Result<(), String> {
    let Some((steps, trainer)) = study.steps.zip(study.scenario.trainer_of(&pair.candidate)) else {
        return Ok(());
    };
    // A log may count from 0, and leave out the steps between its lines.
    let reach = |run: &Run| match run.record.curve.steps[..] {
        [.., before, last] => 2 * last - before - i64::from(run.record.curve.steps[0] > 0),
        [only] => (2 * only - 1).max(1),
        [] => 0,
    };
    if baseline.into_iter().chain([candidate]).any(|run| reach(run) >= steps as i64) {
        return Ok(());
    }
    let last = candidate.record.curve.steps.last().unwrap_or(&0);
    let problem = format!("{steps} steps were asked for, and the records end at step {last}");
    let mut words = trainer.command.iter().chain(trainer.env.values());
    match words.any(|word| word.contains("{steps}") || word.contains("{settings}")) {
        true => Err(problem),
        false => {
            notes.push(format!("{problem}; pass {{steps}} to the trainer"));
            Ok(())
        }
    }
}

/// Why a pair that should have diverged does not pass, if it does not.
fn unmet_divergence(check: Option<Check>, result: &PairResult) -> Option<String> {
    if result.baseline.curve.loss.iter().any(|loss| !loss.is_finite()) {
        return Some("the baseline's loss is not finite, so its divergence shows nothing".into());
    }
    match check {
        _ if result.verdict != Verdict::Diverged => {
            Some("a divergence was expected, and no check found one".into())
        }
        Some(check) if result.findings.iter().all(|finding| finding.check != check) => {
            Some(format!("a divergence in `{check}` was expected, and only other checks failed"))
        }
        _ => None,
    }
}
