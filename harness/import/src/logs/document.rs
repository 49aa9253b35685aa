//! Files that are one JSON value: Megatron goldens, `trainer_state.json`, and `parity`'s own.

use std::collections::BTreeSet;
use std::io::Read;

use parity_schema::words::counted;

use super::collector::{self, Collector, Reading};
use super::error::{Problem, excerpt};
use super::json::{self, Item, JsonError};
use super::limits;
use super::names::{self, FieldRole, RUN_SEPARATOR};
use super::number::{self, Decimal};
use super::row::Row;

pub(super) fn read(input: impl Read, log: &mut Collector) -> Result<&'static str, Problem> {
    let mut file = Vec::new();
    input.take(limits::JSON_BYTES as u64 + 1).read_to_end(&mut file)?;
    if file.len() > limits::JSON_BYTES {
        return Err(Problem::over_limit(format!(
            "the JSON is larger than the limit of {} MiB; write it as JSON Lines, which is streamed",
            limits::JSON_BYTES >> 20
        )));
    }
    let root = checked(&file)?;
    if root.starts_with(b"[") {
        return records(&file, json::items(root).map(|(_, record)| record), log).map(|()| "JSON");
    }
    if let Some(history) = json::member(root, "log_history") {
        records(&file, json::items(history).map(|(_, record)| record), log)?;
        return Ok("Hugging Face trainer state");
    }
    if let Some(format) = json::member(root, "format").and_then(number::parse_digits)
        && ["pairs", "arm"].iter().any(|key| json::member(root, key).is_some())
    {
        return own_output(root, format, log);
    }
    let metrics: Vec<Item<'_>> = json::items(root)
        .filter(|(_, metric)| metric.starts_with(b"{") && json::member(metric, "values").is_some())
        .collect();
    if !metrics.is_empty() {
        return megatron_golden(&metrics, log).map(|()| "Megatron golden");
    }
    let mut record_lists = json::items(root).filter(|(_, value)| {
        value.starts_with(b"[")
            && json::items(value).next().is_some_and(|(_, first)| first.starts_with(b"{"))
    });
    match (record_lists.next(), record_lists.next()) {
        (Some((_, list)), None) => {
            records(&file, json::items(list).map(|(_, record)| record), log)?
        }
        _ if json::items(root).any(|(_, value)| value.starts_with(b"[")) => {
            parallel_lists(root, "", log)?
        }
        _ => records(&file, [root].into_iter(), log)?,
    }
    Ok("JSON")
}

/// The file's one value.
fn checked(file: &[u8]) -> Result<&[u8], Problem> {
    let text = json::without_comments(file);
    let error = match json::value_end(text, 0) {
        Ok(end) if json::without_comments(&text[end..]).is_empty() => return Ok(&text[..end]),
        Ok(end) => JsonError::Syntax(end),
        Err(error) => error,
    };
    let line = match error {
        JsonError::Syntax(at) => 1 + line_ends(&file[..file.len() - text.len() + at]),
        JsonError::Cut => 1 + line_ends(file.trim_ascii_end()),
        JsonError::TooDeep => 0,
    };
    Err(error.problem(text).at(line))
}

fn line_ends(text: &[u8]) -> u32 {
    memchr::memchr_iter(b'\n', text).count() as u32
}

/// Objects, or the `[wall time, step, value]` of a TensorBoard export. Each is a part of `file`.
fn records<'a>(
    file: &[u8],
    all: impl Iterator<Item = &'a [u8]>,
    log: &mut Collector,
) -> Result<(), Problem> {
    let mut row = Row::default();
    let mut path = Vec::new();
    let mut line = 1;
    let mut counted_to = 0;
    for record in all {
        let offset = record.as_ptr().addr() - file.as_ptr().addr();
        line += line_ends(&file[counted_to..offset]);
        counted_to = offset;
        if record.starts_with(b"{") {
            for (key, value) in json::items(record) {
                json::add_member(key, value, &mut path, &mut row, log)?;
            }
        } else if json::items(record).count() == 3 {
            for (key, (_, value)) in ["Wall time", "Step", "Value"].iter().zip(json::items(record))
            {
                json::add_member(key.as_bytes(), value, &mut path, &mut row, log)?;
            }
        }
        row.finish(line, log)?;
    }
    Ok(())
}

