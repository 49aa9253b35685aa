//! The ways in which numbers are shown.

/// The shortest text that reads back as the same number, spelt as in `result.json`.
pub(crate) fn exact(value: f64) -> String {
    if value.is_nan() { "nan".to_owned() } else { format!("{value:?}") }
}

/// Two digits and an exponent, which is all that matters of a gap.
pub(crate) fn brief(value: f64) -> String {
    if value == 0.0 {
        "0".to_owned()
    } else if value.is_finite() {
        format!("{value:.1e}")
    } else {
        exact(value)
    }
}

/// About as many digits as fp32 has.
pub(crate) fn rounded(value: f64) -> String {
    if value == 0.0 || !value.is_finite() {
        brief(value)
    } else if (0.01..1e4).contains(&value.abs()) {
        format!("{value:.6}")
    } else {
        format!("{value:.5e}")
    }
}

/// The share of a bound that was used: a percentage, or a factor when far over.
pub(crate) fn percent(share: f64) -> String {
    if !share.is_finite() {
        exact(share)
    } else if share >= 1e4 {
        format!("{share:.0e}x")
    } else if share >= 10.0 {
        format!("{share:.0}x")
    } else if share > 1.0 {
        // A failure must not round down to 100%.
        format!("{:.0}%", (share * 100.0).max(101.0))
    } else if share > 0.0 && share < 0.01 {
        "<1%".to_owned()
    } else {
        format!("{:.0}%", share * 100.0)
    }
}

pub(crate) fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "-".to_owned(), show)
}

/// For ranking gaps: NaN is as bad as it gets.
pub(crate) fn nan_as_infinite(value: f64) -> f64 {
    if value.is_nan() { f64::INFINITY } else { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exact_text_reads_back_to_the_bit() {
        for value in [0.1 + 0.2, -0.0, 5e-324, f64::MAX, f64::NEG_INFINITY] {
            assert_eq!(exact(value).parse::<f64>().unwrap().to_bits(), value.to_bits());
        }
        assert_eq!(exact(f64::NAN), "nan");
    }

    #[test]
    fn a_share_just_over_its_bound_never_reads_as_within_it() {
        let shown = [0.0, 0.001, 0.25, 1.0, 1.0001, 42.0, 3e7].map(percent);
        assert_eq!(shown, ["0%", "<1%", "25%", "100%", "101%", "42x", "3e7x"]);
    }
}
