//! `parity diff`: a verdict from two logs or record folders.

use std::path::Path;
use std::time::Instant;

use parity_judge::logs::LogOptions;
use parity_judge::recorded::{Files, Recorded};
use parity_judge::{Arm, Band, Comparison, Pair, Standard, judge};
use parity_schema::collective::Count;
use parity_schema::result::{ArmResult, Expected, PairResult, Platform, ScenarioInfo};

use crate::args::DiffArgs;
use crate::exit::{Exit, Result, bad_input};
use crate::out_folder::{OutFolder, add_step_summary};
use crate::run::bound_by_variants;
use crate::{console, provenance};

pub(super) fn diff(args: &DiffArgs) -> Result<Exit> {
    let started = Instant::now();
    if args.metric.len() > 2 {
        return Err(bad_input(
            "give --metric once for both logs, or twice: the baseline's, then the candidate's",
        ));
    }
    let real = |path: &Path| path.canonicalize().ok();
    if real(&args.candidate).is_some()
        && args.noise.iter().any(|rerun| real(rerun) == real(&args.candidate))
    {
        return Err(bad_input(
            "the candidate cannot be its own --noise; give honest variants of the baseline",
        ));
    }
    let read = |path: &Path, metric: Option<&String>, shift: i32| {
        let options = LogOptions { metric: metric.cloned(), pattern: args.pattern.clone() };
        let mut recorded = Files::at(path, options).read().map_err(bad_input)?;
        let range = args.steps.clone().unwrap_or(i64::MIN..=i64::MAX);
        let last = recorded.record.curve.steps.last().map_or(0, |last| last + i64::from(shift));
        if last < *range.end() && *range.end() < i64::MAX {
            recorded
                .warnings
                .push(format!("it ends at step {last}, before the range that was asked for does"));
        }
        recorded.record.restrict(shift.into(), &range);
        if recorded.record.curve.steps.is_empty() {
            return Err(bad_input(format!(
                "{}: no step is in the range of --steps; it has {}",
                path.display(),
                recorded.source
            )));
        }
        Ok(recorded)
    };
    let (baseline, candidate) = std::thread::scope(|scope| {
        let candidate = scope.spawn(|| read(&args.candidate, args.metric.last(), args.shift));
        (read(&args.baseline, args.metric.first(), 0), candidate.join())
    });
    let (baseline, candidate) =
        (baseline?, candidate.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
    let reruns = args
        .noise
        .iter()
        .map(|path| read(path, args.metric.first(), 0))
        .collect::<Result<Vec<_>>>()?;

    let (mut notes, direct) = (Vec::new(), Comparison::direct(&baseline.record, &candidate.record));
    let (expected, standard, comparisons) = if !reruns.is_empty() {
        let records: Vec<_> = reruns.iter().map(|rerun| &rerun.record).collect();
        let band = Band::measure(
            &baseline.record.curve,
            &records.iter().map(|it| &it.curve).collect::<Vec<_>>(),
            args.precision,
        );
        if band.is_zero() {
            return Err(bad_input(
                "no --noise run's loss differs from the baseline's at a step that all have, so they show no noise; \
                 give honest variants, such as other microbatches, or use --atol",
            ));
        }
        let comparisons =
            bound_by_variants(direct, &baseline.record, &records, args.precision, &mut notes)
                .map_err(bad_input)?;
        (Expected::Noise, Standard::Noise(band), comparisons)
    } else if args.atol.or(args.rtol).is_some() {
        let (atol, rtol) = (args.atol.unwrap_or(0.0), args.rtol.unwrap_or(0.0));
        (Expected::Tolerance, Standard::Tolerance { atol, rtol }, Vec::new())
    } else {
        (Expected::Printed, Standard::Printed, direct)
    };

    let mut result = provenance::begin(Platform::default());
    let name = format!("{} vs {}", args.baseline.display(), args.candidate.display());
    let mut pair = PairResult {
        notes,
        rerun: result.command.clone(),
        ..PairResult::unjudged("diff".into(), name, expected)
    };
    pair.baseline = describe(&args.baseline, &baseline);
    pair.candidate = describe(&args.candidate, &candidate);
    let paths = [&args.baseline, &args.candidate].into_iter().chain(&args.noise);
    for (path, recorded) in paths.zip([&baseline, &candidate].into_iter().chain(&reruns)) {
        pair.notes.extend(
            recorded.warnings.iter().map(|warning| format!("{}: {warning}", path.display())),
        );
    }
    let arm = |recorded| Arm { record: recorded, declared: None, is_built_in: false, repeat: None };
    let records = Pair {
        baseline: arm(&baseline.record),
        candidate: arm(&candidate.record),
        standard,
        comparisons,
        table: None,
        training: None,
        // Renumbering leaves one log a step ahead.
        slack: args.shift.unsigned_abs().into(),
        tapped_step: None,
    };
    judge(&records, &mut pair).map_err(bad_input)?;

    result.scenarios.push(ScenarioInfo { name: pair.scenario.clone(), ..ScenarioInfo::default() });
    (result.passed, result.complete, result.seconds) =
        (pair.passed, true, started.elapsed().as_secs_f64());
    result.pairs.push(pair);
    if let Some(out) = &args.out {
        OutFolder::open(out)?.write_everything(&result)?;
    }
    add_step_summary(&result);
    console::print_result(&result, args.json)?;
    Ok(Exit::of(&result, false))
}

fn describe(path: &Path, Recorded { record, source, .. }: &Recorded) -> ArmResult {
    ArmResult {
        name: path.display().to_string(),
        source: Some(source.clone()),
        curve: record.curve.clone(),
        collectives: Count::table(record.traces.first().iter().flat_map(|trace| &trace.events)),
        ..ArmResult::default()
    }
}
