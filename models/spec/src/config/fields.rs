//! Typed access to a JSON object, with errors that name the key.

use serde_json::{Map, Value};

use super::error::ConfigError;

/// Keeps every product of three sizes within 64 bits.
const MAX_SIZE: i64 = 1 << 20;

pub(super) struct Fields<'a>(&'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub(super) fn of(value: &'a Value, name: &str) -> Result<Self, ConfigError> {
        value
            .as_object()
            .map(Self)
            .ok_or_else(|| ConfigError::NotAnObject { name: name.to_owned() })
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
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, ConfigError> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match read(value) {
            Some(typed) => Ok(Some(typed)),
            None => Err(ConfigError::Invalid {
                key: key.to_owned(),
                expected: expected.to_owned(),
                value: value.to_string(),
            }),
        }
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&'a str>, ConfigError> {
        self.typed(key, "a string", Value::as_str)
    }

    pub(super) fn integer(&self, key: &str) -> Result<Option<i64>, ConfigError> {
        self.typed(key, "a whole number", Value::as_i64)
    }

    pub(super) fn number(&self, key: &str) -> Result<Option<f64>, ConfigError> {
        self.typed(key, "a number", Value::as_f64)
    }

    /// As in Python, a null is false.
    pub(super) fn flag(&self, key: &str, default: bool) -> Result<bool, ConfigError> {
        let value = self.typed(key, "true or false", Value::as_bool)?;
        Ok(value.unwrap_or(default && !self.is_null(key)))
    }

    pub(super) fn size(&self, key: &str, default: Option<usize>) -> Result<usize, ConfigError> {
        self.at_least(1, key, default)
    }

    pub(super) fn at_least(
        &self,
        least: i64,
        key: &str,
        default: Option<usize>,
    ) -> Result<usize, ConfigError> {
        let expected = format!("a whole number from {least} to {MAX_SIZE}");
        let read = |value: &Value| value.as_i64().filter(|n| (least..=MAX_SIZE).contains(n));
        let value = self.typed(key, &expected, read)?.map(|size| size as usize);
        value.or(default).ok_or_else(|| ConfigError::Missing { key: key.to_owned() })
    }

    pub(super) fn positive(&self, key: &str, default: Option<f64>) -> Result<f64, ConfigError> {
        let value = self.typed(key, "above 0", |value| value.as_f64().filter(|&n| n > 0.0))?;
        value.or(default).ok_or_else(|| ConfigError::Missing { key: key.to_owned() })
    }

    /// Refuses a setting unless it is absent or has one of the implemented values.
    pub(super) fn require(&self, key: &str, implemented: &[Value]) -> Result<(), ConfigError> {
        let Some(value) = self.get(key) else { return Ok(()) };
        let same = |other: &Value| {
            other == value || (other.is_number() && other.as_f64() == value.as_f64())
        };
        if implemented.iter().any(same) {
            return Ok(());
        }
        let fix =
            implemented.first().map_or("remove it".into(), |value| format!("set it to {value}"));
        Err(ConfigError::NotImplemented { key: key.to_owned(), value: value.to_string(), fix })
    }
}
