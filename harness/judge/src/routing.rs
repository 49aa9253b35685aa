//! One layer's choices of experts in two arms, and whether near ties explain those that differ.

use parity_spec::{Routing, SpecError, TensorSet};

use crate::noise::ScoreGaps;

/// What one arm's router did in one layer: a row for each token.
struct Decisions {
    scores: Vec<f32>,
    choices: Vec<f32>,
}

/// One layer, in both arms.
pub(crate) struct Layer {
    routing: Routing,
    due: Decisions,
    seen: Decisions,
}

impl Decisions {
    fn read(tensors: &TensorSet, layer: usize) -> Result<Self, SpecError> {
        Ok(Self {
            scores: tensors.read(&format!("{layer}.scores"))?.values,
            choices: tensors.read(&format!("{layer}.choices"))?.values,
        })
    }
}

impl Layer {
    /// Both sets must hold the layer with this index.
    pub(crate) fn read(
        routing: Routing,
        index: usize,
        due: &TensorSet,
        seen: &TensorSet,
    ) -> Result<Self, SpecError> {
        Ok(Self { routing, due: Decisions::read(due, index)?, seen: Decisions::read(seen, index)? })
    }

    pub(crate) fn tokens(&self) -> usize {
        self.seen.choices.len() / self.routing.per_token
    }

    /// The tokens that go to other experts in the candidate.
    pub(crate) fn flips(&self) -> usize {
        let due = self.due.choices.chunks(self.routing.per_token);
        let seen = self.seen.choices.chunks(self.routing.per_token);
        due.zip(seen).filter(|(due, seen)| due != seen).count()
    }

    fn follows_its_scores(&self) -> bool {
        let scores = self.seen.scores.chunks(self.routing.experts);
        let choices = self.seen.choices.chunks(self.routing.per_token);
        scores.zip(choices).all(|(scores, chosen)| {
            // Another trainer may break a tie the other way.
            let sorted = |experts: &mut dyn Iterator<Item = usize>| {
                let mut bits =
                    Vec::from_iter(experts.map(|it| scores.get(it).map(|it| it.to_bits())));
                bits.sort_unstable();
                bits
            };
            let due = sorted(&mut self.routing.choose(scores).into_iter());
            due == sorted(&mut chosen.iter().map(|&expert| expert as usize))
        })
    }

    /// What rounding does not explain, where the scores may be `bounds` apart.
    pub(crate) fn problem(&self, bounds: Option<ScoreGaps>) -> Option<String> {
        if !self.follows_its_scores() {
            return Some("the candidate's choices are not those of its own scores".into());
        }
        let bounds = bounds?;
        let gaps = ScoreGaps::between(&self.due.scores, &self.seen.scores);
        let measures =
            [(gaps.root_mean_square, bounds.root_mean_square), (gaps.largest, bounds.largest)];
        let (gap, bound) = measures.into_iter().find(|(gap, bound)| gap > bound)?;
        Some(format!(
            "the scores that choose experts are {gap:.1e} apart, where rounding explains \
             {bound:.1e}, and {} of {} tokens go elsewhere",
            self.flips(),
            self.tokens()
        ))
    }
}
