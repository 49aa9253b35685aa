//! What a model has beside the weights that its optimizer trains, and what is done to those by hand.

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsAccumulator, GradientsParams, Optimizer};
use burn::prelude::*;
use parity_burn::{Check, Outcome, Pair, Verdict};

use crate::support::{B, BATCH, WIDTH, assert_first_finding, row, rows, run};

#[derive(Module, Debug)]
struct Net<B: Backend> {
    first: Linear<B>,
    table: Param<Tensor<B, 1>>,
    norm: Option<BatchNorm<B>>,
    extra: Option<Linear<B>>,
    /// Of the first layer's weight.
    average: Param<Tensor<B, 2>>,
    /// The first layer's weight again.
    head: Option<Param<Tensor<B, 2>>>,
}

#[derive(Clone, Copy)]
enum Tie {
    Once,
    AfterEachStep,
    BeforeItIsDrawn,
}

#[derive(Clone, Copy)]
struct Training {
    microbatches: usize,
    table: f32,
    momentum: Option<f64>,
    has_extra: bool,
    decay: f32,
    tie: Option<Tie>,
    /// Of the first layer's weight, right after `record`.
    scale: f32,
    /// Of the loss, from step 2 on.
    late_factor: f32,
    last_recorded_step: usize,
}

const PLAIN: Training = Training {
    microbatches: 1,
    table: 1.0,
    momentum: None,
    has_extra: false,
    decay: 0.9,
    tie: None,
    scale: 1.0,
    late_factor: 1.0,
    last_recorded_step: 5,
};

const ACCUMULATED: Training = Training { microbatches: 2, ..PLAIN };

impl Training {
    fn model(self) -> Net<B> {
        let device = Default::default();
        let linear = || LinearConfig::new(WIDTH, WIDTH).init::<B>(&device);
        let norm = |momentum| BatchNormConfig::new(WIDTH).with_momentum(momentum).init(&device);
        let first = linear();
        if !matches!(self.tie, Some(Tie::BeforeItIsDrawn)) {
            let _drawn = first.weight.val();
        }
        Net {
            table: Param::from_tensor(Tensor::full([WIDTH], self.table, &device)).no_grad(),
            norm: self.momentum.map(norm),
            extra: self.has_extra.then(linear),
            average: linear().weight.no_grad(),
            head: self.tie.map(|_| first.weight.clone()),
            first,
        }
    }

    fn train(self) {
        let (mut model, mut optimizer) =
            parity_burn::record(self.model(), AdamWConfig::new().init());
        if self.scale != 1.0 {
            let scaled = |weight: Tensor<B, 2>| (weight * self.scale).detach().require_grad();
            model.first.weight = model.first.weight.map(scaled);
        }
        for step in 1..=5 {
            let batch = Vec::from_iter((0..BATCH).map(|it| row(step * BATCH + it)));
            let factor = if step > 1 { self.late_factor } else { 1.0 };
            let mut sum = GradientsAccumulator::new();
            for microbatch in batch.chunks(BATCH / self.microbatches) {
                let loss = model.loss(rows(microbatch)) * (factor / self.microbatches as f32);
                sum.accumulate(
                    &model,
                    GradientsParams::from_grads(parity_burn::backward(&loss), &model),
                );
            }
            if step <= self.last_recorded_step {
                model = optimizer.step(1e-2, model, sum.grads());
            }
            let latest = model.first.weight.val().detach().set_require_grad(false);
            let averaged = |old| old * self.decay + latest * (1.0 - self.decay);
            model.average = model.average.map(averaged);
            if matches!(self.tie, Some(Tie::AfterEachStep)) {
                model.head = Some(model.first.weight.clone());
            }
        }
    }
}

