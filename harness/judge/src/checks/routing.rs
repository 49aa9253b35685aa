//! The choice of experts at a probe, from identical weights and with earlier layers pinned. If
//! the scores agree within rounding and each arm follows its own, any flip was a near tie.

use parity_schema::result::Check;
use parity_spec::{Routing, SpecError, TensorSet};

use crate::Subject;
use crate::case::Case;
use crate::findings::{Findings, Symptom};
use crate::noise::ScoreGaps;
use crate::tensors::holds_routing;

/// What one arm's router did in one layer: a row for each token.
struct Decisions {
    scores: Vec<f32>,
    choices: Vec<f32>,
}

/// One layer, in both arms.
struct Layer {
    routing: Routing,
    due: Decisions,
    seen: Decisions,
}

pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<(), SpecError> {
    let Some(table) = case.table else { return Ok(()) };
    for comparison in case.comparisons.iter().filter(|it| it.subject == Subject::Gradients) {
        let step = comparison.step;
        let Some(probe) = case.candidate.measured.probes.get(&step) else { continue };
        if !holds_routing(probe, table, None)? || !holds_routing(&comparison.baseline, table, None)?
        {
            continue;
        }
        let due = TensorSet::open(&comparison.baseline.routing)?;
        let seen = TensorSet::open(&probe.routing)?;
        let mut flips = 0;
        let mut tokens = 0;
        for (index, block) in table.blocks.iter().enumerate() {
            let Some(routing) = block.routing else { continue };
            let bounds = match &comparison.rounding {
                Some(rounding) => rounding.score_bounds(&format!("{index}.scores")),
                None => Some(ScoreGaps::default()),
            };
            let layer = Layer {
                routing,
                due: Decisions::read(&due, index)?,
                seen: Decisions::read(&seen, index)?,
            };
            if let Some(problem) = layer.problem(bounds) {
                let message = format!("layer {index}, step {step}: {problem}");
                findings.fail(Symptom::Routing, Some(step), None, message);
                return Ok(());
            }
            // Scores whose noise is not known cannot tell a near tie from a wrong choice.
            if bounds.is_some() {
                findings.ran(Check::Routing);
                flips += layer.flips();
                tokens += layer.tokens();
            }
        }
        if flips > 0 {
            let is_replay = case.baseline.measured.probes.get(&step) != Some(&comparison.baseline);
            let consequence = if is_replay {
                " on near ties, so gradients were compared with the candidate's routing pinned"
            } else {
                ", and routing was not pinned, so the gradients differ by that too"
            };
            findings.note(format!(
                "at step {step}, {flips} of {tokens} choices of experts flipped{consequence}"
            ));
        }
    }
    Ok(())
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
    fn tokens(&self) -> usize {
        self.seen.choices.len() / self.routing.per_token
    }

    /// The tokens that go to other experts in the candidate.
    fn flips(&self) -> usize {
        let due = self.due.choices.chunks(self.routing.per_token);
        let seen = self.seen.choices.chunks(self.routing.per_token);
        due.zip(seen).filter(|(due, seen)| due != seen).count()
    }

    fn follows_its_scores(&self) -> bool {
        let scores = self.seen.scores.chunks(self.routing.experts);
        let choices = self.seen.choices.chunks(self.routing.per_token);
        scores.zip(choices).all(|(scores, chosen)| {
            let chosen = chosen.iter().map(|&expert| expert as usize);
            self.routing.choose(scores).into_iter().eq(chosen)
        })
    }

    fn problem(&self, bounds: Option<ScoreGaps>) -> Option<String> {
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
