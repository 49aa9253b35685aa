//! What a trainer is told: one table, which fills `{placeholders}` and is written as `{settings}`.

use std::net::TcpListener;
use std::path::Path;

use parity_schema::arm::Precision;
use parity_schema::settings::Training;
use serde_json::{Map, Value, json};

use crate::args::PlanArgs;
use crate::plan::Study;
use crate::scenario::{Arm, DataSource};

const BUILT_IN: [&str; 20] = [
    "out",
    "checkpoint",
    "tokens",
    "settings",
    "src",
    "port",
    "steps",
    "seq_len",
    "global_batch",
    "local_batch",
    "layout",
    "ranks",
    "ddp",
    "fsdp",
    "tp",
    "cp",
    "pp",
    "ep",
    "precision",
    "torch_dtype",
];

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}

/// Whether `--set` may give this name a value.
pub(crate) fn check_placeholder_name(name: &str) -> Result<(), String> {
    match name {
        _ if BUILT_IN.contains(&name) => {
            Err(format!("parity fills {{{name}}} itself; choose another name"))
        }
        _ if is_name(name) => Ok(()),
        _ => Err("NAME fills a trainer's {NAME}, and has only letters, digits, `_` and `-`".into()),
    }
}

/// The paths and the port of one command.
pub(super) struct Handover(Value);

impl Handover {
    /// For a preview: each is left as its placeholder.
    pub(super) fn unfilled(study: &Study) -> Self {
        let scenario = &study.scenario;
        let has_seed = scenario.model.is_some() || scenario.seeder().is_some();
        let has_tokens = scenario.data.as_ref().is_some_and(|data| {
            has_seed || data.vocab.is_some() || !matches!(data.source, DataSource::Stream { .. })
        });
        Self(json!({
            "out": "{out}", "settings": "{settings}", "src": "{src}", "port": "{port}",
            "checkpoint": has_seed.then_some("{checkpoint}"), "tokens": has_tokens.then_some("{tokens}"),
        }))
    }

    pub(super) fn at(
        folder: &Path,
        src: &Path,
        checkpoint: Option<&Path>,
        tokens: Option<&Path>,
    ) -> Result<Self, String> {
        let free = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        let port = free.map_err(|error| format!("cannot find a free port: {error}"))?.port();
        let text = |path: &Path| path.display().to_string();
        Ok(Self(json!({
            "out": text(&folder.join("out")), "settings": text(&folder.join("settings.json")), "src": text(src),
            "port": port, "checkpoint": checkpoint.map(text), "tokens": tokens.map(text),
        })))
    }
}

pub(super) struct Values {
    settings: Map<String, Value>,
}

impl Values {
    pub(super) fn new(
        study: &Study,
        arm: &Arm,
        steps: Option<usize>,
        args: &PlanArgs,
        handover: &Handover,
    ) -> Self {
        let (data, train, layout) =
            (study.scenario.data.as_ref(), study.scenario.train.as_ref(), arm.strategy.layout);
        let mut probes: Vec<usize> =
            (1..=3).filter(|&step| steps.is_none_or(|last| step < last)).collect();
        probes.extend(steps);
        let rest = json!({
            "format": parity_schema::FORMAT,
            "steps": steps,
            "schedule_steps": train.map(|train| train.settings.steps),
            "probe_steps": probes,
            "seq_len": data.map(|data| data.seq_len),
            "global_batch": data.map(|data| data.global_batch),
            "local_batch": data.map(|data| data.global_batch / layout.data_parallel()),
            "ignore_id": data.and_then(|data| data.ignore_id),
            "ranks": layout.ranks(),
            "ddp": layout.ddp, "fsdp": layout.fsdp, "tp": layout.tp, "cp": layout.cp, "pp": layout.pp, "ep": layout.ep,
            "torch_dtype": match arm.strategy.precision {
                Precision::Bf16 => "bfloat16",
                Precision::Fp32 => "float32",
                Precision::Fp64 => "float64",
            },
            "resume": arm.resume,
            "set": args.set.iter().cloned().collect::<std::collections::BTreeMap<_, _>>(),
        });
        let training =
            train.map_or_else(|| Training::new(0, 0, 0, f64::NAN), |train| train.settings.clone());
        let parts = [json!(training), json!(arm.strategy), rest, handover.0.clone()];
        let mut settings: Map<_, _> = parts
            .iter()
            .filter_map(Value::as_object)
            .flatten()
            .map(|(k, v)| (k.clone(), v.clone()))
            .collect();
        settings.shift_remove("pieces");
        Self { settings }
    }

    pub(super) fn write_settings(&self, handover: &Handover) -> Result<(), String> {
        let path = handover.0["settings"].as_str().unwrap_or_default();
        std::fs::write(path, format!("{:#}\n", json!(self.settings)))
            .map_err(|error| format!("cannot write {path}: {error}"))
    }

    /// `{{name}}` gives `{name}`. Other braces, and a shell's `${name}`, stay as they are.
    pub(super) fn fill(&self, template: &str) -> Result<String, String> {
        let (mut filled, mut rest) = (String::new(), template);
        while let Some((before, after)) = rest.split_once('{') {
            filled += before;
            let named =
                |text: &'_ str, end: &str| text.find(end).filter(|&at| is_name(&text[..at]));
            if let Some(at) = after.strip_prefix('{').and_then(|inner| named(inner, "}}")) {
                filled += &after[..at + 2];
                rest = &after[at + 3..];
            } else if let Some(at) = named(after, "}").filter(|_| !before.ends_with('$')) {
                filled += &self.value(&after[..at])?;
                rest = &after[at + 1..];
            } else {
                filled.push('{');
                rest = after;
            }
        }
        Ok(filled + rest)
    }

    fn value(&self, name: &str) -> Result<String, String> {
        match self.settings["set"]
            .get(name)
            .or(self.settings.get(name).filter(|it| !it.is_object()))
        {
            Some(Value::Null) => {
                Err(format!("{{{name}}} has no value: give it in [model], [data] or [train]"))
            }
            Some(Value::String(text)) => Ok(text.clone()),
            Some(value) => Ok(value.to_string()),
            None => {
                let guess = parity_spec::closest(name, self.settings.keys().map(String::as_str));
                let guess = guess.map_or_else(String::new, |guess| {
                    format!("did you mean {{{guess}}}? If not, ")
                });
                Err(format!(
                    "{{{name}}} is not a placeholder; {guess}give it a value with `--set {name}=VALUE`"
                ))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_placeholders_are_filled_and_only_once() {
        let settings = json!({"tp": 2, "tokens": null, "set": {"base": "{tp}"}});
        let values = Values { settings: settings.as_object().unwrap().clone() };
        let filled = values.fill("--tp={tp} {base} {{tp}} ${HOME} {'a': {tp}} {").unwrap();
        assert_eq!(filled, "--tp=2 {tp} {tp} ${HOME} {'a': 2} {");
        assert!(values.fill("{token}").unwrap_err().contains("did you mean {tokens}"));
        assert!(values.fill("{tokens}").unwrap_err().contains("has no value"));
    }
}
