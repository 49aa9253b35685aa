//! A shadow sends each token to the candidate's experts. That is fair only where its own scores
//! were nearly tied.

use parity_schema::result::Check;

use super::Steps;
use crate::case::Case;
use crate::coverage::Seen;
use crate::findings::{Findings, Symptom};
use crate::samples::{Kind, Site};

pub(super) fn check(case: &Case, steps: &Steps, findings: &mut Findings) {
    let Some(shadow) = case.shadow.filter(|shadow| !shadow.flips.is_empty()) else { return };
    let mut seen = Seen::default();
    let mut flipped = 0;
    for (&step, routers) in &shadow.flips {
        let sites = steps.get(&step).into_iter().flatten();
        let scores = sites.filter(|it| it.compared.site.kind == Kind::Scores && !it.is_gross());
        scores
            .map(|it| it.bound.gap)
            .reduce(f64::max)
            .into_iter()
            .for_each(|bound| seen.add(bound));
        for (name, flips) in routers {
            flipped += flips.tokens;
            let margin =
                case.sites.and_then(|it| it.bounds.get(name)).map_or(0.0, |bound| bound.margin);
            let is_told = [Check::Routing, Check::Activations].into_iter().any(|check| {
                findings.has_failed(check) && findings.first_step(check) <= Some(step)
            });
            if flips.margin > margin && !is_told {
                let module = Site::parse(name).map(|site| site.module).unwrap_or_default();
                let why = match flips.margin {
                    f64::INFINITY => "has ruled out".to_owned(),
                    gap => {
                        format!("scores lower by {gap:.1e}, where rounding explains {margin:.1e}")
                    }
                };
                let message = format!(
                    "at step {step} the router in {module} sends tokens to experts that the \
                     baseline {why}"
                );
                findings.fail_in(Symptom::Routing, Some(step), &module, message);
            }
        }
    }
    if flipped > 0 && !findings.has_failure() {
        findings.note(format!(
            "{flipped} choices of experts flipped on near ties, so gradients were compared with \
             the candidate's routing pinned"
        ));
    }
    findings.claim(Check::Routing).saw(seen, "the routers' scores have another form in each arm");
}
