//! As many ranks took part as an arm's layout has, and they computed in its precision.

use parity_schema::record::ArmRecord;
use parity_schema::words::counted;

use crate::attached;
use crate::case::{Case, Side};
use crate::findings::{Findings, Symptom};
use crate::format::Format;

/// Whether a record that does not count its ranks still shows that it had several.
pub(super) fn has_traced_several(arm: &ArmRecord) -> bool {
    arm.measured.traces.iter().any(|trace| trace.rank > 0)
}

fn check_precision(side: Side, arm: &ArmRecord, findings: &mut Findings) {
    let stated =
        arm.declared.filter(|it| it.states_precision && attached::recording(arm).is_some());
    let Some(precision) = stated.map(|declared| declared.strategy.precision) else { return };
    let seen = Format::seen(arm, |dtypes| &dtypes.compute);
    if seen != Format::of_precision(precision) {
        let message = format!(
            "the {side} declares {precision}, and computes in {}; declare what it runs, or nothing",
            seen.name()
        );
        findings.fail(Symptom::Ranks, None, None, message);
    }
}

pub(super) fn check(case: &Case, findings: &mut Findings) {
    for (side, arm) in case.arms() {
        check_precision(side, arm, findings);
        let Some(declared) = arm.declared.filter(|_| !arm.observed.layout_is_assumed) else {
            continue;
        };
        let layout = declared.strategy.layout;
        let due = layout.ranks();
        // A trainer that resumes may have counted either of its launches.
        let before = declared.resume.map(|resume| resume.layout.ranks());
        match arm.observed.ranks {
            Some(ranks) if ranks != due && Some(ranks) != before => {
                let message = format!(
                    "the {side} declares {layout}, which has {}, and {ranks} took part; start it \
                     with as many, or declare the layout that it runs",
                    counted(due, "rank")
                );
                findings.fail(Symptom::Ranks, None, None, message);
            }
            None if due > 1 => findings.note(format!(
                "the {side}'s layout is as declared: its record does not say how many ranks \
                 took part"
            )),
            _ => {}
        }
    }
}
