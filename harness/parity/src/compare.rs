//! `parity compare`: commands in, a scenario of attached trainers out.

use std::io::Write;
use std::path::{Path, PathBuf};

use parity_schema::result::Check;
use toml::{Table, Value};

use crate::arms::{DEFAULT_ATTACHED_STEPS, escape_placeholders};
use crate::{Error, Result, Scenario, Suite, shell_line};

/// A shell would act on these. Here they would reach the script as arguments.
const SHELL_OPERATORS: [&str; 9] = ["|", "||", "&&", ";", "&", ">", ">>", "<", "2>&1"];

/// PyTorch training commands that should compute the same thing. Start from [`Comparison::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// The baseline's, and then each candidate's. Each is split as a shell splits words, and its
    /// leading `NAME=VALUE` words are its environment.
    pub commands: Vec<String>,
    /// Each command is stopped after this many.
    pub steps: usize,
    /// As a pair's `expect`: a word, or `KEY=VALUE` parts with commas between them.
    pub expect: Option<String>,
    /// Checks that must run.
    pub require: Vec<Check>,
    /// How long one run of a command may take, where not as long as any trainer's.
    pub timeout_seconds: Option<u64>,
    /// The keys of a `[trainer]` that are set, such as `keep_dropout` and `share_weights`.
    pub switches: Vec<&'static str>,
}

impl Comparison {
    /// The `steps` of [`Comparison::new`].
    pub const DEFAULT_STEPS: usize = DEFAULT_ATTACHED_STEPS;

    /// With every control on.
    pub fn new(commands: Vec<String>) -> Self {
        Self {
            commands,
            steps: Self::DEFAULT_STEPS,
            expect: None,
            require: Vec::new(),
            timeout_seconds: None,
            switches: Vec::new(),
        }
    }

    /// Its pairs, whose commands run in the current folder.
    pub fn suite(&self) -> Result<Suite> {
        let mut suite = Suite::from(Scenario::parse(&self.scenario(None)?, Path::new("compare"))?);
        suite.generated_by = Some(self.arguments());
        Ok(suite)
    }

    /// Writes it as a scenario. A file that is there already is left alone.
    pub fn save(&self, path: &Path) -> Result<()> {
        let folder =
            path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder).map_err(Error::writing(folder))?;
        let text = self.scenario(way_back(folder)?.as_deref())?;
        if std::fs::read(path).is_ok_and(|saved| saved == text.as_bytes()) {
            return Ok(());
        }
        if path.symlink_metadata().is_ok() {
            let path = path.display();
            return Err(Error::BadInput(format!("{path} exists already; --save another name")));
        }
        let written =
            std::fs::File::create_new(path).and_then(|mut it| it.write_all(text.as_bytes()));
        written.map_err(Error::writing(path))
    }

    /// The binary's arguments that ask for it.
    fn arguments(&self) -> Vec<String> {
        let mut words = vec!["compare".to_owned()];
        words.extend_from_slice(&self.commands);
        let mut flag = |name: &str, value: String| words.extend([name.to_owned(), value]);
        if self.steps != Self::DEFAULT_STEPS {
            flag("--steps", self.steps.to_string());
        }
        self.expect.iter().for_each(|expect| flag("--expect", expect.clone()));
        self.require.iter().for_each(|check| flag("--require", check.to_string()));
        self.timeout_seconds.iter().for_each(|seconds| flag("--timeout", seconds.to_string()));
        words.extend(self.switches.iter().map(|key| format!("--{}", key.replace('_', "-"))));
        words
    }

    fn scenario(&self, cwd: Option<&Path>) -> Result<String> {
        if self.commands.len() < 2 {
            return Err(Error::bad_input("give two commands or more, each in quotes"));
        }
        let mut trainers = Table::new();
        let mut arms = Vec::new();
        for command in &self.commands {
            let (name, mut trainer) = trainer(command)?;
            trainer.extend(self.switches.iter().map(|&key| (key.to_owned(), true.into())));
            trainer.extend(self.timeout_seconds.map(|it| ("timeout".into(), (it as i64).into())));
            trainer.extend(cwd.map(|cwd| ("cwd".into(), as_text(&cwd.to_string_lossy()))));
            trainers.insert(name.clone(), trainer.into());
            arms.push(Value::from(Table::from_iter([("trainer".to_owned(), name.into())])));
        }
        let mut pair = Table::new();
        pair.insert("baseline".into(), arms.remove(0));
        pair.insert("candidate".into(), arms.into());
        if self.commands.len() == 2 {
            pair.insert("name".into(), "baseline vs candidate".into());
        }
        if let Some(expect) = &self.expect {
            pair.insert("expect".into(), expectation(expect)?);
        }
        if !self.require.is_empty() {
            pair.insert(
                "require".into(),
                Vec::from_iter(self.require.iter().map(Check::to_string)).into(),
            );
        }
        let train = Table::from_iter([("steps".to_owned(), Value::from(self.steps as i64))]);
        let parts: [(&str, Value); 3] =
            [("train", train.into()), ("trainer", trainers.into()), ("pair", vec![pair].into())];
        let written = parts.map(|(key, it)| Table::from_iter([(key.to_owned(), it)]).to_string());
        Ok(written.join("\n"))
    }
}

