//! One module for each check. A check that the records do not allow stays `not run`.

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
    Ok(tensors::check(pair, judgement)?)
}
