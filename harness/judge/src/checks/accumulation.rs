//! Microbatches that are added up in bf16. In a bf16 run that is below rounding noise, but it
//! leaves a mark: an fp32 sum of different terms is all but never made of bf16 values.

use crate::Pair;
use crate::pair::{Judgement, Rank};
use parity_schema::words::listed;

pub(super) fn check(pair: &Pair, judgement: &mut Judgement) {
    for (role, arm) in pair.arms() {
        let mut audits =
            arm.record.probes.iter().filter_map(|(&step, it)| Some((step, it.audit.as_ref()?)));
        if let Some((step, audit)) = audits.find(|(_, audit)| !audit.bf16_sums.is_empty()) {
            let message = format!(
                "at step {step} the {role}'s sum over microbatches holds only bf16 values, so it was not \
                 added up in fp32: {}",
                listed(&audit.bf16_sums)
            );
            judgement.fail(Rank::Gradients, Some(step), None, message);
        }
    }
}
