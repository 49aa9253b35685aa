//! Names where backward parts, once forward agrees and the gradients do not.

use parity_schema::result::TensorGap;

use super::blame::{Held, Source, encloses, named, source};
use crate::case::Case;
use crate::checks::causes::as_many;
use crate::findings::{Findings, Symptom};

/// A weight's gradient shows a factor if it misses that by less than this share of it.
const MOST_MISS: f64 = 0.3;
/// A factor that is this near to a whole number is taken for it.
const WHOLE_TOLERANCE: f64 = 0.01;

pub(super) fn blame(case: &Case, step: i64, sites: &[Held], findings: &mut Findings) {
    let backward = Vec::from_iter(sites.iter().filter(|held| !held.is_forward()));
    let Some(Source::Jump(held)) = source(&backward) else { return };
    // A gradient that is wrong from the start says only that the loss is.
    if backward[0].is_telling() || is_undone(held, step, &findings.result.gradients) {
        return;
    }
    let module = &held.site().module;
    let mut message = format!(
        "at step {step} forward is within rounding, and backward first parts on its way to {}: \
         the gradient that reaches its output is {}",
        named(module),
        held.words()
    );
    if let Some(count) = whole_factor(held).and_then(|whole| as_many(case, step, whole)) {
        message += &format!(", as by a wrong divisor: {count}");
    }
    let earlier = backward.iter().map(|it| &it.site().module).take_while(|it| *it != module);
    if let Some(last) = earlier.filter(|it| !encloses(it, module)).last() {
        message += &format!("; the last output whose gradient agrees is that of {last}");
    }
    findings.fail_in(Symptom::Backward, Some(step), module, message);
}

/// Whether the site is off by a factor that no weight's gradient shows. A framework may divide in
/// the middle of backward in one arm, and before or after it in the other.
fn is_undone(held: &Held, step: i64, gradients: &[TensorGap]) -> bool {
    let mut of_step = gradients.iter().filter(|it| it.step == step);
    held.is_scaled() && !of_step.any(|it| is_scaled_by(it, held.compared.distance.scale))
}

fn is_scaled_by(gradient: &TensorGap, factor: f64) -> bool {
    let TensorGap { gap, scale, bound, .. } = *gradient;
    let slack = MOST_MISS * (factor - 1.0).abs();
    let across = (gap.powi(2) - (scale - 1.0).powi(2)).max(0.0).sqrt();
    (scale - factor).abs() < slack && across < slack.max(bound)
}

/// The whole number that the site is multiplied or divided by.
fn whole_factor(held: &Held) -> Option<usize> {
    let scale = held.compared.distance.scale;
    let factor = scale.max(scale.recip());
    let whole = factor.round();
    let is_whole = whole >= 2.0 && (factor / whole - 1.0).abs() <= WHOLE_TOLERANCE;
    (held.is_scaled() && is_whole).then_some(whole as usize)
}
