//! From text to a [`ScenarioFile`], with serde's complaints put in a scenario's own words.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Value, json};
use serde_path_to_error::Segment;

use super::file::ScenarioFile;
use super::location::Source;
use crate::Result;

/// How serde's complaint about a key that is not there begins.
pub(super) const MISSING_FIELD: &str = "missing field ";
/// toml hands over spans and dates as tables, under keys that begin with this.
const TOML_KEY_PREFIX: &str = "$__";

pub(super) fn parse(source: &Source) -> Result<ScenarioFile> {
    let start = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
    let document = toml::Deserializer::parse(source.text).map_err(|error| {
        source.refuse(start(&error), format!("this is not valid TOML: {}", error.message()))
    })?;
    serde_path_to_error::deserialize(document).map_err(|error| {
        let key = error.path().iter().rev().find_map(written_key).unwrap_or("the scenario");
        source.refuse(start(error.inner()), reword(key, error.inner().message()))
    })
}

fn written_key(segment: &Segment) -> Option<&str> {
    match segment {
        Segment::Map { key } if !key.starts_with(TOML_KEY_PREFIX) => Some(key),
        _ => None,
    }
}

/// `message` is serde's, about the value of `key`.
fn reword(key: &str, message: &str) -> String {
    if let Some(missing) = message.strip_prefix(MISSING_FIELD) {
        return format!("`{key}` needs the key {missing}; add it");
    }
    // Any other message is a parser's of our own, and may quote the user's text.
    let is_serdes = message.starts_with("invalid ") || message.starts_with("unknown ");
    let parts = if is_serdes { message.rsplit_once(", expected ") } else { None };
    let Some((found, expected)) = parts else {
        return format!("`{key}`: {message}");
    };
    let known = || expected.split('`').skip(1).step_by(2).collect::<Vec<_>>();
    if let Some(unknown) = found.strip_prefix("unknown field ") {
        let name = unknown.trim_matches('`');
        if name.starts_with(TOML_KEY_PREFIX) {
            return format!("`{key}` must be a table");
        }
        let advice = match parity_spec::closest(name, known()) {
            Some(guess) => format!("did you mean `{guess}`?"),
            None => format!("the keys here are {}", known().join(", ")),
        };
        return format!("unknown key {unknown}; {advice}");
    }
    if found.starts_with("unknown variant ") {
        return format!("`{key}` must be one of: \"{}\"", known().join("\", \""));
    }
    let due = match expected {
        "a sequence" if key == "pair" => "written [[pair]], with double brackets",
        "a sequence" => "a list in brackets",
        "a map" => "a table",
        "a boolean" => "true or false",
        ours => ours,
    };
    format!("`{key}` must be {due}")
}

/// The JSON Schema of scenario files, for editors.
pub fn scenario_schema() -> Value {
    let mut settings = SchemaSettings::draft07().with_transform(RecursiveTransform(remove_null));
    settings.inline_subschemas = true;
    settings.into_generator().into_root_schema_for::<ScenarioFile>().to_value()
}

/// schemars lets an optional key be null, which TOML cannot write.
fn remove_null(schema: &mut Schema) {
    for (keyword, null) in
        [("type", json!("null")), ("enum", Value::Null), ("anyOf", json!({ "type": "null" }))]
    {
        if let Some(Value::Array(choices)) = schema.get_mut(keyword) {
            choices.retain(|choice| *choice != null);
        }
    }
    if let Some(kind) = schema.get_mut("type")
        && let Some([only]) = kind.as_array().map(Vec::as_slice)
    {
        *kind = only.clone();
    }
}
