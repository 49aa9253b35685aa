//! `[model]`, `[data]`, `[train]` and `[trainer.NAME]`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use parity_schema::settings::{Arithmetic, Training};

use super::arm::FILE_KEYS;
use super::fields::Item;
use super::{Data, DataSource, Model, ModelSource, Train, Trainer};
use crate::exit::Result;

pub(super) const MAX_STEPS: usize = 10_000_000;
pub(super) const MAX_BATCH: usize = 1 << 20;
const MAX_SEQ_LEN: usize = 1 << 20;
const MAX_VOCAB: usize = 1 << 24;
const DEFAULT_TRAINER_SECONDS: f64 = 3600.0;

pub(super) const MODEL_KEYS: [&str; 4] = ["preset", "checkpoint", "config", "seed"];
pub(super) const DATA_KEYS: [&str; 7] =
    ["tokens", "text", "seed", "seq_len", "global_batch", "ignore_id", "vocab"];
pub(super) const TRAIN_KEYS: [&str; 10] = [
    "steps",
    "lr",
    "warmup_steps",
    "decay",
    "betas",
    "eps",
    "weight_decay",
    "clip_norm",
    "arithmetic",
    "load_balance_rate",
];
pub(super) const TRAINER_KEYS: [&str; 7] =
    ["command", "seed_command", "needs", "env", "cwd", "timeout", "platform"];

fn seed(item: Item) -> Result<u64> {
    Ok(item.integer(0..=i64::MAX)? as u64)
}

pub(super) fn model(item: Item, folder: &Path) -> Result<Model> {
    let fields = item.table(&MODEL_KEYS)?;
    let given = fields.at_most_one(&["preset", "checkpoint", "config"])?;
    let given = given
        .ok_or_else(|| item.refuse("[model] needs a `preset`, a `checkpoint` or a `config`"))?;
    let source = match given.key() {
        "preset" => ModelSource::Preset(given.string()?),
        "config" => ModelSource::Config(given.path(folder)?),
        _ => ModelSource::Checkpoint(given.path(folder)?),
    };
    Ok(Model { source, seed: fields.optional("seed", seed)?.unwrap_or(0), place: given.place() })
}

pub(super) fn data(item: Item, folder: &Path) -> Result<Data> {
    let fields = item.table(&DATA_KEYS)?;
    let given = fields.at_most_one(&["tokens", "text", "seed"])?;
    let source = match given {
        Some(given) if given.key() == "tokens" => DataSource::Tokens(given.path(folder)?),
        Some(given) if given.key() == "text" => DataSource::Text(given.path(folder)?),
        _ => DataSource::Stream { seed: given.map(seed).transpose()?.unwrap_or(0) },
    };
    Ok(Data {
        source,
        seq_len: fields.need("seq_len")?.count(MAX_SEQ_LEN)?,
        global_batch: fields.need("global_batch")?.count(MAX_BATCH)?,
        ignore_id: fields
            .optional("ignore_id", |it| it.integer(i32::MIN.into()..=u32::MAX.into()))?,
        vocab: fields.optional("vocab", |it| it.count(MAX_VOCAB))?,
        place: given.unwrap_or(item).place(),
    })
}

pub(super) fn train(item: Item) -> Result<Train> {
    let fields = item.table(&TRAIN_KEYS)?;
    let positive =
        |it: Item| it.number(|value| (1e-30..=1e6).contains(&value), "above 0, from 1e-30 to 1e6");
    let rate = |it: Item| it.number(|value| (0.0..=1e3).contains(&value), "from 0 to 1000");
    let betas = |it: Item| {
        let beta = |it: Item| {
            it.number(|value| (0.0..1.0).contains(&value), "from 0 up to, and not including, 1")
        };
        match it.list()?[..] {
            [first, second] => Ok([beta(first)?, beta(second)?]),
            _ => Err(it.must_be("two numbers, as in [0.9, 0.95]")),
        }
    };
    let mut settings = Training::new(0, 0, fields.need("steps")?.count(MAX_STEPS)?, f64::NAN);
    fields.update("lr", &mut settings.lr, positive)?;
    fields.update("warmup_steps", &mut settings.warmup_steps, |it| {
        Ok(it.integer(0..=MAX_STEPS as i64)? as usize)
    })?;
    fields.update("decay", &mut settings.decay, Item::parsed)?;
    fields.update("betas", &mut settings.betas, betas)?;
    fields.update("eps", &mut settings.eps, positive)?;
    fields.update("weight_decay", &mut settings.weight_decay, rate)?;
    fields.update("clip_norm", &mut settings.clip_norm, |it| {
        it.number(|value| value > 0.0, "above 0; inf turns clipping off")
    })?;
    fields.update("load_balance_rate", &mut settings.load_balance_rate, rate)?;
    Ok(Train {
        settings,
        is_exact: fields.optional("arithmetic", Item::parsed)? == Some(Arithmetic::Exact),
    })
}

pub(super) fn trainers(item: Item) -> Result<BTreeMap<String, Trainer>> {
    item.entries()?.into_iter().map(|entry| Ok((entry.key().to_owned(), trainer(entry)?))).collect()
}

fn trainer(item: Item) -> Result<Trainer> {
    let fields = item.table(&[&TRAINER_KEYS[..], &FILE_KEYS].concat())?;
    let command = |it: Item| {
        let words = it.strings().ok().filter(|words| !words.is_empty());
        words.ok_or_else(|| {
            it.must_be("a list of strings, as in [\"python\", \"train.py\"]; no shell reads it")
        })
    };
    let variable = |it: Item| match it.key().is_empty() || it.key().contains(['=', '\0']) {
        true => Err(it.refuse("this cannot be the name of an environment variable")),
        false => Ok((it.key().to_owned(), it.string()?)),
    };
    let seconds = |it: Item| {
        it.number(|value| value > 0.0 && value <= 1e7, "of seconds, above 0 and up to 1e7")
    };
    let files = FILE_KEYS.into_iter().filter_map(|key| Some((key, fields.get(key)?)));
    Ok(Trainer {
        command: command(fields.need("command")?)?,
        seed_command: fields.optional("seed_command", command)?,
        needs: fields
            .optional("needs", |it| it.list()?.into_iter().map(command).collect())?
            .unwrap_or_default(),
        env: fields
            .optional("env", |it| it.entries()?.into_iter().map(variable).collect())?
            .unwrap_or_default(),
        cwd: fields.optional("cwd", Item::string)?,
        timeout: Duration::from_secs_f64(
            fields.optional("timeout", seconds)?.unwrap_or(DEFAULT_TRAINER_SECONDS),
        ),
        platform: fields.optional("platform", Item::string)?,
        files: files.map(|(key, it)| Ok((key, it.string()?))).collect::<Result<_>>()?,
        place: fields.need("command")?.place(),
    })
}
