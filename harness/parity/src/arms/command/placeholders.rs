//! What a trainer is told: one table, which fills `{placeholders}` and is written as `{settings}`.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::path::Path;

use parity_schema::arm::Precision;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::scenario::{Arm, Data, DataSource, Train};
use crate::{Error, Result, Scenario};

/// The placeholders that no user's may hide.
const RESERVED: [&str; 20] = [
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
/// Beside its last step, a trainer keeps the tensors of this many first ones. They show two updates,
/// of which the second has moments to go wrong.
const EARLY_PROBES: usize = 3;
/// Below torchrun's default too.
const PORTS: Range<u16> = 15_000..29_000;
const PORT_ATTEMPTS: u32 = 100;

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}

/// Fails unless [`Options::set`](crate::Options::set) may give this name a value.
pub fn check_placeholder_name(name: &str) -> Result<()> {
    if RESERVED.contains(&name) {
        return Err(Error::BadInput(format!(
            "parity fills {{{name}}} itself; choose another name"
        )));
    }
    if !is_name(name) {
        return Err(Error::bad_input(
            "NAME fills a trainer's {NAME}, and has only letters, digits, `_` and `-`",
        ));
    }
    Ok(())
}

/// The paths and the port of one command.
#[derive(Serialize)]
pub(super) struct Handover {
    out: String,
    settings: String,
    src: String,
    port: Value,
    checkpoint: Option<String>,
    tokens: Option<String>,
    /// Whether the trainer is to keep the tensors of every step, and not only of a few.
    pub(super) probes_every_step: bool,
}

/// One from below those that the system gives to outgoing connections, any of which could take it
/// before the command does.
fn free_port() -> Result<u16> {
    let random = RandomState::new();
    let port = |attempt: u32| PORTS.start + (random.hash_one(attempt) % PORTS.len() as u64) as u16;
    let is_free = |&port: &u16| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    (0..PORT_ATTEMPTS).map(port).find(is_free).ok_or_else(|| {
        Error::Machine(format!("cannot find a free port from {} to {}", PORTS.start, PORTS.end))
    })
}

impl Handover {
    pub(super) fn new(
        folder: &Path,
        src: &Path,
        checkpoint: Option<&Path>,
        tokens: Option<&Path>,
    ) -> Result<Self> {
        let text = |path: &Path| path.display().to_string();
        Ok(Self {
            out: text(&folder.join("out")),
            settings: text(&folder.join("settings.json")),
            src: text(src),
            port: free_port()?.into(),
            checkpoint: checkpoint.map(text),
            tokens: tokens.map(text),
            probes_every_step: false,
        })
    }

    /// For a preview: each that a run would have is left as its placeholder.
    pub(super) fn unfilled(scenario: &Scenario) -> Self {
        let has_seed = scenario.model.is_some() || scenario.seeding_arm().is_some();
        let can_make_tokens = |data: &Data| match data.source {
            DataSource::Stream { .. } => has_seed || data.vocab.is_some(),
            DataSource::Tokens(_) | DataSource::Text(_) => true,
        };
        let has_tokens = scenario.data.as_ref().is_some_and(can_make_tokens);
        Self {
            out: "{out}".into(),
            settings: "{settings}".into(),
            src: "{src}".into(),
            port: "{port}".into(),
            checkpoint: has_seed.then(|| "{checkpoint}".into()),
            tokens: has_tokens.then(|| "{tokens}".into()),
            probes_every_step: false,
        }
    }
}

pub(super) struct Placeholders {
    settings: Map<String, Value>,
}

impl Placeholders {
    pub(super) fn new(
        scenario: &Scenario,
        arm: &Arm,
        steps: Option<usize>,
        set: &[(String, String)],
        handover: &Handover,
    ) -> Self {
        let data = scenario.data.as_ref();
        let train = scenario.train.as_ref();
        let layout = arm.strategy.layout;
        let first = steps.filter(|_| handover.probes_every_step).unwrap_or(EARLY_PROBES);
        let early = (1..=first).filter(|&step| steps.is_none_or(|last| step < last));
        let run = json!({
            "format": parity_schema::FORMAT,
            "steps": steps,
            "schedule_steps": train.map(Train::steps),
            "probe_steps": early.chain(steps).collect::<Vec<_>>(),
            "seq_len": data.map(|data| data.seq_len),
            "global_batch": data.map(|data| data.global_batch),
            "local_batch": data.map(|data| data.global_batch / layout.data_parallel()),
            "ignore_id": data.and_then(|data| data.ignore_id),
            "ranks": layout.ranks(),
            "ddp": layout.ddp,
            "fsdp": layout.fsdp,
            "tp": layout.tp,
            "cp": layout.cp,
            "pp": layout.pp,
            "ep": layout.ep,
            "zero": arm.zero,
            "torch_dtype": match arm.strategy.precision {
                Precision::Bf16 => "bfloat16",
                Precision::Fp16 => "float16",
                Precision::Fp32 => "float32",
                Precision::Fp64 => "float64",
            },
            "resume": arm.resume,
            "set": set.iter().cloned().collect::<BTreeMap<_, _>>(),
        });
        let training = train.unwrap_or(&Train::unstated()).to_json();

        // A later part's value takes the place of an earlier one's.
        let mut settings = Map::new();
        for part in [training, json!(scenario.recipe()), json!(arm.strategy), run, json!(handover)]
        {
            if let Value::Object(fields) = part {
                settings.extend(fields);
            }
        }
        settings.shift_remove("pieces");
        Self { settings }
    }

