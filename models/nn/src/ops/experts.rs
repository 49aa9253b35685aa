//! Routed experts: dispatch, each expert's feed-forward layer, and combine.

use super::Router;
use super::linear::Runs;
use super::rows::inverse;
use crate::graph::{Graph, Var};
use crate::{Across, ActivationLabel, Collective, Exchange, Failure};

/// The order that sorts `keys`, keeping equal ones as they came.
fn sorting(keys: &[usize]) -> Vec<i64> {
    let mut order: Vec<i64> = (0..keys.len() as i64).collect();
    order.sort_by_key(|&at| keys[at as usize]);
    order
}

impl Graph<'_> {
    /// The weighted sum of each token's experts. `module` holds a `gate` and numbered `experts`.
    pub(crate) fn routed_experts(
        &mut self,
        module: &str,
        x: &Var,
        router: Router,
    ) -> Result<Var, Failure> {
        let routing = router.routing;
        // Under ep, tp peers dispatch disjoint tokens. Without it they split every expert, and
        // so each needs every token.
        let disjoint = self.pass.peers.place(Across::Expert).size > 1;
        let to_router = match (disjoint, self.pass.sequence_parallel) {
            (true, false) => Exchange::Keep(self.pass.token_split()),
            (false, true) => Exchange::Join(self.pass.token_split()),
            _ => Exchange::Stay,
        };
        let x =
            self.exchange(x, to_router.clone(), Across::Tensor, ActivationLabel::RoutedTokens)?;
        let tokens = self.pass.tokens(disjoint);
        let (choices, weights) = self.route(&format!("{module}.gate"), &x, router, tokens)?;

        let by_expert = sorting(&choices);
        let source_tokens = by_expert.iter().map(|at| at / routing.per_token as i64).collect();
        let copies = self.gather_rows(&x, source_tokens);
        let mut counts = vec![0; routing.experts];
        for &expert in &choices {
            counts[expert] += 1;
        }
        let outputs = self.visit_experts(module, &copies, &counts)?;
        let outputs = self.permute(&outputs, &inverse(&by_expert));

        let y = self.weighted_sum(&outputs, &weights, routing.per_token);
        let y =
            self.exchange(&y, to_router.backward(), Across::Tensor, ActivationLabel::RoutedTokens)?;
        self.tap(&format!("{module}.experts"), &y, None)?;
        Ok(y)
    }

    /// Takes rows, sorted by expert, through their experts. Forward has three all-to-alls over ep
    /// (counts, dispatch and combine), and backward has two.
    fn visit_experts(&mut self, module: &str, rows: &Var, counts: &[i64]) -> Result<Var, Failure> {
        let place = self.pass.peers.place(Across::Expert);
        let held = counts.len() / place.size;
        let evenly =
            Collective::AllToAll { sent: vec![held; place.size], received: vec![held; place.size] };
        let outgoing = rows.value.device().from_i64(counts);
        let label = ActivationLabel::TokenCounts.name();
        let incoming = self.pass.peers.run(Across::Expert, evenly, label, outgoing)?.to_i64()?;
        let by_rank = |counts: &[i64]| {
            counts.chunks(held).map(|counts| counts.iter().sum::<i64>() as usize).collect()
        };
        let dispatch = Exchange::Send { sent: by_rank(counts), received: by_rank(&incoming) };
        let arrived =
            self.exchange(rows, dispatch.clone(), Across::Expert, ActivationLabel::Dispatch)?;

        let mut experts: Vec<usize> = Vec::new();
        for (at, &count) in incoming.iter().enumerate() {
            experts.extend(std::iter::repeat_n(at % held, count as usize));
        }
        let order = sorting(&experts);
        let x = self.permute(&arrived, &order);
        let start = |expert: usize| order.partition_point(|&at| experts[at as usize] < expert);
        let runs_of = |projection: &str| {
            let mut runs = Runs::new();
            for expert in 0..held {
                let number = place.index * held + expert;
                let slot = self.slot(&format!("{module}.experts.{number}.{projection}"));
                runs.push((slot, start(expert)..start(expert + 1)));
            }
            runs
        };
        let gate_runs = runs_of("gate_proj");
        let up_runs = runs_of("up_proj");
        let down_runs = runs_of("down_proj");

        // Which tokens are neighbours here depends on the layout, so each is a piece of its own.
        let numerics = self.pass.numerics;
        let share = if place.size > 1 { Exchange::Stay } else { Exchange::Share };
        let x = self.share_by(&x, share.clone(), Across::Tensor, ActivationLabel::Experts)?;
        let gate = self.project(&x, gate_runs, numerics.activations, 1);
        let up = self.project(&x, up_runs, numerics.activations, 1);
        let inner = self.swiglu(&gate, &up);
        let partial = self.project(&inner, down_runs, numerics.partial(), 1);
        let y =
            self.exchange(&partial, share.backward(), Across::Tensor, ActivationLabel::Experts)?;

        let y = self.permute(&y, &inverse(&order));
        self.exchange(&y, dispatch.backward(), Across::Expert, ActivationLabel::Combine)
    }

    /// Adds up each run of `per_token` rows, weighted, in the compute type.
    fn weighted_sum(&mut self, rows: &Var, weights: &Var, per_token: usize) -> Var {
        let rows = rows.clone();
        let weights = weights.clone();
        let [count, width] = rows.value.shape();
        let dtype = rows.value.dtype();
        let tokens: Vec<i64> = (0..count).map(|row| (row / per_token) as i64).collect();
        let mut sums = rows.value.device().zeros([count / per_token, width], dtype.compute());
        rows.value.scale_rows(&weights.value, dtype.compute()).add_rows_to(sums.out(), &tokens);
        self.record(sums.cast(dtype), move |back, grad| {
            let grad = grad.gather_rows(&tokens);
            back.add(weights.node, grad.row_dots(&rows.value));
            back.add(rows.node, grad.scale_rows(&weights.value, dtype));
            Ok(())
        })
    }
}
