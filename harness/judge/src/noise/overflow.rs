//! Two arms in fp16 may honestly skip different steps. The baseline is then run again with the
//! candidate's skips, so that their curves can be compared to the end.

use parity_schema::record::{ArmRecord, Curve};
use parity_schema::words::named_steps;
use serde::{Deserialize, Serialize};

use super::{NoiseError, Reference};
use crate::skips::{LoneSkip, skipped_steps};

/// One rank's or one microbatch's part of a gradient may be this many times the whole, where the
/// parts cancel.
const MOST_PARTIAL: f64 = 4.0;

/// Of arms that skipped different steps, where the gradients' size explains all of the candidate's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Parting {
    /// The first step that only one of them skipped.
    pub(crate) step: i64,
    /// The baseline's, with the candidate's skips. `None` if it cannot be run so.
    pub(crate) followed: Option<Curve>,
}

/// Returns the baseline's second run too. `None` if the arms skipped the same steps, or the
/// candidate one that it should not have.
pub(super) fn honest_parting(
    baseline: &ArmRecord,
    candidate: &ArmRecord,
    reference: &dyn Reference,
) -> Result<Option<(Parting, Option<ArmRecord>)>, NoiseError> {
    let Some(LoneSkip { step, .. }) = LoneSkip::first(baseline, candidate) else { return Ok(None) };
    let skipped = skipped_steps(candidate);
    if !skipped.is_empty()
        && reference.overflows(MOST_PARTIAL).map_err(NoiseError::Rerun)? != skipped
    {
        return Ok(None);
    }
    let followed = reference.follow_skips().map_err(NoiseError::Rerun)?;
    let curve = followed.as_ref().map(|arm| arm.measured.curve.clone());
    Ok(Some((Parting { step, followed: curve }, followed)))
}

impl Parting {
    /// The step after which the curves are of different runs, if there is one.
    pub(crate) fn end(&self) -> Option<i64> {
        self.followed.is_none().then_some(self.step)
    }

    pub(super) fn note(&self) -> String {
        let sequel = match self.followed {
            Some(_) => "so the baseline was run again with the candidate's skips",
            None => "and their curves are not compared after it",
        };
        let step = named_steps(&[self.step]);
        format!("only one arm skipped {step}, as the gradients' size explains, {sequel}")
    }
}