/// A trainer's strings are templates, and a user's braces are not placeholders.
fn as_text(text: &str) -> Value {
    escape_placeholders(text).into()
}

/// The `[trainer]` of one command, and its name.
fn trainer(command: &str) -> Result<(String, Table)> {
    let refuse = |problem: &str| Error::BadInput(format!("the command `{command}` {problem}"));
    let words = shlex::split(command).ok_or_else(|| refuse("ends inside a quote; close it"))?;
    let variables: Vec<(&str, &str)> = words.iter().map_while(|word| assignment(word)).collect();
    let program = &words[variables.len()..];
    if program.is_empty() {
        return Err(refuse("names no program; write one such as \"python train.py\""));
    }
    if let Some(operator) = program.iter().find(|word| SHELL_OPERATORS.contains(&word.as_str()))
        && command.split_whitespace().any(|bare| bare == operator)
    {
        let problem = format!(
            "has `{operator}`, and no shell runs it; put it in a script, or after `bash -c`"
        );
        return Err(refuse(&problem));
    }
    let mut table = Table::new();
    table.insert("attach".into(), true.into());
    table.insert("command".into(), Vec::from_iter(program.iter().map(|it| as_text(it))).into());
    if !variables.is_empty() {
        let env = variables.iter().map(|&(name, value)| (name.to_owned(), as_text(value)));
        table.insert("env".into(), Table::from_iter(env).into());
    }
    let spell = |(name, value): &(&str, &str)| format!("{name}={} ", shell_line([value]));
    Ok((variables.iter().map(spell).collect::<String>() + &shell_line(program), table))
}

fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}

fn expectation(text: &str) -> Result<Value> {
    let refuse = || {
        Error::BadInput(format!(
            "--expect {text}: give auto, bitwise, noise, diverge, diverge=CHECK, or a tolerance \
             such as atol=1e-3,rtol=0"
        ))
    };
    if ["auto", "bitwise", "noise", "diverge"].contains(&text) {
        return Ok(text.into());
    }
    let mut table = Table::new();
    for part in text.split(',') {
        let (key, value) = part.trim().split_once('=').ok_or_else(refuse)?;
        let value = match key {
            "atol" | "rtol" => value.parse::<f64>().map_err(|_| refuse())?.into(),
            "diverge" => value.parse::<Check>().map_err(|_| refuse())?.to_string().into(),
            _ => return Err(refuse()),
        };
        table.insert(key.to_owned(), value);
    }
    Ok(table.into())
}

/// The path from `folder` to the current one, unless they are the same.
fn way_back(folder: &Path) -> Result<Option<PathBuf>> {
    let real = |path: &Path| path.canonicalize().map_err(Error::writing(path));
    let here = real(Path::new("."))?;
    Ok(match real(folder)?.strip_prefix(&here) {
        Ok(below) if below.as_os_str().is_empty() => None,
        Ok(below) => Some(below.iter().map(|_| "..").collect()),
        Err(_) => Some(here),
    })
}
