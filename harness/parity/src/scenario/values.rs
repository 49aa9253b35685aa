//! A scenario's numbers and words. Each type has one range, for serde, its message and its schema.

use std::borrow::Cow;
use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;
use std::str::FromStr;

use parity_engine::Fault;
use parity_schema::arm::{Precision, Schedule, Zero};
use parity_schema::layout::Layout;
use parity_schema::result::Check;
use parity_schema::settings::{Arithmetic, Decay, Kernels};
use parity_spec::ModelConfig;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::shapes::inline_schema;
use super::syntax::MISSING_FIELD;

/// Reads a `T` that `holds`. Anything else, of whatever type, is refused as not being `due`.
fn checked<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    from: D,
    holds: impl Fn(&T) -> bool,
    due: impl Display,
) -> Result<T, D::Error> {
    match T::deserialize(from) {
        Ok(value) if holds(&value) => Ok(value),
        // serde asks for the value of a key that is not there, too.
        Err(error) if error.to_string().starts_with(MISSING_FIELD) => Err(error),
        _ => Err(D::Error::custom(format!("invalid value, expected {due}"))),
    }
}

/// A string that a command or a path can hold.
pub(super) struct Text(pub(super) String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        checked(from, |text: &String| !text.contains('\0'), "a string in quotes").map(Self)
    }
}

inline_schema!([] Text, |_| json_schema!({ "type": "string" }));

/// A command.
pub(super) struct Words(pub(super) Vec<String>);

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let due = r#"a list of strings, as in ["python", "train.py"]; no shell reads it"#;
        let words = checked(from, |words: &Vec<Text>| !words.is_empty(), due)?;
        Ok(Self(words.into_iter().map(|word| word.0).collect()))
    }
}

inline_schema!([] Words, |_| {
    json_schema!({ "type": "array", "items": { "type": "string" }, "minItems": 1 })
});

/// The one thing that a scenario can need.
pub(super) struct Gpu;

impl<'de> Deserialize<'de> for Gpu {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        checked(from, |word: &String| word == "gpu", r#"one of: "gpu""#).map(|_| Self)
    }
}

inline_schema!([] Gpu, |_| json_schema!({ "enum": ["gpu"] }));

/// The name of a preset. It is looked up with the model, which may not be needed.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Preset(pub(super) Text);

inline_schema!([] Preset, |_| {
    json_schema!({ "enum": ModelConfig::preset_names().collect::<Vec<_>>() })
});

/// A `T`, as its name spells it.
pub(super) struct Name<T>(pub(super) T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Name<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Text::deserialize(from)?.0.parse().map(Self).map_err(D::Error::custom)
    }
}

fn one_of<T: Display>(all: &[T]) -> Schema {
    json_schema!({ "enum": all.iter().map(T::to_string).collect::<Vec<_>>() })
}

inline_schema!([] Name<Kernels>, |_| one_of(Kernels::ALL));
inline_schema!([] Name<Arithmetic>, |_| one_of(Arithmetic::ALL));
inline_schema!([] Name<Check>, |_| one_of(Check::ALL));
inline_schema!([] Name<Decay>, |_| one_of(Decay::ALL));
inline_schema!([] Name<Fault>, |_| one_of(Fault::ALL));
inline_schema!([] Name<Precision>, |_| one_of(Precision::ALL));
inline_schema!([] Name<Schedule>, |_| one_of(Schedule::ALL));
inline_schema!([] Name<Layout>, |_| json_schema!({ "type": "string" }));

pub(super) struct Whole<const LEAST: i64, const MOST: i64>(pub(super) i64);

pub(super) type Count<const MOST: i64> = Whole<1, MOST>;
pub(super) type Seed = Whole<0, { i64::MAX }>;
/// Negative ids are PyTorch's way to mark a target.
pub(super) type TokenId = Whole<{ i32::MIN as i64 }, { u32::MAX as i64 }>;

impl<const LEAST: i64, const MOST: i64> Whole<LEAST, MOST> {
    pub(super) fn size(&self) -> usize {
        const { assert!(LEAST >= 0) };
        self.0 as usize
    }
}

