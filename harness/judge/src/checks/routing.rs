//! The choice of experts at a probe, from identical weights and with earlier layers pinned. If
//! the scores agree within rounding and each arm follows its own, any flip was a near tie.

use parity_schema::record::Probe;
use parity_schema::result::{Check, Status};
use parity_schema::words::named_steps;
use parity_spec::{SpecError, Table, TensorSet};

use super::probes::due_steps;
use crate::case::Case;
use crate::coverage::{BLIND, Seen};
use crate::findings::{Findings, Symptom};
use crate::noise::ScoreGaps;
use crate::routing::Layer;
use crate::tensors::holds_routing;
use crate::{Comparison, Subject};

pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<(), SpecError> {
    let Some(table) = case.table.filter(|table| table.routing().is_some()) else {
        findings.claim_of(Check::Routing, 0).not_run("the model is not known to have experts");
        return Ok(());
    };
    let mut seen = Seen::default();
    let mut unrecorded = due_steps(case);
    let asked = unrecorded.len();
    let mut why_not = "the arms do not both have their routers' scores at any step";
    for comparison in case.comparisons.iter().filter(|it| it.subject == Subject::Gradients) {
        let Some(probe) = case.candidate.measured.probes.get(&comparison.step) else { continue };
        if !holds_routing(probe, table, None)? || !holds_routing(&comparison.baseline, table, None)?
        {
            continue;
        }
        unrecorded.remove(&comparison.step);
        why_not = "the noise of the scores is not known, or is as large as they are";
        if findings.result.checks.get(&Check::Routing) != Some(&Status::Failed) {
            let bound = check_step(case, table, comparison, probe, findings)?;
            bound.into_iter().filter(|&bound| bound < BLIND).for_each(|bound| seen.add(bound));
        }
    }
    let unrecorded = Vec::from_iter(unrecorded);
    let is_partial = !unrecorded.is_empty() && unrecorded.len() < asked;
    let missing = is_partial.then(|| format!("the scores at {}", named_steps(&unrecorded)));
    findings.claim_of(Check::Routing, asked).saw(seen, why_not).missing(missing);
    Ok(())
}

/// Returns the widest bound of a score, unless some layer's scores have none.
fn check_step(
    case: &Case,
    table: &Table,
    comparison: &Comparison,
    probe: &Probe,
    findings: &mut Findings,
) -> Result<Option<f64>, SpecError> {
    let step = comparison.step;
    let due = TensorSet::open(&comparison.baseline.routing)?;
    let seen = TensorSet::open(&probe.routing)?;
    let mut widest = Some(0.0_f64);
    let mut flips = 0;
    let mut tokens = 0;
    for (index, block) in table.blocks.iter().enumerate() {
        let Some(routing) = block.routing else { continue };
        let bounds = match &comparison.rounding {
            Some(rounding) => rounding.score_bounds(index),
            None => Some(ScoreGaps::default()),
        };
        widest = widest.zip(bounds).map(|(widest, bounds)| widest.max(bounds.largest));
        let layer = Layer::read(routing, index, &due, &seen)?;
        if let Some(problem) = layer.problem(bounds) {
            let message = format!("layer {index}, step {step}: {problem}");
            findings.fail(Symptom::Routing, Some(step), None, message);
            return Ok(widest);
        }
        // Scores whose noise is not known cannot tell a near tie from a wrong choice.
        if bounds.is_some() {
            flips += layer.flips();
            tokens += layer.tokens();
        }
    }
    if flips > 0 {
        let is_replay = case.baseline.measured.probes.get(&step) != Some(&comparison.baseline);
        let consequence = if is_replay {
            " on near ties, so gradients were compared with the candidate's routing pinned"
        } else {
            ", and routing was not pinned, so the gradients differ by that too"
        };
        findings.note(format!(
            "at step {step}, {flips} of {tokens} choices of experts flipped{consequence}"
        ));
    }
    Ok(widest)
}
