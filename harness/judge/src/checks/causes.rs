//! The likely cause of a wrong tensor, in words, where its pattern shows one.

use super::tensors::Off;
use crate::tensors::Distance;

/// Rounding to bf16 moves a tensor by less than this.
const BF16_GAP: f64 = 1e-2;

/// The factor that is all there is to a tensor's error, with how sure it is.
fn pure_scale(Off { distance, bound, .. }: &Off) -> Option<(f64, f64)> {
    let Distance { scale, residual, gap, .. } = *distance;
    let slack = bound.max(1e-6);
    let is_pure = residual <= slack * scale.abs() && residual < gap / 2.0 && scale != 0.0;
    is_pure.then_some((scale, slack.min(0.05)))
}

fn scale_words((scale, slack): (f64, f64)) -> String {
    let whole = |factor: f64| {
        Some(factor.round()).filter(|n| *n >= 2.0 && (factor / n - 1.0).abs() <= slack)
    };
    match (whole(scale), whole(scale.recip())) {
        (Some(times), _) => {
            format!("is exactly {times} times too large, which suggests a wrong divisor")
        }
        (_, Some(2.0)) => "is half its size, which suggests a wrong divisor".into(),
        (_, Some(parts)) => format!("is 1/{parts} of its size, which suggests a wrong divisor"),
        _ => format!("is scaled by {scale:.6}"),
    }
}

fn is_rounded(distance: &Distance) -> bool {
    distance.is_bf16 == [false, true] && distance.gap < BF16_GAP
}

/// A cause that all of the tensors have in common.
pub(super) fn shared(off: &[Off]) -> Option<String> {
    if off.iter().all(|it| it.distance.norms[1] == 0.0) {
        return Some("is zero".into());
    }
    if off.iter().all(|it| is_rounded(&it.distance)) {
        return Some(
            "has been rounded to bf16, which suggests a sum or a collective in the wrong dtype"
                .into(),
        );
    }
    let scales: Vec<(f64, f64)> = off.iter().map(pure_scale).collect::<Option<_>>()?;
    let surest = scales.iter().copied().min_by(|a, b| a.1.total_cmp(&b.1))?;
    let agree = scales
        .iter()
        .zip(off)
        .all(|(it, off)| (it.0 / surest.0 - 1.0).abs() <= 2.0 * off.bound.max(it.1));
    agree.then(|| scale_words(surest))
}

pub(super) fn describe(off: &Off) -> String {
    let Off { distance, bound, .. } = off;
    let Distance { gap, scale, norms, unequal: (count, first), .. } = *distance;
    let size = match bound {
        0.0 => format!("a gap of {gap:.1e}, where equal bits are due"),
        _ => format!("a gap of {gap:.1e}, where rounding explains {bound:.1e}"),
    };
    let cause = match pure_scale(off) {
        _ if !norms[1].is_finite() => return "is not finite".into(),
        _ if !norms[0].is_finite() => return "is not finite in the baseline".into(),
        _ if norms[0] == 0.0 => return "should be zero, and is not".into(),
        _ if norms[1] == 0.0 => return "is zero".into(),
        _ if count == 1 => format!("differs in one element, number {first}"),
        Some(scale) => scale_words(scale),
        None if is_rounded(distance) => "has been rounded to bf16".into(),
        None if (0.02..0.9).contains(&scale) && norms[1] < norms[0] => format!(
            "looks like a partial sum, with {:.0}% of it, which suggests a missing reduction",
            100.0 * scale
        ),
        None => "is off".into(),
    };
    format!("{cause} ({size})")
}