impl<'de, const LEAST: i64, const MOST: i64> Deserialize<'de> for Whole<LEAST, MOST> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let due = format_args!("a whole number from {LEAST} to {MOST}");
        checked(from, |value| (LEAST..=MOST).contains(value), due).map(Self)
    }
}

inline_schema!([const LEAST: i64, const MOST: i64] Whole<LEAST, MOST>, |_| {
    json_schema!({ "type": "integer", "minimum": LEAST, "maximum": MOST })
});

/// The values that one kind of [`Number`] may have.
pub(super) trait Range {
    const BOUNDS: (Bound<f64>, Bound<f64>);
    /// The same in words, to follow "a number".
    const WORDS: &str;
}

pub(super) struct Number<R>(pub(super) f64, PhantomData<R>);

impl<'de, R: Range> Deserialize<'de> for Number<R> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let due = format_args!("a number {}", R::WORDS);
        let value = checked(from, |value: &f64| R::BOUNDS.contains(value), due)?;
        Ok(Self(value, PhantomData))
    }
}

inline_schema!([R: Range] Number<R>, |_| {
    let mut schema = json_schema!({ "type": "number" });
    let (least, most) = R::BOUNDS;
    for (bound, inclusive, exclusive) in
        [(least, "minimum", "exclusiveMinimum"), (most, "maximum", "exclusiveMaximum")]
    {
        match bound {
            Included(value) => schema.insert(inclusive.into(), value.into()),
            Excluded(value) => schema.insert(exclusive.into(), value.into()),
            Unbounded => None,
        };
    }
    schema
});

macro_rules! numbers {
    ($($name:ident, $range:ident: $bounds:expr, $words:literal;)+) => {$(
        pub(super) type $name = Number<$range>;
        pub(super) struct $range;

        impl Range for $range {
            const BOUNDS: (Bound<f64>, Bound<f64>) = $bounds;
            const WORDS: &str = $words;
        }
    )+};
}

numbers! {
    Positive, PositiveRange: (Included(1e-30), Included(1e6)), "above 0, from 1e-30 to 1e6";
    Rate, RateRange: (Included(0.0), Included(1e3)), "from 0 to 1000";
    Beta, BetaRange: (Included(0.0), Excluded(1.0)), "from 0 up to, and not including, 1";
    ClipNorm, ClipNormRange: (Excluded(0.0), Unbounded), "above 0; inf turns clipping off";
    Seconds, SecondsRange: (Excluded(0.0), Included(1e7)), "of seconds, above 0 and up to 1e7";
    Tolerance, ToleranceRange: (Included(0.0), Included(f64::MAX)), "that is finite and not negative";
}

pub(super) struct Betas(pub(super) [f64; 2]);

impl<'de> Deserialize<'de> for Betas {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match &Vec::<Beta>::deserialize(from)?[..] {
            [first, second] => Ok(Self([first.0, second.0])),
            other => Err(D::Error::invalid_length(other.len(), &"two numbers, as in [0.9, 0.95]")),
        }
    }
}

inline_schema!([] Betas, |generator| generator.subschema_for::<[Beta; 2]>());

/// A power of two, so that scaling rounds nothing.
pub(super) struct LossScale(pub(super) f64);

/// The loss times this is still far inside fp32's range.
const MOST_LOSS_SCALE: f64 = (1u64 << 60) as f64;

impl<'de> Deserialize<'de> for LossScale {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let holds = |&scale: &f64| {
            (1.0..=MOST_LOSS_SCALE).contains(&scale)
                && scale.fract() == 0.0
                && (scale as u64).is_power_of_two()
        };
        checked(from, holds, "a power of two from 1 to 2^60, such as 65536").map(Self)
    }
}

inline_schema!([] LossScale, |_| {
    json_schema!({ "type": "number", "minimum": 1, "maximum": MOST_LOSS_SCALE })
});

/// Of ZeRO.
pub(super) struct Stage(pub(super) Zero);

impl<'de> Deserialize<'de> for Stage {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        checked(from, |_| true, "0, 1 or 2; stage 3 is the layout `fsdpN`").map(Self)
    }
}

inline_schema!([] Stage, |_| json_schema!({ "enum": [0, 1, 2] }));
