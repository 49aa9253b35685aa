//! Honest pairs pass, and each kind of bug is found and named.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::Flex;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, Optimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use parity_burn::{Check, Names, Pair, Verdict};

use crate::support::{
    ACCUMULATED, B, BATCH, PLAIN, Training, assert_first_finding, pair, row, rows, run,
};

#[test]
fn one_loop_equals_itself_to_the_bit() {
    assert_eq!(run(pair(PLAIN, PLAIN)).assert_passed().result.verdict, Verdict::Bitwise);
    run(pair(PLAIN, PLAIN).bitwise().require(Check::Repeat)).assert_passed();
    assert_eq!(run(pair(PLAIN, ACCUMULATED).bitwise()).result.verdict, Verdict::Diverged);
}

#[test]
fn accumulation_and_several_devices_are_within_noise_under_every_check() {
    for candidate in [ACCUMULATED, Training { is_multi: true, ..ACCUMULATED }] {
        for (baseline, candidate) in [(PLAIN, candidate), (candidate, PLAIN)] {
            let outcome = run(pair(baseline, candidate)).assert_passed();
            assert_eq!(outcome.result.verdict, Verdict::Close);
            for check in
                [Check::Inputs, Check::Gradients, Check::Update, Check::Activations, Check::Loss]
            {
                let seen = &outcome.result.coverage[&check];
                assert!(seen.steps == 5 && seen.sensitivity.unwrap() < 2e-3, "{check}: {outcome}");
            }
        }
    }
}

#[test]
fn other_dtypes_get_their_own_noise() {
    for dtype in [DType::F64, DType::BF16] {
        let [plain, accumulated] = [PLAIN, ACCUMULATED].map(|it| Training { dtype, ..it });
        run(pair(plain, accumulated)).assert_passed();
        let outcome = run(pair(plain, Training { divisor: Some(2.0), ..accumulated }));
        assert_first_finding(&outcome, Check::Gradients, "2 times too large");
    }
}

#[test]
fn each_bug_is_found_by_the_check_nearest_its_cause() {
    let honest = ACCUMULATED;
    for (candidate, check, words) in [
        (Training { divisor: Some(1.0), ..honest }, Check::Gradients, "as many microbatches"),
        (Training { drops_from: 4, ..honest }, Check::Gradients, "at step 4"),
        (Training { first_row: BATCH, ..honest }, Check::Inputs, "different batches"),
        (Training { epsilon: 1e-3, ..honest }, Check::Activations, "first part in norm"),
        (Training { rate: 1.01e-2, ..honest }, Check::Update, "the learning rate is 1.010e-2"),
        (Training { beta_2: 0.9, ..honest }, Check::Update, "at step 2, from the same gradients"),
        (Training { clip_norm: 0.1, ..honest }, Check::Update, "from the same gradients"),
        (Training { steps: 4, ..honest }, Check::Loss, "stops at step 4"),
    ] {
        assert_first_finding(&run(pair(PLAIN, candidate)), check, words);
    }
}

#[test]
fn batches_that_differ_in_one_row_fail() {
    let outcome = run(pair(PLAIN, Training { first_row: 1, ..ACCUMULATED }));
    assert_eq!(outcome.result.verdict, Verdict::Diverged, "{outcome}");
    assert_eq!(outcome.result.findings[0].step, Some(1), "{outcome}");
}

#[test]
fn past_the_room_on_disk_a_bug_still_shows_in_the_gradients_norms() {
    let outcome = run(pair(PLAIN, ACCUMULATED).disk_bytes(0)).assert_passed();
    assert_eq!(outcome.result.coverage[&Check::Update].steps, 1);
    let late = Training { drops_from: 4, ..ACCUMULATED };
    assert_first_finding(&run(pair(PLAIN, late).disk_bytes(0)), Check::Gradients, "at step 4");
}

#[test]
fn arms_that_keep_their_own_random_weights_differ_in_their_inputs() {
    assert_first_finding(
        &run(pair(PLAIN, PLAIN).own_weights()),
        Check::Inputs,
        "different weights",
    );
}

#[test]
fn a_failed_assertion_shows_the_findings_and_the_report() {
    let folder = tempfile::tempdir().unwrap();
    let failing = pair(PLAIN, Training { divisor: Some(1.0), ..ACCUMULATED }).out(folder.path());
    let panic =
        catch_unwind(AssertUnwindSafe(|| failing.run().unwrap().assert_passed())).unwrap_err();
    let message = panic.downcast_ref::<String>().unwrap();
    assert!(
        message.contains("exactly 4 times too large") && !message.contains('\x1b'),
        "{message}"
    );
    let report = message.rsplit_once("report: ").unwrap().1;
    assert!(std::fs::read_to_string(report).unwrap().contains("4 times too large"));
}