impl Net<B> {
    fn loss(&self, inputs: Tensor<B, 2>) -> Tensor<B, 1> {
        let mut x = self.first.forward(inputs.clone()) * self.table.val().unsqueeze();
        if let Some(norm) = &self.norm {
            x = norm.forward(x.unsqueeze_dim::<3>(2)).squeeze_dim(2);
        }
        if let Some(extra) = &self.extra {
            x = extra.forward(x);
        }
        if let Some(head) = &self.head {
            x = x.tanh().matmul(head.val());
        }
        (x.tanh() - inputs.cos()).square().mean()
    }
}

fn pair(baseline: Training, candidate: Training) -> Pair<'static> {
    Pair::new(move || baseline.train(), move || candidate.train())
}

fn judged(baseline: Training, candidate: Training) -> Outcome {
    run(pair(baseline, candidate))
}

fn refusal(baseline: Training, candidate: Training) -> String {
    pair(baseline, candidate).run().unwrap_err().to_string()
}

#[test]
fn a_moving_average_is_held_to_noise() {
    assert_eq!(judged(PLAIN, ACCUMULATED).assert_passed().result.verdict, Verdict::Close);
    for honest in [PLAIN, ACCUMULATED] {
        let outcome = judged(PLAIN, Training { decay: 0.901, ..honest });
        assert_first_finding(
            &outcome,
            Check::Update,
            "average, which no optimizer trains, ends off",
        );
        let outcome = judged(PLAIN, Training { decay: 1.0, ..honest });
        assert_first_finding(&outcome, Check::Update, "changes in the baseline alone");
    }
}

#[test]
fn running_statistics_are_compared_and_are_no_part_of_the_start() {
    let normed = Training { momentum: Some(0.1), ..ACCUMULATED };
    assert_eq!(judged(normed, normed).assert_passed().result.verdict, Verdict::Bitwise);
    let outcome = judged(normed, Training { momentum: Some(0.9), ..normed });
    assert_first_finding(&outcome, Check::Update, "norm.running_mean");
}

#[test]
fn a_constant_is_not_overwritten_by_the_baselines() {
    assert_first_finding(
        &judged(PLAIN, Training { table: 3.0, ..PLAIN }),
        Check::Inputs,
        "first table",
    );
}

#[test]
fn a_change_after_record_is_not_handed_to_the_other_arm() {
    let scaled = Training { scale: 0.5, ..PLAIN };
    assert_eq!(judged(scaled, scaled).assert_passed().result.verdict, Verdict::Bitwise);
    judged(scaled, Training { microbatches: 2, ..scaled }).assert_passed();
    assert_first_finding(&judged(scaled, PLAIN), Check::Inputs, "first first.weight");
    assert_first_finding(&judged(PLAIN, scaled), Check::Inputs, "first first.weight");
}

#[test]
fn a_layer_that_the_baseline_lacks_is_not_blamed_on_seeding() {
    let outcome = judged(PLAIN, Training { has_extra: true, ..PLAIN });
    assert_eq!(outcome.result.verdict, Verdict::Diverged, "{outcome}");
    assert!(outcome.to_string().contains("extra."), "{outcome}");
}

#[test]
fn copies_of_a_tied_weight_must_stay_equal() {
    let tied = Training { tie: Some(Tie::AfterEachStep), ..PLAIN };
    judged(tied, Training { microbatches: 2, ..tied }).assert_passed();
    let outcome = judged(tied, Training { late_factor: 1.001, ..tied });
    assert_eq!(outcome.result.verdict, Verdict::Diverged, "{outcome}");
    for tie in [Tie::Once, Tie::BeforeItIsDrawn] {
        let error = refusal(tied, Training { tie: Some(tie), ..PLAIN });
        assert!(error.contains("`first.weight` and `head` are one parameter"), "{error}");
    }
}

#[test]
fn training_past_the_last_recorded_step_is_refused() {
    let cut = Training { last_recorded_step: 2, ..ACCUMULATED };
    assert!(refusal(cut, cut).contains("after step 2 it goes on calling `backward`"));
}