    /// Tells the recorder in a trainer what this run is for. Its files go to `record`.
    pub(super) fn give_orders(&mut self, orders: Value, record: &Path) {
        self.settings.insert("orders".into(), orders);
        self.settings.insert("out".into(), json!(record.to_string_lossy()));
    }

    /// Writes the whole table to the path that it gives as `settings`.
    pub(super) fn write_settings(&self) -> Result<()> {
        let path = Path::new(self.settings["settings"].as_str().unwrap_or_default());
        std::fs::write(path, format!("{:#}\n", json!(self.settings))).map_err(Error::writing(path))
    }

    pub(super) fn fill_each(&self, templates: &[String]) -> Result<Vec<String>> {
        templates.iter().map(|template| self.fill(template)).collect()
    }

    /// `{{name}}` gives `{name}`. Other braces, and a shell's `${name}`, stay as they are.
    pub(super) fn fill(&self, template: &str) -> Result<String> {
        let mut filled = String::new();
        let mut rest = template;
        while let Some((before, after)) = rest.split_once('{') {
            filled += before;
            if let Some((name, after)) = after.strip_prefix('{').and_then(|it| name_until(it, "}}"))
            {
                filled += &format!("{{{name}}}");
                rest = after;
            } else if let Some((name, after)) = name_until(after, "}")
                && !before.ends_with('$')
            {
                filled += &self.value(name)?;
                rest = after;
            } else {
                filled.push('{');
                rest = after;
            }
        }
        Ok(filled + rest)
    }

    fn value(&self, name: &str) -> Result<String> {
        let own = self.settings.get(name).filter(|value| !value.is_object());
        match self.settings["set"].get(name).or(own) {
            Some(Value::String(text)) => Ok(text.clone()),
            Some(Value::Null) => Err(Error::BadInput(format!(
                "{{{name}}} has no value: give it in [model], [data] or [train]"
            ))),
            Some(value) => Ok(value.to_string()),
            None => {
                let guess = parity_spec::closest(name, self.settings.keys().map(String::as_str));
                let guess = guess.map(|guess| format!("did you mean {{{guess}}}? If not, "));
                Err(Error::BadInput(format!(
                    "{{{name}}} is not a placeholder; {}give it a value with `--set {name}=VALUE`",
                    guess.unwrap_or_default()
                )))
            }
        }
    }
}

/// The template that is filled in as `text` itself.
pub(crate) fn escape_placeholders(text: &str) -> String {
    let mut escaped = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('{') {
        escaped += before;
        rest = match name_until(after, "}") {
            Some((name, after)) => {
                escaped += &format!("{{{{{name}}}}}");
                after
            }
            None => {
                escaped.push('{');
                after
            }
        };
    }
    escaped + rest
}

/// The name that `text` starts with, if `end` follows it, and what comes after that.
fn name_until<'a>(text: &'a str, end: &str) -> Option<(&'a str, &'a str)> {
    text.split_once(end).filter(|(name, _)| is_name(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_placeholders_are_filled_and_only_once() {
        let settings = json!({"tp": 2, "tokens": null, "set": {"base": "{tp}"}});
        let values = Placeholders { settings: settings.as_object().unwrap().clone() };
        let filled = values.fill("--tp={tp} {base} {{tp}} ${HOME} {'a': {tp}} {").unwrap();
        assert_eq!(filled, "--tp=2 {tp} {tp} ${HOME} {'a': 2} {");
        for text in ["{tp}", "{{tp}}", "${HOME} {'a': {tp}} {", "{{{a}} {}"] {
            assert_eq!(values.fill(&escape_placeholders(text)).unwrap(), text);
        }
        let refusal = |template| values.fill(template).unwrap_err().to_string();
        assert!(refusal("{token}").contains("did you mean {tokens}"));
        assert!(refusal("{tokens}").contains("has no value"));
    }
}
