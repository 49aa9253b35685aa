//! Both arms started from the same weights, and saw the same batches.

use parity_schema::result::Check;

use crate::Pair;
use crate::pair::{Judgement, Rank, first_difference};
use parity_schema::words::counted;

pub(super) fn check(pair: &Pair, judgement: &mut Judgement) {
    let baseline = &pair.baseline.record.digests;
    let candidate = &pair.candidate.record.digests;
    let common = baseline
        .weights
        .iter()
        .filter_map(|(name, it)| Some((name, it, candidate.weights.get(name)?)));
    let differing: Vec<&String> =
        common.clone().filter(|(_, a, b)| a != b).map(|it| it.0).collect();
    if let [first, ..] = differing[..] {
        let message = format!(
            "the arms started from different weights: {} of {}, first {first}",
            counted(differing.len(), "tensor"),
            common.clone().count()
        );
        judgement.fail(Rank::Inputs, None, Some(first), message);
    }
    if let Some(step) = first_difference(&baseline.batches, &candidate.batches) {
        let message = format!("the arms saw different batches, first at step {step}");
        judgement.fail(Rank::Inputs, Some(step), None, message);
    }
    let has_batches = baseline.batches.keys().any(|step| candidate.batches.contains_key(step));
    match (common.count() > 0, has_batches) {
        (false, false) => return,
        (true, false) => judgement.note("`inputs` covers the weights, and not the batches".into()),
        (false, true) => judgement.note("`inputs` covers the batches, and not the weights".into()),
        (true, true) => {}
    }
    judgement.ran(Check::Inputs);
}