fn own_output(root: &[u8], format: i64, log: &mut Collector) -> Result<&'static str, Problem> {
    if format > i64::from(parity_schema::FORMAT) {
        let message = format!("has format {format}, from a newer parity; upgrade to read it");
        return Err(Problem::malformed(message));
    }
    log.exact = true;
    let Some(pairs) = json::member(root, "pairs") else {
        return parallel_lists(root, "", log).map(|()| "parity golden");
    };
    for (_, pair) in json::items(pairs) {
        let string = |key: &str| {
            json::member(pair, key)
                .and_then(|value| serde_json::from_slice::<String>(value).ok())
                .unwrap_or_default()
        };
        for side in ["baseline", "candidate"] {
            let prefix = format!("{}/{}/{side}{RUN_SEPARATOR}", string("scenario"), string("name"));
            parallel_lists(json::member(pair, side).unwrap_or_default(), &prefix, log)?;
        }
    }
    Ok("parity result")
}

/// `{"steps": [...], "loss": [...]}`. Each name gets `prefix`.
fn parallel_lists(object: &[u8], prefix: &str, log: &mut Collector) -> Result<(), Problem> {
    let lists = || json::items(object).filter(|(_, value)| value.starts_with(b"["));
    let step_lists =
        lists().filter_map(|(name, list)| match names::role(&collector::text_of(name)) {
            FieldRole::Step(key) => Some((key, list)),
            _ => None,
        });
    let steps = match step_lists.min_by_key(|&(key, _)| key) {
        Some((_, list)) => Some(
            json::items(list)
                .map(|(_, step)| whole(step))
                .collect::<Result<Vec<i64>, Problem>>()?,
        ),
        None => None,
    };
    for (name, list) in lists() {
        let length = json::items(list).count();
        let of_numbers = json::items(list).all(|(_, value)| !matches!(value, [b'{' | b'[', ..]));
        let counts_steps = matches!(names::role(&collector::text_of(name)), FieldRole::Step(_));
        if length == 0 || !of_numbers || counts_steps {
            continue;
        }
        let column = log.column(&[prefix.as_bytes(), name].concat())?;
        if let Some(steps) = steps.as_ref().filter(|steps| steps.len() != length) {
            if !log.columns[column].stored {
                continue;
            }
            return Err(Problem::malformed(format!(
                "`{}` has {length} values for {} steps; give each step one",
                log.columns[column].name,
                steps.len()
            )));
        }
        for (index, (_, value)) in json::items(list).enumerate() {
            log.add_one(column, steps.as_ref().map(|steps| steps[index]), reading(value))?;
        }
    }
    Ok(())
}

/// Each metric has `values`: by step, or in a list that `start_step` and `step_interval` number.
fn megatron_golden(metrics: &[Item<'_>], log: &mut Collector) -> Result<(), Problem> {
    // The writer puts this string at every step that has no record. A NaN that it read is bare.
    const FILLER: &[u8] = b"\"nan\"";
    let all_values = metrics.iter().filter_map(|(_, metric)| json::member(metric, "values"));
    let recorded: BTreeSet<&[u8]> = all_values
        .flat_map(json::items)
        .filter(|&(_, value)| value != FILLER)
        .map(|(step, _)| step)
        .collect();
    for &(name, metric) in metrics {
        let column = log.column(name)?;
        let values = json::member(metric, "values").unwrap_or_default();
        let is_read = log.columns[column].stored && !log.columns[column].role.is_norm();
        if values.starts_with(b"[") {
            let setting = |key: &str| {
                let missing =
                    || Problem::malformed(format!("`{}` has no `{key}`; add it", excerpt(name)));
                whole(json::member(metric, key).ok_or_else(missing)?)
            };
            let mut step = setting("start_step")?;
            let interval = setting("step_interval")?;
            if is_read && step == 0 {
                log.warnings
                    .push("this layout counts steps from 0: its step 0 is iteration 1".to_owned());
            }
            for (_, value) in json::items(values) {
                log.add_one(column, Some(step), reading(value))?;
                step = step.saturating_add(interval);
            }
            continue;
        }
        let mut started = false;
        let mut unlogged = 0;
        for (step, value) in json::items(values) {
            // Once under way, only the other metrics can show that a step was not recorded.
            if value == FILLER && (!started || (metrics.len() > 1 && !recorded.contains(step))) {
                unlogged += 1;
            } else {
                started = true;
                log.add_one(column, Some(whole(step)?), reading(value))?;
            }
        }
        if is_read && unlogged > 0 {
            let steps = counted(unlogged, "step");
            log.warnings.push(format!(
                "left out {steps} marked \"nan\", which Megatron writes for a step it did not log"
            ));
        }
    }
    Ok(())
}

fn reading(value: &[u8]) -> Reading {
    let text = json::unquoted(value);
    Reading::of(number::parse(text), text)
}

fn whole(value: &[u8]) -> Result<i64, Problem> {
    Decimal::Point.step(json::unquoted(value)).ok_or_else(|| {
        Problem::malformed(format!("the step `{}` is no whole number; mend it", excerpt(value)))
    })
}
