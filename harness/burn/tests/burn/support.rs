//! A small model, and a loop that can train it in many ways.

use burn::backend::{Autodiff, Flex};
use burn::grad_clipping::GradientClippingConfig;
use burn::module::Param;
use burn::nn::{LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::{
    AdamWConfig, GradientsAccumulator, GradientsParams, MultiGradientsParams, Optimizer,
};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::backend::DeviceOps;
use parity_burn::{Check, Outcome, Pair, Verdict, tap};

pub(crate) type B = Autodiff<Flex>;

pub(crate) const WIDTH: usize = 16;
pub(crate) const BATCH: usize = 8;

#[derive(Module, Debug)]
pub(crate) struct Mlp<B: Backend> {
    first: Linear<B>,
    norm: LayerNorm<B>,
    second: Linear<B>,
    /// Gets no gradient.
    unused: Param<Tensor<B, 1>>,
    /// Trained by nobody.
    frozen: Linear<B>,
}

impl<B: Backend> Mlp<B> {
    pub(crate) fn new(epsilon: f64) -> Self {
        let device = Default::default();
        let linear = || LinearConfig::new(WIDTH, WIDTH).init(&device);
        Self {
            first: linear(),
            norm: LayerNormConfig::new(WIDTH).with_epsilon(epsilon).init(&device),
            second: linear(),
            unused: Param::from_tensor(Tensor::ones([3], &device)),
            frozen: linear().no_grad(),
        }
    }

    pub(crate) fn loss(&self, inputs: Tensor<B, 2>) -> Tensor<B, 1> {
        parity_burn::saw(&inputs);
        let x = tap("first", self.first.forward(self.frozen.forward(inputs.clone())));
        let x = tap("norm", self.norm.forward(x)).tanh();
        (tap("second", self.second.forward(x)) - inputs.cos()).square().mean()
    }
}

pub(crate) fn row(index: usize) -> Vec<f32> {
    (0..WIDTH).map(|column| ((index * WIDTH + column) as f32).powf(1.3).sin()).collect()
}

pub(crate) fn rows<B: Backend>(rows: &[Vec<f32>]) -> Tensor<B, 2> {
    Tensor::from_data(TensorData::new(rows.concat(), [rows.len(), WIDTH]), &Default::default())
}

#[derive(Clone, Copy)]
pub(crate) struct Training {
    pub(crate) steps: usize,
    pub(crate) microbatches: usize,
    pub(crate) divisor: Option<f32>,
    pub(crate) first_row: usize,
    pub(crate) epsilon: f64,
    pub(crate) rate: f64,
    pub(crate) beta_2: f32,
    pub(crate) clip_norm: f32,
    /// From this step on, the last microbatch is left out of the gradients.
    pub(crate) drops_from: usize,
    /// Whether each microbatch stands for a device.
    pub(crate) is_multi: bool,
    pub(crate) dtype: DType,
}

pub(crate) const PLAIN: Training = Training {
    steps: 5,
    microbatches: 1,
    divisor: None,
    first_row: 0,
    epsilon: 1e-5,
    rate: 1e-2,
    beta_2: 0.99,
    clip_norm: 100.0,
    drops_from: usize::MAX,
    is_multi: false,
    dtype: DType::F32,
};

pub(crate) const ACCUMULATED: Training = Training { microbatches: 4, ..PLAIN };

struct Cast(DType);

impl burn::module::ModuleMapper<B> for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        param.map(|it| {
            Tensor::from_inner(it.clone().inner().cast(self.0))
                .set_require_grad(it.is_require_grad())
        })
    }
}

impl Training {
    pub(crate) fn train(self) {
        let clipping = Some(GradientClippingConfig::Norm(self.clip_norm));
        let optimizer = AdamWConfig::new().with_beta_2(self.beta_2).with_grad_clipping(clipping);
        let model = Mlp::<B>::new(self.epsilon).map(&mut Cast(self.dtype));
        let (mut model, mut optimizer) = parity_burn::record(model, optimizer.init());
        for step in 1..=self.steps {
            let batch =
                Vec::from_iter((0..BATCH).map(|it| row(self.first_row + step * BATCH + it)));
            let mut parts = Vec::new();
            for microbatch in batch.chunks(BATCH / self.microbatches) {
                let loss = model.loss(rows(microbatch).cast(self.dtype));
                let loss = loss / self.divisor.unwrap_or(self.microbatches as f32);
                parts.push(GradientsParams::from_grads(parity_burn::backward(&loss), &model));
            }
            parts.truncate(parts.len() - usize::from(step >= self.drops_from));
            if self.is_multi {
                let device = Device::<B>::default().id();
                let grads = parts.into_iter().map(|part| (part, device)).collect();
                model = optimizer.step_multi(self.rate, model, MultiGradientsParams { grads });
            } else {
                let mut sum = GradientsAccumulator::new();
                parts.into_iter().for_each(|part| sum.accumulate(&model, part));
                model = optimizer.step(self.rate, model, sum.grads());
            }
        }
    }
}

pub(crate) fn pair(baseline: Training, candidate: Training) -> Pair<'static> {
    Pair::new(move || baseline.train(), move || candidate.train())
}

/// Its report is not kept.
pub(crate) fn run(pair: Pair) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    pair.out(folder.path()).run().unwrap()
}

#[track_caller]
pub(crate) fn assert_first_finding(outcome: &Outcome, check: Check, words: &str) {
    assert_eq!(outcome.result.verdict, Verdict::Diverged, "{outcome}");
    let first = &outcome.result.findings[0];
    assert!(first.check == check && first.message.contains(words), "{outcome}");
}
