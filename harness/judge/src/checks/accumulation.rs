//! Microbatches that are added up in bf16. In a bf16 run that is below rounding noise, but it
//! leaves a mark: an fp32 sum of different terms is all but never made of bf16 values.

use parity_schema::words::listed;

use crate::case::Case;
use crate::findings::{Findings, Symptom};

pub(super) fn check(case: &Case, findings: &mut Findings) {
    for (side, arm) in case.arms() {
        let probes = arm.measured.probes.iter();
        let mut audits = probes.filter_map(|(&step, probe)| Some((step, probe.audit.as_ref()?)));
        if let Some((step, audit)) = audits.find(|(_, audit)| !audit.bf16_sums.is_empty()) {
            let message = format!(
                "at step {step} the {side}'s sum over microbatches holds only bf16 values, so it \
                 was not added up in fp32: {}",
                listed(&audit.bf16_sums)
            );
            findings.fail(Symptom::Gradients, Some(step), None, message);
        }
    }
}
