//! Scales that have a finite, non-empty range and a few ticks, whatever the values.

/// Values beyond this are drawn at the edge, so that no span overflows.
const LARGEST: f64 = 1e300;
const MAX_TICKS: u32 = 10;
/// A log scale has no zero, so zero gets a row of its own below the lowest decade.
const ZERO_ROW: f64 = 0.05;
const LOWEST_DECADE: f64 = 0.17;

#[derive(Clone, Copy)]
pub(super) enum Axis {
    Steps {
        low: f64,
        high: f64,
    },
    Linear {
        low: f64,
        high: f64,
    },
    /// Between two powers of ten.
    Log {
        low: i32,
        high: i32,
    },
    /// A log scale with nothing above zero to show.
    OnlyZero,
}

impl Axis {
    pub(super) fn steps(steps: impl Iterator<Item = i64>) -> Self {
        let (low, high) = extent(steps.map(|step| step as f64)).unwrap_or((1.0, 1.0));
        let margin = ((high - low) * 0.02).max(low.abs() * 1e-12).max(0.5);
        Self::Steps { low: low - margin, high: high + margin }
    }

    pub(super) fn linear(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = extent(values).unwrap_or((0.0, 1.0));
        let low = low.clamp(-LARGEST, LARGEST);
        let high = high.clamp(-LARGEST, LARGEST);
        let margin = ((high - low) * 0.06).max(low.abs().max(high.abs()) * 1e-4);
        let margin = if margin < 1.0 / LARGEST { 1.0 } else { margin };
        Self::Linear { low: low - margin, high: high + margin }
    }

    pub(super) fn log(values: impl Iterator<Item = f64>) -> Self {
        let Some((least, most)) = extent(values.filter(|&value| value > 0.0)) else {
            return Self::OnlyZero;
        };
        let low = least.log10().floor() as i32;
        Self::Log { low, high: (most.log10().ceil() as i32).max(low + 1) }
    }

    /// How far along the axis a finite value lies, from 0 to 1.
    pub(super) fn fraction(self, value: f64) -> f64 {
        let fraction = match self {
            Self::Steps { low, high } | Self::Linear { low, high } => (value - low) / (high - low),
            Self::Log { low, high } if value > 0.0 => decade_fraction(value.log10(), low, high),
            Self::Log { .. } | Self::OnlyZero => ZERO_ROW,
        };
        fraction.clamp(0.0, 1.0)
    }

    /// Each tick's fraction and label.
    pub(super) fn ticks(self) -> Vec<(f64, String)> {
        let zero = (ZERO_ROW, "0".to_owned());
        match self {
            Self::Steps { low, high } => {
                let values = multiples(round_stride(high - low).max(1.0), low, high);
                values.map(|step| (self.fraction(step), format!("{step:.0}"))).collect()
            }
            Self::Linear { low, high } => {
                let stride = round_stride(high - low);
                let size = low.abs().max(high.abs());
                let values = multiples(stride, low, high);
                values.map(|value| (self.fraction(value), label(value, stride, size))).collect()
            }
            Self::Log { low, high } => {
                let stride = ((high - low) as usize).div_ceil(5);
                let tick = |power: i32| {
                    (decade_fraction(f64::from(power), low, high), format!("1e{power}"))
                };
                (low..=high).rev().step_by(stride).map(tick).chain([zero]).collect()
            }
            Self::OnlyZero => vec![zero],
        }
    }
}

/// The least and the greatest finite value.
fn extent(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    let finite = values.filter(|value| value.is_finite()).map(|value| (value, value));
    finite.reduce(|all, one| (all.0.min(one.0), all.1.max(one.1)))
}

fn decade_fraction(power: f64, low: i32, high: i32) -> f64 {
    LOWEST_DECADE + (1.0 - LOWEST_DECADE) * (power - f64::from(low)) / f64::from(high - low)
}

/// 1, 2 or 5 times a power of ten, which cuts `span` into at most six parts.
fn round_stride(span: f64) -> f64 {
    let least = span / 6.0;
    let power = 10_f64.powf(least.log10().floor());
    let factor = [1.0, 2.0, 5.0].into_iter().find(|&factor| factor * power >= least);
    factor.unwrap_or(10.0) * power
}

fn multiples(stride: f64, low: f64, high: f64) -> impl Iterator<Item = f64> {
    let first = (low / stride).ceil();
    let values = (0..MAX_TICKS).map(move |index| (first + f64::from(index)) * stride);
    values.take_while(move |&value| value <= high)
}

/// With just enough digits to tell ticks `stride` apart on an axis that reaches `size`.
fn label(value: f64, stride: f64, size: f64) -> String {
    // The nudge keeps a power of ten that rounded down in its own decade.
    let decade = |it: f64| (it.log10() + 1e-9).floor();
    if value == 0.0 {
        "0".to_owned()
    } else if (1e-2..1e6).contains(&size) {
        let decimals = (-decade(stride)).max(0.0) as usize;
        format!("{value:.decimals$}")
    } else {
        let decimals = (decade(size) - decade(stride)).clamp(0.0, 5.0) as usize;
        format!("{value:.decimals$e}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: Axis) -> Vec<String> {
        axis.ticks().into_iter().map(|tick| tick.1).collect()
    }

    #[test]
    fn ticks_fall_on_round_numbers() {
        assert_eq!(labels(Axis::steps(1..=20)), ["5", "10", "15", "20"]);
        assert_eq!(labels(Axis::steps(7..=7)), ["7"]);
        assert_eq!(labels(Axis::linear([-0.3, 0.3].into_iter())), ["-0.2", "0", "0.2"]);
        assert_eq!(labels(Axis::log([0.0, 2e-7, 5e-6].into_iter())), ["1e-5", "1e-6", "1e-7", "0"]);
    }

    #[test]
    fn degenerate_and_huge_ranges_still_have_a_few_ticks() {
        let edges = [0.0, 5e-324, 1.0, -1.0, f64::MAX, f64::MIN, f64::INFINITY, f64::NAN];
        for one in edges {
            for other in edges {
                let values = || [one, other].into_iter();
                let steps = Axis::steps(values().map(|value| value as i64));
                for axis in [Axis::linear(values()), Axis::log(values()), steps] {
                    let ticks = axis.ticks();
                    assert!((1..=10).contains(&ticks.len()), "{one} and {other}: {ticks:?}");
                    assert!(ticks.iter().all(|tick| tick.0.is_finite()), "{one} and {other}");
                }
            }
        }
    }
}
