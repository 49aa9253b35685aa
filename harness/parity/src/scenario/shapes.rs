//! The shapes that a scenario's values come in. serde's untagged enums would serve, but they lose
//! the line of whatever goes wrong inside them.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Error, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

/// Implements [`JsonSchema`] for a type whose schema stands wherever it is used.
macro_rules! inline_schema {
    ([$($generics:tt)*] $type:ty, |$generator:pat_param| $schema:expr) => {
        impl<$($generics)*> JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    };
}
pub(super) use inline_schema;

/// A value, and where in the file it starts.
pub(super) struct Located<T> {
    pub(super) value: T,
    pub(super) offset: usize,
}

impl<T> Located<T> {
    pub(super) fn as_ref(&self) -> Located<&T> {
        Located { value: &self.value, offset: self.offset }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Located<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<T>::deserialize(from)?;
        Ok(Self { offset: spanned.span().start, value: spanned.into_inner() })
    }
}

inline_schema!([T: JsonSchema] Located<T>, |generator| generator.subschema_for::<T>());

/// A struct that must be written as a table. serde alone would take a list of its fields too.
pub(super) struct Table<T>(pub(super) T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Shape::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Shape<Table<T>> {
    type Value = Table<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(table)).map(Table)
    }
}

inline_schema!([T: JsonSchema] Table<T>, |generator| generator.subschema_for::<T>());

/// A table that has a short form.
pub(super) trait Textual {
    /// What that form is, in words.
    const AS_TEXT: &str;
}

pub(super) enum TextOrTable<S, T> {
    Text(S),
    Table(T),
}

impl<'de, S: Deserialize<'de>, T: Deserialize<'de> + Textual> Deserialize<'de>
    for TextOrTable<S, T>
{
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Shape::<Self>(PhantomData))
    }
}

impl<'de, S: Deserialize<'de>, T: Deserialize<'de> + Textual> Visitor<'de>
    for Shape<TextOrTable<S, T>>
{
    type Value = TextOrTable<S, T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, or a table", T::AS_TEXT)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        S::deserialize(text.into_deserializer()).map(TextOrTable::Text)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(table)).map(TextOrTable::Table)
    }
}

inline_schema!([S: JsonSchema, T: JsonSchema] TextOrTable<S, T>, |generator| {
    json_schema!({ "anyOf": [generator.subschema_for::<S>(), generator.subschema_for::<T>()] })
});

pub(super) enum OneOrMany<T> {
    One(T),
    Many(Vec<Located<T>>),
}

impl<T> Located<OneOrMany<T>> {
    pub(super) fn items(&self) -> Vec<Located<&T>> {
        match &self.value {
            OneOrMany::One(value) => vec![Located { value, offset: self.offset }],
            OneOrMany::Many(items) => items.iter().map(Located::as_ref).collect(),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Shape::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Shape<OneOrMany<T>> {
    type Value = OneOrMany<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("one value, or a list")
    }

    // No `T` is a number or a flag, but each says best what it is.
    fn visit_bool<E: Error>(self, flag: bool) -> Result<Self::Value, E> {
        T::deserialize(flag.into_deserializer()).map(OneOrMany::One)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Self::Value, E> {
        T::deserialize(number.into_deserializer()).map(OneOrMany::One)
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Self::Value, E> {
        T::deserialize(number.into_deserializer()).map(OneOrMany::One)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        T::deserialize(text.into_deserializer()).map(OneOrMany::One)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(table)).map(OneOrMany::One)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list)).map(OneOrMany::Many)
    }
}

inline_schema!([T: JsonSchema] OneOrMany<T>, |generator| {
    json_schema!({ "anyOf": [generator.subschema_for::<T>(), generator.subschema_for::<Vec<T>>()] })
});

/// The visitor of each shape.
struct Shape<T>(PhantomData<T>);
