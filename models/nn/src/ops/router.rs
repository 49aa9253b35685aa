//! Choosing and weighting each token's experts. The choice is made on the host, where the
//! counts that size the all-to-all are needed anyway.

use std::ops::Range;

use parity_spec::Routing;

use crate::Failure;
use crate::graph::{Graph, Var};

/// Keeps the sum of a token's weights above zero, as transformers does.
const WEIGHT_SUM_EPS: f64 = 1e-20;

/// The experts that were chosen, `per_token` for each token in turn.
struct Chosen {
    routing: Routing,
    /// Where each lies in the `[tokens, experts]` logits.
    offsets: Vec<usize>,
    affinities: Vec<f64>,
}

impl Chosen {
    /// `affinities` is `[tokens, experts]`.
    fn new(routing: Routing, choices: &[usize], affinities: &[f64]) -> Self {
        let mut offsets = Vec::with_capacity(choices.len());
        for (at, &expert) in choices.iter().enumerate() {
            let token = at / routing.per_token;
            offsets.push(token * routing.experts + expert);
        }
        let affinities = offsets.iter().map(|&offset| affinities[offset]).collect();
        Self { routing, offsets, affinities }
    }

    /// What the affinities of one token are divided by.
    fn divisor(&self, affinities: &[f64]) -> f64 {
        if self.routing.normalise { affinities.iter().sum::<f64>() + WEIGHT_SUM_EPS } else { 1.0 }
    }

    fn weights(&self) -> Vec<f64> {
        let mut weights = Vec::with_capacity(self.affinities.len());
        for affinities in self.affinities.chunks(self.routing.per_token) {
            let total = self.divisor(affinities);
            weights.extend(affinities.iter().map(|affinity| self.routing.scale * affinity / total));
        }
        weights
    }

    /// The gradient of the `[tokens, experts]` logits, from that of the weights.
    fn logit_grads(&self, weight_grads: &[f64], tokens: usize) -> Vec<f64> {
        let Routing { experts, per_token, normalise, scale, .. } = self.routing;
        let mut logit_grads = vec![0.0; tokens * experts];
        for (token, grads) in weight_grads.chunks(per_token).enumerate() {
            let own = token * per_token..(token + 1) * per_token;
            let affinities = &self.affinities[own.clone()];
            let offsets = &self.offsets[own];
            let total = self.divisor(affinities);
            let weighted = grads.iter().zip(affinities).map(|(grad, affinity)| grad * affinity);
            let through_total = if normalise { weighted.sum::<f64>() / total } else { 0.0 };
            for ((grad, affinity), &offset) in grads.iter().zip(affinities).zip(offsets) {
                let affinity_grad = scale * (grad - through_total) / total;
                logit_grads[offset] = affinity_grad * affinity * (1.0 - affinity);
            }
        }
        logit_grads
    }
}

impl Graph<'_> {
    /// Each token's experts, `per_token` at a time, and a column of their weights.
    pub(super) fn route(
        &mut self,
        module: &str,
        x: &Var,
        routing: Routing,
        layer: usize,
        tokens: Range<usize>,
    ) -> Result<(Vec<usize>, Var), Failure> {
        let slot = self.slot(module);
        let compute = x.value.dtype().compute();
        let experts = routing.experts;
        let logits =
            x.value.plain().times(self.pass.weight(slot).transposed(), compute).to_f64()?;
        let affinities: Vec<f64> =
            logits.into_iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
        let bias_name = self.full_name(&format!("{module}.e_score_correction_bias"));
        let bias = self.pass.observer.buffer(&bias_name);
        let with_bias = affinities.iter().zip(bias.iter().cycle());
        let scores: Vec<f32> = with_bias.map(|(&affinity, bias)| affinity as f32 + bias).collect();
        let mut choices: Vec<usize> =
            scores.chunks(experts).flat_map(|scores| routing.choose(scores)).collect();
        self.pass.observer.routed(layer, tokens, scores, &mut choices);

        let chosen = Chosen::new(routing, &choices, &affinities);
        let weights = chosen.weights();
        let Var { node, value: x } = x.clone();
        let weights = x.device().from_f64(&weights, [weights.len(), 1], compute);
        let weights = self.record(weights, move |back, grad| {
            let logit_grads = chosen.logit_grads(&grad.to_f64()?, x.rows());
            let logit_grads = x.device().from_f64(&logit_grads, [x.rows(), experts], compute);
            let piece = back.pass.numerics.granule();
            let input = x.cast(compute);
            logit_grads.transposed().add_product_to(input.plain(), back.gradient(slot), piece);
            let gate = back.pass.weight(slot).cast(compute);
            back.add(node, logit_grads.plain().times(gate.plain(), x.dtype()));
            Ok(())
        });
        Ok((choices, weights))
    }
}
