//! The global norm of the gradients, and scaling them. burn's own clipping takes each tensor alone.

use burn::module::{AutodiffModule, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;

struct Squares<'a> {
    gradients: &'a GradientsParams,
    sum: f64,
}

impl<B: AutodiffBackend> ModuleVisitor<B> for Squares<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        if let Some(gradient) = self.gradients.get::<B::InnerBackend, D>(param.id) {
            self.sum += gradient.square().sum().into_scalar().elem::<f64>();
        }
    }
}

pub(crate) fn norm<B: AutodiffBackend>(
    model: &impl AutodiffModule<B>,
    gradients: &GradientsParams,
) -> f64 {
    let mut squares = Squares { gradients, sum: 0.0 };
    model.visit(&mut squares);
    squares.sum.sqrt()
}

struct Scaler<'a> {
    gradients: &'a mut GradientsParams,
    factor: f64,
    module: &'a str,
    path: Vec<String>,
    scaled: usize,
}

impl<B: AutodiffBackend> ModuleVisitor<B> for Scaler<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        if self.path.join(".").starts_with(self.module)
            && let Some(gradient) = self.gradients.remove::<B::InnerBackend, D>(param.id)
        {
            self.gradients.register(param.id, gradient * self.factor);
            self.scaled += 1;
        }
    }
}

/// Scales those whose paths begin with `module`. Returns how many there are.
pub(crate) fn scale<B: AutodiffBackend>(
    model: &impl AutodiffModule<B>,
    gradients: &mut GradientsParams,
    module: &str,
    factor: f64,
) -> usize {
    let mut scaler = Scaler { gradients, factor, module, path: Vec::new(), scaled: 0 };
    model.visit(&mut scaler);
    scaler.scaled
}
