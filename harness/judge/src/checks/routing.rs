//! The choice of experts at a probe, from identical weights and with earlier layers pinned. If
//! the scores agree within rounding and each arm follows its own, any flip was a near tie.

use parity_schema::result::Check;
use parity_spec::{SpecError, TensorSet};

use crate::noise::score_gaps;
use crate::pair::{Judgement, Rank};
use crate::{Pair, Subject};

pub(super) fn check(pair: &Pair, judgement: &mut Judgement) -> Result<(), SpecError> {
    let Some(table) = pair.table else { return Ok(()) };
    for comparison in pair.comparisons.iter().filter(|it| it.subject == Subject::Gradients) {
        let step = comparison.step;
        let Some(probe) = pair.candidate.record.probes.get(&step) else { continue };
        if probe.routing.is_empty() || comparison.baseline.routing.is_empty() {
            continue;
        }
        judgement.ran(Check::Routing);
        let sets =
            [TensorSet::open(&comparison.baseline.routing)?, TensorSet::open(&probe.routing)?];
        let mut flips = 0;
        let mut decisions = 0;
        for (layer, block) in table.blocks.iter().enumerate() {
            let Some(routing) = block.routing else { continue };
            let read = |name: &str| {
                Ok::<_, SpecError>([sets[0].read(name)?.values, sets[1].read(name)?.values])
            };
            let name = format!("{layer}.scores");
            let scores = read(&name)?;
            let choices = read(&format!("{layer}.choices"))?;
            let [due, seen] = choices.each_ref().map(|choices| choices.chunks(routing.per_token));
            let flipped = due.zip(seen.clone()).filter(|(due, seen)| due != seen).count();
            flips = flips + flipped;
            decisions = decisions + seen.len();

            let follows = |(scores, chosen): (&[f32], &[f32])| {
                routing.choose(scores).into_iter().eq(chosen.iter().map(|&expert| expert as usize))
            };
            let gaps = score_gaps(&scores[0], &scores[1]);
            let bounds = comparison
                .rounding
                .as_ref()
                .and_then(|it| it.score_bounds(&name))
                .unwrap_or_default();
            let problem = if !scores[1].chunks(routing.experts).zip(seen.clone()).all(follows) {
                "the candidate's choices are not those of its own scores".into()
            } else if let Some(index) = (0..2).find(|&index| gaps[index] > bounds[index]) {
                format!(
                    "the scores that choose experts are {:.1e} apart, where rounding explains {:.1e}, \
                     and {flipped} of {} tokens go elsewhere",
                    gaps[index],
                    bounds[index],
                    seen.len()
                )
            } else {
                continue;
            };
            judgement.fail(
                Rank::Routing,
                Some(step),
                None,
                format!("layer {layer}, step {step}: {problem}"),
            );
            return Ok(());
        }
        if flips > 0 {
            judgement.note(format!(
                "at step {step}, {flips} of {decisions} choices of experts flipped on near ties, \
                 so gradients were compared with the candidate's routing pinned"
            ));
        }
    }
    Ok(())
}
