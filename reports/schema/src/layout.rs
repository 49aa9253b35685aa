//! How many ranks each axis of parallelism has.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The most ranks that a layout may declare.
const MAX_RANKS: usize = 1 << 20;
/// In the order of [`Layout::degrees`].
const TERMS: [&str; 6] = ["ddp", "fsdp", "tp", "cp", "pp", "ep"];

/// Written as `single`, or as terms such as `fsdp2+tp2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Layout {
    /// Replicas, which split the batch and hold the same weights.
    pub ddp: usize,
    /// Ranks that split the batch, and shard the weights, the gradients and the optimizer.
    pub fsdp: usize,
    /// Ranks that split heads, feed-forward columns and the vocabulary.
    pub tp: usize,
    /// Ranks that split each sequence.
    pub cp: usize,
    /// Ranks that split the layers into pipeline stages.
    pub pp: usize,
    /// Ranks that split the experts. Adds no ranks: it takes them from `tp`, then `cp`, then
    /// `fsdp`.
    pub ep: usize,
}

impl Layout {
    /// One rank, with nothing split.
    pub const SINGLE: Self = Self::from_degrees([1; 6]);

    /// From degrees in the order ddp, fsdp, tp, cp, pp, ep.
    pub const fn from_degrees([ddp, fsdp, tp, cp, pp, ep]: [usize; 6]) -> Self {
        Self { ddp, fsdp, tp, cp, pp, ep }
    }

    /// The degrees in the order ddp, fsdp, tp, cp, pp, ep.
    pub fn degrees(self) -> [usize; 6] {
        [self.ddp, self.fsdp, self.tp, self.cp, self.pp, self.ep]
    }

    /// The world size: the product of every degree but `ep`.
    pub fn ranks(self) -> usize {
        self.ddp * self.fsdp * self.cp * self.tp * self.pp
    }

    /// The number of ranks that each take their own sequences of the batch.
    pub fn data_parallel(self) -> usize {
        self.ddp * self.fsdp
    }

    /// The number of ranks that shard each expert when `ep` is above 1.
    pub fn expert_fsdp(self) -> usize {
        self.fsdp * self.cp * self.tp / self.ep
    }
}

impl FromStr for Layout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim() == "single" {
            return Ok(Self::SINGLE);
        }
        let mut degrees = [None; 6];
        for term in text.split('+').map(str::trim) {
            let axis = term.trim_end_matches(|c: char| c.is_ascii_digit());
            let digits = &term[axis.len()..];
            let Some(index) = TERMS.iter().position(|name| *name == axis) else {
                return Err(format!(
                    "`{term}` is not a layout term: write `single`, or join ddpN, fsdpN, tpN, \
                     cpN, ppN and epN with `+`, as in `fsdp2+tp2`"
                ));
            };
            let degree = digits.parse().ok().filter(|n| (1..=MAX_RANKS).contains(n));
            let degree = degree.ok_or_else(|| {
                format!("`{term}` needs a number of ranks from 1 to {MAX_RANKS}, as in `{axis}2`")
            })?;
            if degrees[index].replace(degree).is_some() {
                return Err(format!("`{text}` gives `{axis}` twice: keep one"));
            }
        }
        let layout = Self::from_degrees(degrees.map(|degree| degree.unwrap_or(1)));
        let ranks: u128 = layout.degrees()[..5].iter().map(|&n| n as u128).product();
        if ranks > MAX_RANKS as u128 {
            return Err(format!("`{text}` has {ranks} ranks, and the limit is {MAX_RANKS}"));
        }
        let Self { fsdp, cp, tp, ep, .. } = layout;
        if (fsdp * cp * tp) % ep != 0 {
            return Err(format!(
                "ep{ep} takes its ranks from tp, cp and fsdp, so it must divide {tp} x {cp} x \
                 {fsdp} = {}: add ranks, as in `fsdp{ep}+ep{ep}`",
                fsdp * cp * tp
            ));
        }
        Ok(layout)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms: Vec<String> = (TERMS.iter().zip(self.degrees()))
            .filter(|(_, degree)| *degree > 1)
            .map(|(axis, degree)| format!("{axis}{degree}"))
            .collect();
        if terms.is_empty() { f.pad("single") } else { f.pad(&terms.join("+")) }
    }
}

impl From<Layout> for String {
    fn from(layout: Layout) -> Self {
        layout.to_string()
    }
}

impl TryFrom<String> for Layout {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn terms_come_in_any_order() {
        let layout: Layout = "tp2 + ep4+fsdp6".parse().unwrap();
        assert_eq!(layout.to_string(), "fsdp6+tp2+ep4");
        assert_eq!((layout.ranks(), layout.expert_fsdp()), (12, 3));
    }

    #[test]
    fn bad_layouts_are_refused_with_the_cause() {
        for (text, cause) in [
            ("", "not a layout term"),
            ("dp2", "not a layout term"),
            ("single+tp2", "not a layout term"),
            ("fsdp", "needs a number"),
            ("tp0", "needs a number"),
            ("tp2+tp2", "twice"),
            ("ddp2+ep2", "must divide"),
            ("ddp99999+tp99999", "the limit"),
        ] {
            assert!(text.parse::<Layout>().unwrap_err().contains(cause), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn whatever_parses_prints_as_itself(text in "((ddp|fsdp|tp|cp|pp|ep|é)[0-9]{0,2}\\+?){1,4}") {
            if let Ok(layout) = text.parse::<Layout>() {
                prop_assert_eq!(layout.to_string().parse(), Ok(layout));
            }
        }
    }
}
