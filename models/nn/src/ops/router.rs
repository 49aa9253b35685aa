//! Choosing and weighting each token's experts. The choice is made on the host, where the
//! counts that size the all-to-all are needed anyway.

use std::ops::Range;

use parity_spec::Routing;

use crate::Failure;
use crate::graph::{Graph, Var};

/// Keeps the sum of a token's weights above zero, as transformers does.
const WEIGHT_SUM_EPS: f64 = 1e-20;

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
        let Routing { experts, per_token, .. } = routing;
        let logits =
            x.value.plain().times(self.pass.weight(slot).transposed(), compute).to_f64()?;
        let affinities: Vec<f64> =
            logits.into_iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
        let bias = self
            .pass
            .observer
            .buffer(&self.full_name(&format!("{module}.e_score_correction_bias")));
        let scores: Vec<f32> = affinities
            .iter()
            .zip(bias.iter().cycle())
            .map(|(&affinity, bias)| affinity as f32 + bias)
            .collect();
        let mut choices: Vec<usize> =
            scores.chunks(experts).flat_map(|scores| routing.choose(scores)).collect();
        self.pass.observer.routed(layer, tokens, scores, &mut choices);

        let places: Vec<usize> = choices
            .iter()
            .enumerate()
            .map(|(at, expert)| at / per_token * experts + expert)
            .collect();
        let chosen: Vec<f64> = places.iter().map(|&place| affinities[place]).collect();
        let divisor = move |chosen: &[f64]| {
            if routing.normalise { chosen.iter().sum::<f64>() + WEIGHT_SUM_EPS } else { 1.0 }
        };
        let weights: Vec<f64> = (chosen.chunks(per_token))
            .flat_map(|chosen| {
                chosen.iter().map(|affinity| routing.scale * affinity / divisor(chosen))
            })
            .collect();

        let Var { node, value: x } = x.clone();
        let weights = self.record(
            x.device().from_f64(&weights, [weights.len(), 1], compute),
            move |back, grad| {
                let mut slopes = vec![0.0; x.rows() * experts];
                for ((grads, chosen), places) in grad
                    .to_f64()?
                    .chunks(per_token)
                    .zip(chosen.chunks(per_token))
                    .zip(places.chunks(per_token))
                {
                    let total = divisor(chosen);
                    let weighted = grads.iter().zip(chosen).map(|(grad, affinity)| grad * affinity);
                    let through_total =
                        if routing.normalise { weighted.sum::<f64>() / total } else { 0.0 };
                    for ((grad, affinity), &place) in grads.iter().zip(chosen).zip(places) {
                        slopes[place] = routing.scale * (grad - through_total) / total
                            * affinity
                            * (1.0 - affinity);
                    }
                }
                let slopes = x.device().from_f64(&slopes, [x.rows(), experts], compute);
                let piece = back.pass.numerics.granule();
                slopes.transposed().add_product_to(
                    x.cast(compute).plain(),
                    back.gradient(slot),
                    piece,
                );
                back.add(
                    node,
                    slopes.plain().times(back.pass.weight(slot).cast(compute).plain(), x.dtype()),
                );
                Ok(())
            },
        );
        Ok((choices, weights))
    }
}
