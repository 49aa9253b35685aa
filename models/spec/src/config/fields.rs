//! Typed access to a JSON object, with errors that name the key.

use serde_json::{Map, Value};

use super::error::ConfigError;

/// Keeps every product of three sizes within 64 bits.
const MAX_SIZE: i64 = 1 << 20;

pub(crate) struct Fields<'a>(&'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub(crate) fn of(value: &'a Value, name: &str) -> Result<Self, ConfigError> {
        value
            .as_object()
            .map(Self)
            .ok_or_else(|| ConfigError::NotAnObject { name: name.to_owned() })
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.0.keys().map(String::as_str)
    }

    /// A null counts as absent.
    pub(crate) fn get(&self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn is_null(&self, key: &str) -> bool {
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

    pub(crate) fn text(&self, key: &str) -> Result<Option<&'a str>, ConfigError> {
        self.typed(key, "a string", Value::as_str)
    }

    pub(crate) fn integer(&self, key: &str) -> Result<Option<i64>, ConfigError> {
        self.typed(key, "a whole number", Value::as_i64)
    }

    pub(crate) fn number(&self, key: &str) -> Result<Option<f64>, ConfigError> {
        self.typed(key, "a number", Value::as_f64)
    }

    /// `read` gives `None` for an item that is not one of those `expected`.
    pub(crate) fn list<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, ConfigError> {
        let expected = format!("a list of {expected}");
        self.typed(key, &expected, |value| value.as_array()?.iter().map(&read).collect())
    }

    /// As in Python, a null is false.
    pub(crate) fn flag(&self, key: &str, default: bool) -> Result<bool, ConfigError> {
        let value = self.typed(key, "true or false", Value::as_bool)?;
        Ok(value.unwrap_or(default && !self.is_null(key)))
    }

    pub(crate) fn size(&self, key: &str, default: Option<usize>) -> Result<usize, ConfigError> {
        self.at_least(1, key, default)
    }

    /// `None` for a null, which unlike an absent key does not take the default.
    pub(crate) fn nullable_size(
        &self,
        key: &str,
        default: Option<usize>,
    ) -> Result<Option<usize>, ConfigError> {
        match self.get(key) {
            Some(_) => self.size(key, None).map(Some),
            None => Ok(default.filter(|_| !self.is_null(key))),
        }
    }

    pub(crate) fn at_least(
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

    pub(crate) fn positive(&self, key: &str, default: Option<f64>) -> Result<f64, ConfigError> {
        let value = self.typed(key, "above 0", |value| value.as_f64().filter(|&n| n > 0.0))?;
        value.or(default).ok_or_else(|| ConfigError::Missing { key: key.to_owned() })
    }

    /// Refuses a setting unless it is absent or has one of the implemented values.
    pub(crate) fn require(&self, key: &str, implemented: &[Value]) -> Result<(), ConfigError> {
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
