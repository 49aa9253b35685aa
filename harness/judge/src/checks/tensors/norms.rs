//! Each gradient's norm, at the steps of a long run whose whole tensors were not kept.

use parity_schema::words::listed;

use crate::attached::recorded;
use crate::case::Case;
use crate::findings::{Findings, Symptom};
use crate::layers::merged;
use crate::noise::norm_gap;
use crate::tensors::sort_backward;

struct Miss<'a> {
    name: &'a String,
    /// The candidate's norm over the baseline's.
    factor: f64,
    bound: f64,
}

pub(super) fn check(case: &Case, findings: &mut Findings) {
    for noise in case.shadow.iter().flat_map(|shadow| &shadow.norms) {
        let step = noise.step;
        let Some(own) = recorded(case.candidate, step) else { continue };
        let mut misses = Vec::new();
        for (name, &bound) in &noise.bounds {
            let Some((&due, &seen)) = noise.due.get(name).zip(own.gradient_norms.get(name)) else {
                continue;
            };
            if norm_gap(due, seen) > bound {
                misses.push(Miss { name, factor: seen / due, bound });
            }
        }
        sort_backward(&mut misses, case.table, |miss| miss.name);
        let Some(&Miss { name, factor, bound }) = misses.first() else { continue };
        let mut message = format!(
            "at step {step} the gradient of {name} has {factor:.3} times the baseline's norm (where \
             drift explains a gap of {bound:.1e})"
        );
        if misses.len() > 1 {
            let rest = Vec::from_iter(misses[1..].iter().map(|miss| miss.name.clone()));
            message += &format!("; also off: {}", listed(&merged(&rest)));
        }
        return findings.fail(Symptom::Gradients, Some(step), Some(name), message);
    }
}
