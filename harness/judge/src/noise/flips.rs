//! Honest runs part faster once a token has gone to another expert, so a flip widens their band. A
//! bug flips tokens too, and must not. The scores tell the two apart: at a near tie they still
//! agree.

use parity_schema::record::{Probe, Record};
use parity_spec::TensorSet;

use super::{Look, NoiseError, Perturbation, Reference, Rounding, Trained};
use crate::Subject;
use crate::routing::Layer;
use crate::tensors::holds_routing;

/// Where routing was not recorded, it may have flipped as soon as the weights have drifted.
const FIRST_UNSEEN_FLIP: i64 = 2;

/// The first step at which the arms may have sent a token to different experts.
pub(super) enum Flip {
    /// Rounding explains it, or nothing that the arms did has a say in it.
    Honest {
        step: i64,
    },
    Unexplained {
        step: i64,
        why: String,
    },
}

pub(super) fn first(pair: &Trained, reference: &dyn Reference) -> Result<Option<Flip>, NoiseError> {
    let due = &pair.baseline.digests.routing;
    let seen = &pair.candidate.digests.routing;
    if due.is_empty() || seen.is_empty() {
        return Ok(reference.table().routing().map(|_| Flip::Honest { step: FIRST_UNSEEN_FLIP }));
    }
    let Some((&step, _)) = due.iter().find(|(step, digest)| seen.get(step) != Some(digest)) else {
        return Ok(None);
    };
    let flipped = Flipped { pair, reference, step };
    Ok(Some(match flipped.doubt()? {
        Some(why) => Flip::Unexplained { step, why },
        None => Flip::Honest { step },
    }))
}

struct Flipped<'a> {
    pair: &'a Trained<'a>,
    reference: &'a dyn Reference,
    step: i64,
}

impl Flipped<'_> {
    /// Why this flip is not known to be a near tie.
    fn doubt(&self) -> Result<Option<String>, NoiseError> {
        let baseline = self.probe(Some(self.pair.baseline), Look::Baseline)?;
        let candidate = self.probe(Some(self.pair.candidate), Look::Candidate)?;
        let (Some(baseline), Some(candidate)) = (baseline, candidate) else {
            return Ok(Some("an arm's scores at that step cannot be had".into()));
        };
        let drift = self.honest_drift()?;
        let due = TensorSet::open(&baseline.routing)?;
        let seen = TensorSet::open(&candidate.routing)?;
        for (index, block) in self.reference.table().blocks.iter().enumerate() {
            let Some(routing) = block.routing else { continue };
            let layer = Layer::read(routing, index, &due, &seen)?;
            let bounds = drift.score_bounds(index).unwrap_or_default();
            if let Some(problem) = layer.problem(Some(bounds)) {
                return Ok(Some(format!("in layer {index}, {problem}")));
            }
            // Later layers' scores follow from other experts.
            if layer.flips() > 0 {
                return Ok(None);
            }
        }
        Ok(Some("their recorded choices at that step are the same".into()))
    }

    /// A run's routing at this step: from its record if that has it, and else from running it
    /// again.
    fn probe(&self, record: Option<&Record>, run: Look) -> Result<Option<Probe>, NoiseError> {
        let tokens = Some(self.reference.tokens_per_step());
        let holds = |probe: &Probe| holds_routing(probe, self.reference.table(), tokens);
        if let Some(probe) = record.and_then(|record| record.probes.get(&self.step))
            && holds(probe)?
        {
            return Ok(Some(probe.clone()));
        }
        match self.reference.look(run, self.step).map_err(NoiseError::Rerun)? {
            Some(probe) if holds(&probe)? => Ok(Some(probe)),
            _ => Ok(None),
        }
    }

    /// How far one rounding of the starting weights has moved the scores by this step.
    fn honest_drift(&self) -> Result<Rounding, NoiseError> {
        let run = |moved| self.probe(None, Look::Reference(self.pair.precision, moved));
        let plain = run(None)?.unwrap_or_default();
        let mut moved = Vec::new();
        for perturbation in Perturbation::of_rounding(self.pair.coarsest) {
            moved.extend(run(Some(perturbation))?);
        }
        let moved = Vec::from_iter(&moved);
        Ok(Rounding::among_variants(Subject::Gradients, &plain, &moved, self.pair.coarsest)?)
    }
}
