//! Gradient accumulation in burn-train's learner, against one large batch.

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use burn::train::{InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep};
use parity_burn::{Check, Outcome, Pair};

use crate::support::{B, BATCH, Mlp, assert_first_finding, row, rows, run};

const STEPS: usize = 8;
const PEAK_RATE: f64 = 1e-2;

#[derive(Clone, Debug)]
pub(crate) struct Batch<B: Backend> {
    inputs: Tensor<B, 2>,
    divisor: f32,
}

/// Holds what the loss is divided by.
struct Stacker(f32);

impl<B: Backend> Batcher<B, Vec<f32>, Batch<B>> for Stacker {
    fn batch(&self, items: Vec<Vec<f32>>, _: &B::Device) -> Batch<B> {
        Batch { inputs: rows(&items), divisor: self.0 }
    }
}

impl<B: AutodiffBackend> TrainStep for Mlp<B> {
    type Input = Batch<B>;
    type Output = ();

    fn step(&self, batch: Batch<B>) -> TrainOutput<()> {
        let loss = self.loss(batch.inputs) / batch.divisor;
        TrainOutput::new(self, parity_burn::backward(&loss), ())
    }
}

impl<B: Backend> InferenceStep for Mlp<B> {
    type Input = Batch<B>;
    type Output = ();

    fn step(&self, batch: Batch<B>) {
        self.loss(batch.inputs);
    }
}

fn train(microbatches: usize, divisor: f32, last_rate: f64) {
    let data = |count| InMemDataset::new((0..count).map(row).collect());
    let size = BATCH / microbatches;
    let training =
        DataLoaderBuilder::new(Stacker(divisor)).batch_size(size).build(data(STEPS * BATCH));
    let validation = DataLoaderBuilder::new(Stacker(1.0)).batch_size(size).build(data(2));
    let scheduler = LinearLrSchedulerConfig::new(PEAK_RATE, last_rate, STEPS).init().unwrap();
    let (model, optimizer) = parity_burn::record(Mlp::<B>::new(1e-5), AdamWConfig::new().init());

    let folder = tempfile::tempdir().unwrap();
    SupervisedTraining::new(folder.path(), training, validation)
        .with_application_logger(None)
        .grads_accumulation(microbatches)
        .launch(Learner::new(model, optimizer, scheduler));
}

fn accumulated(divisor: f32, last_rate: f64) -> Outcome {
    run(Pair::new(|| train(1, 1.0, last_rate), || train(4, divisor, last_rate)))
}

#[test]
fn at_a_constant_rate_it_trains_as_one_large_batch_does() {
    let outcome = accumulated(4.0, PEAK_RATE).assert_passed();
    assert_eq!(outcome.result.coverage[&Check::Update].steps, STEPS as u64);
}

#[test]
fn it_adds_up_the_gradients_and_divides_by_nothing() {
    let outcome = accumulated(1.0, PEAK_RATE);
    assert_first_finding(&outcome, Check::Gradients, "exactly 4 times too large");
}

/// A bug of burn-train 0.21.0.
#[test]
fn under_a_decaying_schedule_it_steps_the_scheduler_for_each_microbatch() {
    let outcome = accumulated(4.0, PEAK_RATE / 10.0);
    let cause = "at step 4, as when a scheduler is stepped once for each of 4 microbatches";
    assert_first_finding(&outcome, Check::Update, cause);
}
