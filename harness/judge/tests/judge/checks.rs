//! Each check runs when the records have what it needs, and fails when that is wrong.

use parity_judge::{ArmPlan, Criterion, Evidence, NoiseSource, PairPlan, Terms, measure_noise};
use parity_schema::arm::{Declared, Precision, Strategy};
use parity_schema::collective::{Axis, Dtype, Event, Kind, Payload, Phase, Trace, Wait};
use parity_schema::record::{ArmRecord, Audit, Record, ReplicaMismatch};
use parity_schema::result::{Check, Status};
use parity_spec::{HostTensor, ModelConfig};

use crate::support::{
    LOSSES, Tensors, arm, assert_first_finding, assert_passes, bitwise, judged, record, setup,
    verdict_of,
};

#[test]
fn inputs_hold_the_starting_weights_and_the_batches() {
    let seen = |weight: &str, batch: &str| {
        let mut arm = arm(&LOSSES);
        arm.measured.digests.weights.insert("w".into(), weight.into());
        arm.measured.digests.batches.insert(2, batch.into());
        arm
    };
    let against = |candidate| bitwise(&seen("a", "a"), &candidate);
    assert_passes(&against(seen("a", "a")), Check::Inputs);
    assert_first_finding(&against(seen("b", "a")), Check::Inputs, "different weights");
    assert_first_finding(&against(seen("a", "b")), Check::Inputs, "batches, first at step 2");
}

#[test]
fn a_repeat_must_have_the_same_bits_whatever_the_tolerance() {
    let repeated = |losses: &[f64]| {
        let mut candidate = arm(&LOSSES);
        candidate.repeat = Some(record(losses));
        judged(
            &arm(&LOSSES),
            &candidate,
            &Terms::new(Criterion::Tolerance { atol: 1.0, rtol: 0.0 }),
        )
    };
    assert_passes(&repeated(&[5.0, 4.0]), Check::Repeat);
    assert_first_finding(&repeated(&[5.0, 4.0f64.next_up()]), Check::Repeat, "from step 2");
}

#[test]
fn replicas_pass_only_if_the_candidates_were_watched() {
    let mut watched = arm(&LOSSES);
    watched.measured.replicas = Some(Vec::new());
    assert_passes(&bitwise(&arm(&LOSSES), &watched), Check::Replicas);
    assert_eq!(bitwise(&watched, &arm(&LOSSES)).checks[&Check::Replicas], Status::NotRun);
    let mismatch = ReplicaMismatch { step: 2, tensor: "w".into(), ranks: [0, 3] };
    watched.measured.replicas = Some(vec![mismatch]);
    assert_first_finding(&bitwise(&watched, &arm(&LOSSES)), Check::Replicas, "ranks 0 and 3");
}

#[test]
fn a_gradient_norm_is_held_where_both_arms_have_one() {
    let with_norm = |norm| {
        let mut arm = arm(&LOSSES);
        arm.measured.curve.grad_norm = vec![None, Some(norm), None];
        arm
    };
    assert_passes(&bitwise(&with_norm(2.0), &with_norm(2.0)), Check::GradNorm);
    assert_first_finding(&bitwise(&with_norm(2.0), &with_norm(2.5)), Check::GradNorm, "step 2");
    assert_eq!(bitwise(&with_norm(2.0), &arm(&LOSSES)).checks[&Check::GradNorm], Status::NotRun);
}

#[test]
fn a_printed_loss_is_held_to_half_of_its_last_digit() {
    let against_printed = |loss| {
        let mut printed = arm(&[2.51]);
        printed.measured.resolution.loss = vec![0.01];
        judged(&printed, &arm(&[loss]), &Terms::new(Criterion::Printed))
    };
    assert_passes(&against_printed(2.514), Check::Loss);
    assert_first_finding(&against_printed(2.516), Check::Loss, "the logs print it to 1e-2");
}

#[test]
fn an_arm_that_stops_before_the_other_fails() {
    let result = bitwise(&arm(&LOSSES), &arm(&LOSSES[..2]));
    assert_first_finding(&result, Check::Loss, "the candidate stops at step 2");
}

