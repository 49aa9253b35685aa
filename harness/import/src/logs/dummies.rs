//! Tells the losses that pipeline stages make up from real ones, which can be negative too.

use std::mem;

use parity_schema::words::counted;

use super::error::{LogErrorKind, Problem};
use super::series::{Point, merge};

/// Stages print 0, or -1 for each microbatch.
pub(super) fn is_typical(value: f64) -> bool {
    value <= 0.0 && value.fract() == 0.0
}

/// Suspects are dummies if their steps have real values too, and real if none has.
pub(super) fn resolve(
    suspects: Vec<Point>,
    runs: &mut [Vec<Point>],
    name: &str,
    warnings: &mut Vec<String>,
) -> Result<(), Problem> {
    let suspects = merge(suspects, Vec::new());
    let Some(&Point { value, line, .. }) = suspects.first() else { return Ok(()) };
    if runs.iter().all(Vec::is_empty) {
        let message = format!(
            "every `{name}` is {value}, the dummy that a pipeline stage prints when it has no loss; \
             log a rank of the last stage (LOG_RANK in torchtitan)"
        );
        return Err(Problem::new(LogErrorKind::NoLoss, message).at(line));
    }
    let has_real = |step: i64| {
        runs.iter().any(|run| run.binary_search_by_key(&step, |point| point.step).is_ok())
    };
    let shared = suspects.iter().filter(|point| has_real(point.step)).count();
    if shared * 2 >= suspects.len() {
        let mut warning =
            format!("left out the dummy `{name}` of {value} that pipeline stages print");
        if shared < suspects.len() {
            let steps = counted(suspects.len() - shared, "step");
            warning.push_str(&format!("; {steps} had nothing else"));
        }
        warnings.push(warning);
    } else if shared == 0 && runs.len() == 1 {
        runs[0] = merge(suspects, mem::take(&mut runs[0]));
    } else {
        let message = format!(
            "`{name}` is often {value}, which may be real or a pipeline stage's dummy; keep the \
             lines of one run and one rank"
        );
        return Err(Problem::new(LogErrorKind::Ambiguous, message).at(line));
    }
    Ok(())
}
