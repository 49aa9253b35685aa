//! What must have equal bits whatever the standard: an arm and its repeat, and a weight's copies.

use parity_schema::record::Record;
use parity_schema::result::Check;

use crate::Pair;
use crate::pair::{Judgement, Rank, first_difference};

pub(super) fn check(pair: &Pair, judgement: &mut Judgement) {
    for (role, arm) in pair.arms() {
        if let Some(repeat) = arm.repeat {
            judgement.ran(Check::Repeat);
            if let Some(step) = first_unrepeated_step(arm.record, repeat) {
                let message = format!(
                    "run again, the {role} gives other bits from step {step}: some sum has no fixed order"
                );
                judgement.fail(Rank::Repeat, Some(step), None, message);
            }
        }
        let Some(mismatches) = &arm.record.replicas else { continue };
        if role == "candidate" {
            judgement.ran(Check::Replicas);
        }
        if let Some(first) = mismatches.iter().min_by_key(|mismatch| mismatch.step) {
            let [one, other] = first.ranks;
            let step = first.step;
            let tensor = &first.tensor;
            let rest = match mismatches.len() - 1 {
                0 => String::new(),
                more => format!(", and in the end so do those of {more} more"),
            };
            let message = format!(
                "the {role}'s copies of {tensor} on ranks {one} and {other} differ after step {step}{rest}"
            );
            judgement.fail(Rank::Replicas, Some(step), Some(tensor), message);
        }
    }
}

fn first_unrepeated_step(first: &Record, again: &Record) -> Option<i64> {
    let bits = |record: &Record, step| {
        let plain = |value: f64| if value.is_nan() { u64::MAX } else { value.to_bits() };
        record.curve.at(step).map(|(loss, norm)| (plain(loss), norm.map(plain)))
    };
    let in_curve =
        again.curve.steps.iter().copied().find(|&step| bits(first, step) != bits(again, step));
    in_curve
        .into_iter()
        .chain(first_difference(&first.digests.updated, &again.digests.updated))
        .min()
}
