//! One module for each check. A check that the records do not allow stays `not run`.

mod accumulation;
mod causes;
mod collectives;
mod curves;
mod gap_shape;
mod inputs;
mod recorded_update;
mod routing;
mod sameness;
mod tensors;
mod update;

use parity_schema::result::{Check, Status};

pub use self::collectives::collectives_due;
use crate::pair::Judgement;
use crate::{JudgeError, Pair};

pub(crate) fn run(pair: &Pair, judgement: &mut Judgement) -> Result<(), JudgeError> {
    inputs::check(pair, judgement);
    collectives::check(pair, judgement);
    curves::check(pair, judgement)?;
    sameness::check(pair, judgement);
    update::check(pair, judgement)?;
    routing::check(pair, judgement)?;
    tensors::check(pair, judgement)?;
    accumulation::check(pair, judgement);
    let has_run =
        |check| judgement.result.checks.get(check).is_some_and(|it| *it != Status::NotRun);
    match [Check::Loss, Check::Gradients].iter().any(has_run) {
        true => Ok(()),
        false => Err(JudgeError::NothingToCompare(
            "the noise runs are so far from the baseline, from the first step, that any loss would pass; \
             give variants that differ by rounding alone"
                .into(),
        )),
    }
}
