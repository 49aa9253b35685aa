//! `#[serde(with = "float")]` for floats that may not be finite, and for options, lists and maps
//! of them. JSON would turn such a float into `null`.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Writes a float that is not finite as `"nan"`, `"inf"` or `"-inf"`.
pub fn serialize<T: Floats, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
    value.to_stored().serialize(to)
}

/// Reads what [`serialize`] wrote.
pub fn deserialize<'de, T: Floats, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    T::Stored::deserialize(from).map(T::from_stored)
}

/// A float, or a container of floats.
pub trait Floats {
    /// The same shape, with a [`Float`] for each float.
    type Stored: Serialize + DeserializeOwned;
    /// Wraps each float.
    fn to_stored(&self) -> Self::Stored;
    /// Unwraps each float.
    fn from_stored(stored: Self::Stored) -> Self;
}

impl Floats for f64 {
    type Stored = Float;
    fn to_stored(&self) -> Float {
        Float(*self)
    }
    fn from_stored(stored: Float) -> Self {
        stored.0
    }
}

impl<T: Floats> Floats for Option<T> {
    type Stored = Option<T::Stored>;
    fn to_stored(&self) -> Self::Stored {
        self.as_ref().map(T::to_stored)
    }
    fn from_stored(stored: Self::Stored) -> Self {
        stored.map(T::from_stored)
    }
}

impl<T: Floats> Floats for Vec<T> {
    type Stored = Vec<T::Stored>;
    fn to_stored(&self) -> Self::Stored {
        self.iter().map(T::to_stored).collect()
    }
    fn from_stored(stored: Self::Stored) -> Self {
        stored.into_iter().map(T::from_stored).collect()
    }
}

impl<K: Clone + Ord + Serialize + DeserializeOwned, T: Floats> Floats for BTreeMap<K, T> {
    type Stored = BTreeMap<K, T::Stored>;
    fn to_stored(&self) -> Self::Stored {
        self.iter().map(|(key, value)| (key.clone(), value.to_stored())).collect()
    }
    fn from_stored(stored: Self::Stored) -> Self {
        stored.into_iter().map(|(key, value)| (key, T::from_stored(value))).collect()
    }
}

/// One float on its way to or from a file.
pub struct Float(f64);

impl Serialize for Float {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            value if value.is_nan() => to.serialize_str("nan"),
            f64::INFINITY => to.serialize_str("inf"),
            f64::NEG_INFINITY => to.serialize_str("-inf"),
            value => to.serialize_f64(value),
        }
    }
}

impl<'de> Deserialize<'de> for Float {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(FloatVisitor).map(Float)
    }
}

struct FloatVisitor;

impl Visitor<'_> for FloatVisitor {
    type Value = f64;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(r#"a number, "nan", "inf" or "-inf""#)
    }
    fn visit_f64<E>(self, value: f64) -> Result<f64, E> {
        Ok(value)
    }
    fn visit_i64<E>(self, value: i64) -> Result<f64, E> {
        Ok(value as f64)
    }
    fn visit_u64<E>(self, value: u64) -> Result<f64, E> {
        Ok(value as f64)
    }
    fn visit_str<E: Error>(self, text: &str) -> Result<f64, E> {
        match text {
            "nan" => Ok(f64::NAN),
            "inf" => Ok(f64::INFINITY),
            "-inf" => Ok(f64::NEG_INFINITY),
            _ => Err(E::invalid_value(serde::de::Unexpected::Str(text), &self)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Values(#[serde(with = "super")] Vec<Option<f64>>);

    #[test]
    fn non_finite_values_are_strings() {
        let values = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].map(Some);
        let text = serde_json::to_string(&Values([&values[..], &[None]].concat())).unwrap();
        assert_eq!(text, r#"["nan","inf","-inf",null]"#);
        let back: Values = serde_json::from_str(&text).unwrap();
        assert!(back.0[0].unwrap().is_nan());
        assert_eq!(back.0[1..], [values[1], values[2], None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn every_number_round_trips_to_the_bit(bits: u64) {
            let value = f64::from_bits(bits);
            prop_assume!(!value.is_nan());
            let text = serde_json::to_string(&Values(vec![Some(value)])).unwrap();
            let back: Values = serde_json::from_str(&text).unwrap();
            prop_assert_eq!(back.0[0].unwrap().to_bits(), bits);
        }
    }
}
