//! One module for each check. Each asks what the records have, and stays `not run` if that is too
//! little.

mod accumulation;
mod causes;
mod collectives;
mod curves;
mod inputs;
mod routing;
mod sameness;
mod tensors;
mod update;

use parity_schema::result::Check;

pub use self::collectives::collectives_due;
use crate::JudgeError;
use crate::case::Case;
use crate::findings::Findings;

pub(crate) fn run(case: &Case, findings: &mut Findings) -> Result<(), JudgeError> {
    inputs::check(case, findings);
    collectives::check(case, findings);
    curves::check(case, findings)?;
    sameness::check(case, findings);
    update::check(case, findings)?;
    routing::check(case, findings)?;
    tensors::check(case, findings)?;
    accumulation::check(case, findings);
    if findings.has_run(Check::Loss) || findings.has_run(Check::Gradients) {
        return Ok(());
    }
    Err(JudgeError::NothingToCompare(
        "the noise runs are so far from the baseline, from the first step, that any loss would \
         pass; give variants that differ by rounding alone"
            .into(),
    ))
}