#[test]
fn a_wrong_gradient_is_named_with_the_cause_that_its_pattern_shows() {
    let tensors = Tensors::new();
    let due = [0.3, -0.7, 0.11, 0.9];
    let against = |seen: &[f32]| {
        let baseline = tensors.arm(&[("w", &due), ("other", &due)]);
        bitwise(&baseline, &tensors.arm(&[("w", seen), ("other", &due)]))
    };
    assert_passes(&against(&due), Check::Gradients);
    for (seen, words) in [
        (&due.map(|value| 3.0 * value)[..], "exactly 3 times too large"),
        (&due.map(|value| value / 2.0), "half its size"),
        (&due.map(|value| f32::from_bits(value.to_bits() & 0xffff_0000)), "rounded to bf16"),
        (&[0.3, -0.7, 0.0, 0.0], "has only 41% of the baseline's in it"),
        (&[0.3, -0.7, 0.12, 0.9], "one element, number 2"),
        (&[0.0; 4], "is zero"),
        (&[f32::NAN; 4], "is not finite"),
        (&[0.3], "has shape [1]"),
    ] {
        let result = against(seen);
        assert_first_finding(&result, Check::Gradients, words);
        assert_eq!(result.findings[0].tensor.as_deref(), Some("w"));
    }
}

#[test]
fn recorded_weights_are_compared_even_where_their_digests_agree() {
    let tensors = Tensors::new();
    let with_weight = |weight: f32| {
        let mut arm = arm(&LOSSES);
        arm.measured.digests.updated.insert(2, "same".into());
        arm.measured.probes.entry(3).or_default().weights = tensors.vectors(&[("w", &[weight])]);
        arm
    };
    assert_passes(&bitwise(&with_weight(1.0), &with_weight(1.0)), Check::Update);
    let result = bitwise(&with_weight(1.0), &with_weight(1.5));
    assert_first_finding(&result, Check::Update, "at step 3 the weight of w");
}

#[test]
fn a_sum_over_microbatches_in_bf16_fails_with_equal_numbers() {
    let mut candidate = arm(&LOSSES);
    let audit = Audit { bf16_sums: vec!["layer 0".into()], ..Audit::default() };
    candidate.measured.probes.entry(1).or_default().audit = Some(audit);
    assert_first_finding(&bitwise(&arm(&LOSSES), &candidate), Check::Gradients, "only bf16 values");
}

#[test]
fn a_closer_look_names_the_first_op_that_differs() {
    let looked_at = |digest: &str| {
        let mut look = Record::default();
        look.digests.ops = vec![("norm".into(), "a".into()), ("mlp".into(), digest.into())];
        let mut arm = arm(&LOSSES);
        arm.add_closer_look(2, &look);
        arm
    };
    let result = bitwise(&looked_at("b"), &looked_at("c"));
    assert_first_finding(&result, Check::Gradients, "first part at step 2, in mlp");
}

/// An arm declared `ddp2`, whose one step has one all-reduce in backward, or none.
fn traced(has_call: bool) -> ArmRecord {
    let all_reduce = Event {
        phase: Phase::Backward,
        kind: Kind::AllReduce,
        axis: Axis::Ddp,
        dtype: Dtype::Fp32,
        elements: 1 << 20,
        unit: "root".into(),
        payload: Payload::Gradients,
        wait: Wait::Waited,
        start_us: 0.0,
        duration_us: 1.0,
    };
    let mut arm = arm(&LOSSES);
    let strategy = Strategy::new("ddp2".parse().unwrap(), Precision::Fp32);
    arm.declared = Some(Declared { strategy, resume: None, states_precision: true });
    let events = Vec::from_iter(has_call.then_some(all_reduce));
    arm.measured.traces = vec![Trace { rank: 0, step: Some(1), events }];
    arm
}