#[test]
fn a_closure_that_does_not_repeat_itself_gets_no_verdict() {
    let epsilon = Cell::new(1e-3);
    let drifting = || Training { epsilon: epsilon.replace(epsilon.get() + 1e-3), ..PLAIN }.train();
    for pair in [Pair::new(drifting, || PLAIN.train()), Pair::new(|| PLAIN.train(), drifting)] {
        let outcome = run(pair);
        assert_eq!(outcome.result.verdict, Verdict::Error, "{outcome}");
        assert!(outcome.to_string().contains("does not repeat itself"), "{outcome}");
    }
}

/// A layer that is used twice, from two fields.
#[derive(Module, Debug)]
struct Tied<B: Backend> {
    one: Linear<B>,
    other: Linear<B>,
}

fn train_linear(names: Names, records_loss: bool) {
    let model: Linear<B> = LinearConfig::new(16, 3).init(&Default::default());
    let (mut model, mut optimizer) = parity_burn::record_as(names, model, SgdConfig::new().init());
    for step in 0..2 {
        let loss = model.forward(rows(&[row(step), row(9)])).square().mean();
        let gradients = if records_loss { parity_burn::backward(&loss) } else { loss.backward() };
        let gradients = GradientsParams::from_grads(gradients, &model);
        model = optimizer.step(0.1, model, gradients);
    }
}

fn train_clamped(limit: f32, is_marked: bool) {
    let model: Linear<B> = LinearConfig::new(16, 3).init(&Default::default());
    let (mut model, mut optimizer) = parity_burn::record(model, SgdConfig::new().init());
    for step in 0..3 {
        let loss = (model.forward(rows(&[row(step), row(9)])) - 5.0).square().mean();
        let mut gradients = GradientsParams::from_grads(parity_burn::backward(&loss), &model);
        if is_marked {
            gradients = parity_burn::before_clip(&model, gradients);
        }
        let whole = gradients.remove::<Flex, 2>(model.weight.id).unwrap();
        gradients.register(model.weight.id, whole.clamp(-limit, limit));
        model = optimizer.step(0.01, model, gradients);
    }
}

#[test]
fn clipping_by_hand_that_one_arm_marks_is_compared_after_it() {
    for is_marked in [false, true] {
        let against = |limit| {
            let baseline = move || train_clamped(0.1, is_marked);
            run(Pair::new(baseline, move || train_clamped(limit, !is_marked)))
        };
        against(0.1).assert_passed();
        assert_eq!(against(0.11).result.verdict, Verdict::Diverged);
    }
}

#[test]
fn pytorchs_names_transpose_a_linear_layer_both_ways() {
    let train = || train_linear(Names::PyTorch, true);
    let outcome = run(Pair::new(train, train)).assert_passed();
    assert_eq!(outcome.result.verdict, Verdict::Bitwise);
    assert_eq!(outcome.candidate.gradient(2, "weight").unwrap().shape, [3, 16]);
}

#[test]
fn a_tied_weight_is_recorded_once_and_stays_tied() {
    let train = || {
        let one: Linear<B> = LinearConfig::new(16, 16).init(&Default::default());
        let _drawn = (one.weight.val(), one.bias.as_ref().map(|bias| bias.val()));
        let model = Tied { other: one.clone(), one };
        let (model, mut optimizer) = parity_burn::record(model, SgdConfig::new().init());
        let loss = model.other.forward(model.one.forward(rows(&[row(0)]))).square().mean();
        let gradients = GradientsParams::from_grads(parity_burn::backward(&loss), &model);
        optimizer.step(0.1, model, gradients)
    };
    let outcome = run(Pair::new(train, train)).assert_passed();
    assert_eq!(outcome.result.verdict, Verdict::Bitwise);
    assert!(outcome.baseline.gradient(1, "other.weight").is_err());
}

#[test]
fn code_that_cannot_be_recorded_is_told_what_to_call() {
    let honest = || train_linear(Names::Burn, true);
    let never_steps = || {
        let model: Linear<B> = LinearConfig::new(2, 2).init(&Default::default());
        drop(parity_burn::record(model, SgdConfig::new().init()));
    };
    let taps_blind = || drop(parity_burn::tap("x", rows::<B>(&[row(0)])));
    let cases: [(&dyn Fn(), &str); 5] = [
        (&|| {}, "never calls `parity_burn::record`"),
        (&never_steps, "never steps the optimizer"),
        (&|| train_linear(Names::Burn, false), "in place of `loss.backward()`"),
        (&|| (0..2).for_each(|_| honest()), "`record` was called twice"),
        (&taps_blind, "call `saw` before forward"),
    ];
    for (candidate, words) in cases {
        let error = Pair::new(honest, candidate).run().unwrap_err().to_string();
        assert!(error.contains("the candidate") && error.contains(words), "{error}");
    }
}

#[test]
fn outside_a_comparison_nothing_is_changed() {
    let model: Linear<B> = LinearConfig::new(16, 3).init(&Default::default());
    let before = model.weight.val().into_data();
    let (model, _) = parity_burn::record(model, SgdConfig::new().init());
    assert_eq!(model.weight.val().into_data(), before);
    PLAIN.train();
}
