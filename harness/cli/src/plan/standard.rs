//! Resolves `expect = "auto"`: equal bits where they are owed, and measured noise elsewhere.

use parity_schema::arm::{Resume, Strategy};
use parity_schema::layout::Layout;
use parity_schema::result::Expected;

use super::Study;
use crate::exit::Result;
use crate::scenario::{Arm, Expect, Kind, Pair};

pub(crate) const WAYS_TO_NOISE: &str = "list honest variants of the baseline in the pair's `noise`, give a Llama or \
    DeepSeek [model] with [data] and [train], let the baseline's command use {precision} or {checkpoint}, or set \
    `expect = { atol = ... }`";

/// The standard, and why.
pub(super) fn decide(
    study: &Study,
    pair: &Pair,
    uses_nccl: bool,
) -> Result<(Expected, &'static str)> {
    let (Some(baseline), candidate) = (&pair.baseline, &pair.candidate) else {
        return Ok((Expected::Bitwise, "a golden holds to the bit"));
    };
    let is_exact = study.scenario.train.as_ref().is_some_and(|train| train.is_exact);
    let can_measure = !pair.noise.is_empty()
        || matches!(baseline.kind, Kind::Trainer { .. })
        || study.prepared().is_some_and(|inputs| inputs.built_in.is_some());
    let are_logs =
        [baseline, candidate].iter().all(|arm| matches!(arm.kind, Kind::Recorded { .. }));
    let declare_the_same = baseline.declared().is_some() || !can_measure;
    let (standard, why) = match pair.expect {
        Expect::Bitwise => (Expected::Bitwise, "the pair asks for it"),
        Expect::Noise => (Expected::Noise, "the pair asks for it"),
        Expect::Tolerance { .. } => (Expected::Tolerance, "the pair asks for it"),
        _ if are_logs
            && pair.noise.is_empty()
            && declare_the_same
            && baseline.declared() == candidate.declared() =>
        {
            (Expected::Printed, "both logs declare the same run")
        }
        Expect::Auto | Expect::Diverge(_) => match owed(baseline, candidate, is_exact, uses_nccl) {
            Ok(why) => (Expected::Bitwise, why),
            Err(why) => (Expected::Noise, why),
        },
    };
    if standard == Expected::Noise && !can_measure {
        return Err(candidate
            .place
            .refuse(format!("there is nothing to measure noise from: {WAYS_TO_NOISE}")));
    }
    Ok((standard, why))
}

/// An arm without the options that change no number.
fn essence(arm: &Arm) -> (Strategy, Option<Resume>) {
    let strategy = Strategy { reshard_after_forward: true, recompute: false, ..arm.strategy };
    (strategy, arm.resume.filter(|resume| resume.layout != strategy.layout))
}

/// Why equal bits are owed, or why they are not. A planted fault has no say in it.
fn owed(
    baseline: &Arm,
    candidate: &Arm,
    is_exact: bool,
    uses_nccl: bool,
) -> Result<&'static str, &'static str> {
    let are_built_in = baseline.is_built_in() && candidate.is_built_in();
    if !are_built_in && baseline.kind != candidate.kind {
        return Err("the arms run different code");
    }
    let [(one, one_resume), (other, other_resume)] = [baseline, candidate].map(essence);
    if one.precision != other.precision {
        return Err("the precisions differ, and the coarser decides");
    }
    if are_built_in && is_exact {
        return Ok("exact arithmetic has the same bits in every layout");
    }
    if (one, one_resume) == (other, other_resume) {
        return Ok("both arms make the same sums in the same order");
    }
    let swapped = Layout { ddp: one.layout.fsdp, fsdp: one.layout.ddp, ..one.layout };
    let are_twins =
        one.layout.ddp.min(one.layout.fsdp) == 1 && Strategy { layout: swapped, ..one } == other;
    if !are_built_in || !are_twins || one_resume.or(other_resume).is_some() {
        return Err("the arms add up in different orders");
    }
    let widest = |it: Layout| {
        it.data_parallel().max(it.tp).max(it.cp).max(if it.ep > 1 { it.expert_fsdp() } else { 1 })
    };
    match uses_nccl && widest(one.layout).max(widest(other.layout)) > 2 {
        true => Err(
            "NCCL orders a sum of more than two ranks differently in an all-reduce and a reduce-scatter",
        ),
        false => Ok("ddp and fsdp add the same terms in the same order"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::Scenario;

    #[test]
    fn bits_are_owed_where_the_contract_says() {
        for (baseline, candidate, local, nccl) in [
            ("'fsdp2+tp2'", "'ddp2+tp2'", true, true),
            ("'fsdp4'", "'ddp4'", true, false),
            (
                "'fsdp4'",
                "{ layout = 'fsdp4', recompute = true, reshard_after_forward = false }",
                true,
                true,
            ),
            ("'tp2'", "{ layout = 'tp2', resume = { step = 2, layout = 'tp2' } }", true, true),
            ("'tp2'", "{ layout = 'tp2', fault = 'own-init' }", true, true),
            ("'tp2'", "{ layout = 'tp2', resume = { step = 2, layout = 'ddp2' } }", false, false),
            ("'fsdp4'", "'ddp2+fsdp2'", false, false),
            ("'fsdp2'", "{ layout = 'ddp2', microbatches = 2 }", false, false),
            ("'fsdp2'", "{ layout = 'ddp2', precision = 'bf16' }", false, false),
        ] {
            let text = format!("[[pair]]\nbaseline = {baseline}\ncandidate = {candidate}");
            let pair = &Scenario::parse(&text, "x.toml".as_ref()).unwrap().pairs[0];
            let is_owed =
                |nccl| owed(pair.baseline.as_ref().unwrap(), &pair.candidate, false, nccl).is_ok();
            assert_eq!((is_owed(false), is_owed(true)), (local, nccl), "{text}");
        }
    }
}