#[test]
fn a_trace_is_held_call_by_call_if_it_is_itemised_and_else_in_kind() {
    let mut candidate = traced(true);
    assert_passes(&bitwise(&arm(&LOSSES), &candidate), Check::Collectives);
    assert_first_finding(&bitwise(&arm(&LOSSES), &traced(false)), Check::Collectives, "");

    candidate.observed.itemised_traces = true;
    candidate.observed.setup = Some(setup("llama-tiny"));
    let result = bitwise(&arm(&LOSSES), &candidate);
    assert_first_finding(&result, Check::Collectives, "all-reduce over ddp due, 0 seen");
}

#[test]
fn traces_of_arms_that_declare_nothing_are_held_to_each_other() {
    let undeclared = |has_call| {
        let mut arm = traced(has_call);
        arm.declared = None;
        arm
    };
    assert_passes(&bitwise(&undeclared(true), &undeclared(true)), Check::Collectives);
    let result = bitwise(&undeclared(true), &undeclared(false));
    assert_first_finding(&result, Check::Collectives, "missing");
}

/// One token whose scores rise with the expert, times `scale`. It goes where `choose` says.
fn routed(tensors: &Tensors, scale: f32, choose: fn(Vec<usize>) -> Vec<usize>) -> ArmRecord {
    let table = ModelConfig::preset("deepseek-tiny").unwrap().table();
    let row = |values: Vec<f32>| HostTensor { shape: vec![1, values.len()], values };
    let mut routing = Vec::new();
    for (layer, block) in table.blocks.iter().enumerate() {
        let Some(router) = block.routing else { continue };
        let scores: Vec<f32> = (0..router.experts).map(|expert| scale * expert as f32).collect();
        let choices = choose(router.choose(&scores)).into_iter().map(|expert| expert as f32);
        routing.push((format!("{layer}.choices"), row(choices.collect())));
        routing.push((format!("{layer}.scores"), row(scores)));
    }
    let mut arm = tensors.arm(&[("w", &[1.0])]);
    arm.measured.probes.get_mut(&1).unwrap().routing = tensors.file(&routing);
    arm
}

#[test]
fn routing_holds_the_scores_to_the_baseline_and_the_choices_to_the_scores() {
    let tensors = Tensors::new();
    let baseline = routed(&tensors, 0.1, |chosen| chosen);
    let setup = setup("deepseek-tiny");
    let terms = Terms::new(Criterion::Bitwise);
    let against = |candidate: &ArmRecord| {
        let mut evidence = Evidence::new(Some(&baseline), candidate, &terms);
        evidence.setup = Some(&setup);
        verdict_of(&evidence)
    };
    assert_passes(&against(&baseline), Check::Routing);
    let rescored = routed(&tensors, 0.2, |chosen| chosen);
    assert_first_finding(&against(&rescored), Check::Routing, "the scores that choose experts");
    let astray = routed(&tensors, 0.1, |chosen| (0..chosen.len()).collect());
    assert_first_finding(&against(&astray), Check::Routing, "not those of its own scores");
    let unrouted = tensors.arm(&[("w", &[1.0])]);
    assert_eq!(against(&unrouted).checks[&Check::Routing], Status::NotRun);
}

#[test]
fn scores_with_no_measured_noise_cannot_pass_but_choices_can_still_fail() {
    let tensors = Tensors::new();
    let baseline = routed(&tensors, 0.1, |chosen| chosen);
    let setup = setup("deepseek-tiny");
    let terms = Terms::new(Criterion::Noise);
    let log = ArmPlan::recorded(Precision::Fp32);
    let variant = record(&LOSSES.map(|loss| loss + 1e-6));
    let against = |candidate: &ArmRecord| {
        let mut evidence = Evidence::new(Some(&baseline), candidate, &terms);
        evidence.setup = Some(&setup);
        let source = NoiseSource::Variants(&[&variant]);
        let noise = measure_noise(&evidence, &PairPlan::new(log, log), source).unwrap();
        evidence.noise = Some(&noise);
        verdict_of(&evidence)
    };
    assert_eq!(against(&baseline).checks[&Check::Routing], Status::NotRun);
    let astray = routed(&tensors, 0.1, |chosen| (0..chosen.len()).collect());
    assert_first_finding(&against(&astray), Check::Routing, "not those of its own scores");
}
