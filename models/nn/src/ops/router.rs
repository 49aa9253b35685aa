//! Choosing and weighting each token's experts. The choice is made on the host, where the
//! counts that size the all-to-all are needed anyway.

use std::ops::Range;

use parity_spec::{Routing, Scoring};

use crate::Failure;
use crate::graph::{Graph, Var};

/// Keeps the sum of a token's weights above zero, as transformers does.
const WEIGHT_SUM_EPS: f64 = 1e-20;

/// How one layer's tokens choose their experts.
#[derive(Clone, Copy)]
pub(crate) struct Router {
    pub(crate) routing: Routing,
    pub(crate) scoring: Scoring,
    pub(crate) layer: usize,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Each value as a share of their sum.
fn shares(values: &[f64]) -> Vec<f64> {
    let total: f64 = values.iter().sum();
    values.iter().map(|value| value / total).collect()
}

impl Router {
    /// One token's, for every expert.
    fn affinities(self, logits: &[f64]) -> Vec<f64> {
        if self.scoring == Scoring::Sigmoid {
            return logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
        }
        let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        shares(&Vec::from_iter(logits.iter().map(|logit| (logit - largest).exp())))
    }

    /// Turns the gradient of one token's affinities into that of its logits.
    fn affinities_backward(self, affinities: &[f64], grads: &mut [f64]) {
        let through_total = dot(affinities, grads);
        for (grad, affinity) in grads.iter_mut().zip(affinities) {
            *grad = match self.scoring {
                Scoring::Sigmoid => *grad * affinity * (1.0 - affinity),
                _ => (*grad - through_total) * affinity,
            };
        }
    }
}

/// Adds to the gradient of one token's affinities what comes through their [`shares`].
fn add_share_grads(affinities: &[f64], share_grads: &[f64], grads: &mut [f64]) {
    let total: f64 = affinities.iter().sum();
    let through_total = dot(affinities, share_grads) / total;
    for (grad, share_grad) in grads.iter_mut().zip(share_grads) {
        *grad += (share_grad - through_total) / total;
    }
}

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

    /// The gradient of the `[tokens, experts]` affinities, from that of the weights.
    fn affinity_grads(&self, weight_grads: &[f64], tokens: usize) -> Vec<f64> {
        let Routing { experts, per_token, normalise, scale, .. } = self.routing;
        let mut affinity_grads = vec![0.0; tokens * experts];
        for (token, grads) in weight_grads.chunks(per_token).enumerate() {
            let own = token * per_token..(token + 1) * per_token;
            let affinities = &self.affinities[own.clone()];
            let total = self.divisor(affinities);
            let through_total = if normalise { dot(grads, affinities) / total } else { 0.0 };
            for (grad, &offset) in grads.iter().zip(&self.offsets[own]) {
                affinity_grads[offset] = scale * (grad - through_total) / total;
            }
        }
        affinity_grads
    }
}

impl Graph<'_> {
    /// Each token's experts, `per_token` at a time, and a column of their weights.
    pub(super) fn route(
        &mut self,
        module: &str,
        x: &Var,
        router: Router,
        tokens: Range<usize>,
    ) -> Result<(Vec<usize>, Var), Failure> {
        let slot = self.slot(module);
        let compute = x.value.dtype().compute();
        let Router { routing, scoring, layer } = router;
        let experts = routing.experts;
        let observer = self.pass.observer;
        let logits =
            x.value.plain().times(self.pass.weight(slot).transposed(), compute).to_f64()?;
        let affinities: Vec<f64> =
            logits.chunks(experts).flat_map(|logits| router.affinities(logits)).collect();
        let mut scores: Vec<f32> = affinities.iter().map(|&affinity| affinity as f32).collect();
        if scoring == Scoring::Sigmoid {
            let bias =
                observer.buffer(&self.full_name(&format!("{module}.e_score_correction_bias")));
            scores.iter_mut().zip(bias.iter().cycle()).for_each(|(score, bias)| *score += bias);
        }
        let mut choices: Vec<usize> =
            scores.chunks(experts).flat_map(|scores| routing.choose(scores)).collect();
        observer.routed(layer, tokens, scores, &mut choices);
        observer.loaded(&Vec::from_iter(affinities.chunks(experts).flat_map(shares)), &choices);

        let chosen = Chosen::new(routing, &choices, &affinities);
        let weights = chosen.weights();
        let Var { node, value: x } = x.clone();
        let weights = x.device().from_f64(&weights, [weights.len(), 1], compute);
        let weights = self.record(weights, move |back, grad| {
            let mut grads = chosen.affinity_grads(&grad.to_f64()?, x.rows());
            for (affinities, grads) in affinities.chunks(experts).zip(grads.chunks_mut(experts)) {
                if let Some(share_grads) = back.pass.observer.share_grads() {
                    add_share_grads(affinities, share_grads, grads);
                }
                router.affinities_backward(affinities, grads);
            }
            let logit_grads = x.device().from_f64(&grads, [x.rows(), experts], compute);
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
