//! Typed access to a JSON object, with errors that name the key.

use serde_json::{Map, Value};

/// Keeps every product of three sizes within 64 bits.
const MAX_SIZE: i64 = 1 << 20;

pub(super) struct Fields<'a>(&'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub(super) fn of(value: &'a Value, name: &str) -> Result<Self, String> {
        value.as_object().map(Self).ok_or_else(|| format!("{name} must be a JSON object"))
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.0.keys().map(String::as_str)
    }

    /// A null counts as absent.
    pub(super) fn get(&self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub(super) fn is_null(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(Value::is_null)
    }

    fn typed<T>(
        &self,
        key: &str,
        kind: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let read =
            |value| read(value).ok_or_else(|| format!("`{key}` must be {kind}, not {value}"));
        self.get(key).map(read).transpose()
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&'a str>, String> {
        self.typed(key, "a string", Value::as_str)
    }

    pub(super) fn integer(&self, key: &str) -> Result<Option<i64>, String> {
        self.typed(key, "a whole number", Value::as_i64)
    }

    pub(super) fn number(&self, key: &str) -> Result<Option<f64>, String> {
        self.typed(key, "a number", Value::as_f64)
    }

    /// As in Python, a null is false.
    pub(super) fn flag(&self, key: &str, default: bool) -> Result<bool, String> {
        let value = self.typed(key, "true or false", Value::as_bool)?;
        Ok(value.unwrap_or(default && !self.is_null(key)))
    }

    pub(super) fn size(&self, key: &str, default: Option<usize>) -> Result<usize, String> {
        self.at_least(1, key, default)
    }

    pub(super) fn at_least(
        &self,
        least: i64,
        key: &str,
        default: Option<usize>,
    ) -> Result<usize, String> {
        let kind = format!("a whole number from {least} to {MAX_SIZE}");
        let read = |value: &Value| value.as_i64().filter(|n| (least..=MAX_SIZE).contains(n));
        let value = self.typed(key, &kind, read)?.map(|size| size as usize);
        value.or(default).ok_or_else(|| format!("`{key}` is missing; add it"))
    }

    pub(super) fn positive(&self, key: &str, default: Option<f64>) -> Result<f64, String> {
        let value = self.typed(key, "above 0", |value| value.as_f64().filter(|&n| n > 0.0))?;
        value.or(default).ok_or_else(|| format!("`{key}` is missing; add it"))
    }

    /// Refuses a setting unless it is absent or has one of the implemented values.
    pub(super) fn require(&self, key: &str, implemented: &[Value]) -> Result<(), String> {
        let Some(value) = self.get(key) else { return Ok(()) };
        let same = |other: &Value| {
            other == value || (other.is_number() && other.as_f64() == value.as_f64())
        };
        if implemented.iter().any(same) {
            return Ok(());
        }
        let fix =
            implemented.first().map_or("remove it".into(), |value| format!("set it to {value}"));
        Err(format!(
            "`{key}` = {value} changes the maths and is not implemented: {fix}, or check this \
             model with a [trainer] arm"
        ))
    }
}
