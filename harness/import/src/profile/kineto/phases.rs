//! Tells the phase at a moment from the ranges around it, on any thread.

use std::collections::BTreeMap;

use parity_schema::collective::Phase;

use super::Span;

const PYTORCH_PREFIXES: [(&str, Phase); 13] = [
    ("autograd::engine::evaluate_function", Phase::Backward),
    ("FSDP::pre_backward", Phase::Backward),
    ("FSDP::post_backward", Phase::Backward),
    ("FSDP::root_post_backward", Phase::Backward),
    ("FSDP::backward_prefetch", Phase::Backward),
    ("FullyShardedDataParallel._pre_backward", Phase::Backward),
    ("FullyShardedDataParallel._post_backward", Phase::Backward),
    ("FSDP::root_pre_forward", Phase::Forward),
    ("FSDP::pre_forward", Phase::Forward),
    ("FSDP::post_forward", Phase::Forward),
    ("FSDP::forward_prefetch", Phase::Forward),
    ("FullyShardedDataParallel.forward", Phase::Forward),
    ("DistributedDataParallel.forward", Phase::Forward),
];

const ANNOTATIONS: [(&str, Phase); 10] = [
    ("forward", Phase::Forward),
    ("forward_pass", Phase::Forward),
    ("fwd", Phase::Forward),
    ("backward", Phase::Backward),
    ("backward_pass", Phase::Backward),
    ("bwd", Phase::Backward),
    ("clip", Phase::Clip),
    ("optimizer", Phase::Optimizer),
    ("optimizer_step", Phase::Optimizer),
    ("metrics", Phase::Metrics),
];

/// A range that tells a phase.
pub(super) enum PhaseRange {
    /// The trainer's own, which covers the whole phase.
    Annotation(Phase),
    /// PyTorch's, which may cover only a part.
    Internal(Phase),
    /// With the optimizer's name.
    OptimizerStep(String),
}

pub(super) fn classify(name: &str) -> Option<PhaseRange> {
    if let Some(optimizer) = name.strip_prefix("Optimizer.step#") {
        return Some(PhaseRange::OptimizerStep(optimizer.to_string()));
    }
    if let Some(&(_, phase)) = PYTORCH_PREFIXES.iter().find(|(prefix, _)| name.starts_with(*prefix))
    {
        return Some(PhaseRange::Internal(phase));
    }
    // As in `## forward ##`, or a pipeline's `Forward 3`.
    let word = name.trim_matches(|c: char| !c.is_ascii_alphabetic());
    let &(_, phase) = ANNOTATIONS.iter().find(|(known, _)| word.eq_ignore_ascii_case(known))?;
    Some(PhaseRange::Annotation(phase))
}

#[derive(Default)]
pub(super) struct Timeline {
    /// Once merged, each phase's spans are in order and apart.
    spans: BTreeMap<Phase, Vec<Span>>,
    annotates_forward: bool,
    steps_by_optimizer: BTreeMap<String, usize>,
}

impl Timeline {
    pub(super) fn add(&mut self, range: PhaseRange, span: Span) {
        let phase = match range {
            PhaseRange::Annotation(phase) => {
                self.annotates_forward |= phase == Phase::Forward;
                phase
            }
            PhaseRange::Internal(phase) => phase,
            PhaseRange::OptimizerStep(optimizer) => {
                *self.steps_by_optimizer.entry(optimizer).or_default() += 1;
                Phase::Optimizer
            }
        };
        self.spans.entry(phase).or_default().push(span);
    }

    /// The most times that any one optimizer stepped.
    pub(super) fn optimizer_steps(&self) -> usize {
        self.steps_by_optimizer.values().copied().max().unwrap_or(0)
    }

    /// Must come between the last `add` and the first question about a moment.
    pub(super) fn merge_spans(&mut self) {
        for spans in self.spans.values_mut() {
            spans.sort_by(|a, b| a.start.total_cmp(&b.start));
            spans.dedup_by(|next, kept| {
                let overlaps = next.start <= kept.end;
                if overlaps {
                    kept.end = kept.end.max(next.end);
                }
                overlaps
            });
        }
        // `step(closure)` runs forward and backward inside the optimizer's range.
        let mut optimizer = self.spans.remove(&Phase::Optimizer).unwrap_or_default();
        let backward = self.spans.get(&Phase::Backward).map(Vec::as_slice).unwrap_or_default();
        for span in &mut optimizer {
            if let Some(last) = backward[..backward.partition_point(|it| it.end <= span.end)].last()
            {
                span.start = span.start.max(last.end);
            }
        }
        self.spans.insert(Phase::Optimizer, optimizer);
    }

    /// The innermost phase, except that a forward pass recomputed in backward is backward.
    pub(super) fn enclosing(&self, time: f64) -> Option<Phase> {
        let is_backward = |phase: Phase| phase == Phase::Backward;
        self.last_started(time)
            .filter(|(_, span)| span.contains(time))
            .max_by(|a, b| {
                is_backward(a.0).cmp(&is_backward(b.0)).then(a.1.start.total_cmp(&b.1.start))
            })
            .map(|(phase, _)| phase)
    }

    /// Whether a moment in no range lies between two parts of forward, or leads up to backward with
    /// nothing but forward before it in its step.
    pub(super) fn implies_forward(&self, time: f64, step: Span) -> bool {
        let before = self
            .last_started(time)
            .filter(|(_, span)| span.start >= step.start)
            .max_by(|a, b| a.1.end.total_cmp(&b.1.end))
            .map(|(phase, _)| phase);
        let after = self
            .next_to_start(time)
            .filter(|(_, span)| span.start < step.end)
            .min_by(|a, b| a.1.start.total_cmp(&b.1.start))
            .map(|(phase, _)| phase);
        !self.annotates_forward
            && matches!(
                (before, after),
                (Some(Phase::Forward), Some(Phase::Forward))
                    | (Some(Phase::Forward) | None, Some(Phase::Backward))
            )
    }

    fn last_started(&self, time: f64) -> impl Iterator<Item = (Phase, Span)> {
        self.spans.iter().filter_map(move |(&phase, spans)| {
            Some((phase, *spans[..spans.partition_point(|span| span.start <= time)].last()?))
        })
    }

    fn next_to_start(&self, time: f64) -> impl Iterator<Item = (Phase, Span)> {
        self.spans.iter().filter_map(move |(&phase, spans)| {
            Some((phase, *spans.get(spans.partition_point(|span| span.start <= time))?))
        })
    }
}
