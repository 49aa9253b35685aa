//! Holds a judged pair's arms to their goldens.

use parity_schema::result::{Check, PairResult, Status, Verdict};

use crate::args::RunArgs;
use crate::console::shell_line;
use crate::goldens;
use crate::scenario::Pair;

pub(super) fn hold(args: &RunArgs, pair: &Pair, result: &mut PairResult) -> Result<(), String> {
    if args.golden.is_none() && pair.baseline.is_some() {
        return Ok(());
    }
    let (folder, out) = (args.golden.as_deref(), args.out.to_string_lossy());
    let accept = shell_line([
        "parity",
        "accept",
        &out,
        "--golden",
        &folder.map_or("goldens".into(), |it| it.to_string_lossy()),
    ]);
    let mut findings = Vec::new();
    for arm in [result.candidate.clone(), result.baseline.clone()] {
        let Some(identity) = &arm.golden else { continue };
        let golden = folder.map(|folder| goldens::load(folder, identity)).transpose()?.flatten();
        findings.extend(goldens::hold(
            golden.as_ref(),
            identity,
            &arm.curve,
            args.plan.steps.is_some(),
            &accept,
        ));
        result.checks.insert(Check::Golden, Status::Passed);
        if let Some(golden) = golden.filter(|_| pair.baseline.is_none()) {
            let gap =
                |(&step, loss): (&i64, &f64)| Some((step, (golden.curve.at(step)?.0 - loss).abs()));
            let gaps: Vec<_> =
                arm.curve.steps.iter().zip(&arm.curve.loss).filter_map(gap).collect();
            result.max_loss_gap = gaps.iter().map(|gap| gap.1).reduce(f64::max);
            result.first_differing_step = gaps.iter().find(|gap| gap.1 != 0.0).map(|gap| gap.0);
            result.baseline.curve = golden.curve;
        }
    }
    findings.dedup();
    if !findings.is_empty() {
        result.checks.insert(Check::Golden, Status::Failed);
        result.findings.extend(findings);
        (result.verdict, result.passed) = (Verdict::Diverged, false);
        result.notes.extend(
            folder.is_none().then(|| "no goldens were given: run with `--golden DIR`".into()),
        );
    }
    Ok(())
}
