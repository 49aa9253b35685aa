//! Console logs. One scanner reads every trainer's lines: a step, losses and a norm, by their keys.

use std::io::BufRead;
use std::mem;
use std::ops::Range;

use memchr::memmem::{self, Finder};

use super::collector::{Collector, Reading, Record};
use super::error::Problem;
use super::fields;
use super::lines::{self, Line};
use super::names::{self, FieldRole, StepKey, Tier};
use super::number::{self, Number};

/// How many lines with a loss are searched for a sign of who wrote them.
const FORMAT_TRIES: u32 = 50;

pub(super) fn read(input: impl BufRead, log: &mut Collector) -> Result<&'static str, Problem> {
    let wanted = log.request.name.as_deref().unwrap_or_default().to_ascii_lowercase();
    let wanted_key = wanted.rsplit(' ').next().unwrap_or_default().as_bytes();
    let loss = Finder::new("loss");
    let asked = Finder::new(wanted_key);
    let mut scanner = Scanner { wanted: wanted.as_bytes(), wanted_key, ..Scanner::default() };
    let mut plain = Vec::new();
    // The last two lines with a training loss show what a whole one looks like.
    let mut recent = [Vec::new(), Vec::new()];
    let mut format = None;
    let mut tries = 0;
    lines::for_each_line(input, |line| {
        lines::strip_colours(line.text, &mut plain);
        lines::plain_spaces(&mut plain);
        plain.make_ascii_lowercase();
        scanner.heading = batch_heading(&plain).or(scanner.heading);
        if !line.ended && recent.iter().all(|whole| stops_short_of(&plain, whole)) {
            log.warn_of_cut_line(line.number);
            return Ok(());
        }
        let relevant = loss.find(&plain).is_some()
            || plain.starts_with(b"s:")
            || (!wanted_key.is_empty() && asked.find(&plain).is_some());
        if relevant && scanner.scan(Line { text: &plain, ..line }, log)? {
            if format.is_none() && tries < FORMAT_TRIES {
                format = trainer_format(&plain);
                tries += 1;
            }
            recent.swap(0, 1);
            mem::swap(&mut recent[1], &mut plain);
        }
        Ok(())
    })?;
    Ok(format.unwrap_or("console log"))
}

/// Only a label: it does not change how a line is read.
fn trainer_format(line: &[u8]) -> Option<&'static str> {
    const SIGNATURES: [(&str, &str); 11] = [
        ("[titan]", "torchtitan console log"),
        (" tps: ", "torchtitan console log"),
        (" wps: ", "torchtitan console log"),
        (", current loss: ", "torchtitan console log"),
        ("consumed samples:", "Megatron console log"),
        ("'loss': ", "Hugging Face console log"),
        (" trl:", "llm.c log"),
        ("z)| norm ", "llm.c log"),
        (" step_avg:", "modded-nanogpt log"),
        (": train loss ", "nanoGPT log"),
        ("ms, mfu ", "nanoGPT log"),
    ];
    let found = SIGNATURES.iter().find(|(text, _)| memmem::find(line, text.as_bytes()).is_some());
    found.map(|&(_, format)| format)
}

/// Composer prints `[batch=12/500]:`, and then that step's values, one a line.
fn batch_heading(line: &[u8]) -> Option<i64> {
    const KEY: &[u8] = b"[batch";
    let key_end = memmem::rfind(line.strip_suffix(b"]:")?, KEY)? + KEY.len();
    fields::separator(line, key_end).whole(line).map(|(step, _)| step)
}

/// Where a key ends that may go on with `suffix`.
fn past(suffix: &[u8], text: &[u8], key_end: usize) -> usize {
    if text[key_end..].starts_with(suffix) { key_end + suffix.len() } else { key_end }
}

/// Whether `line` has the same words as `whole`, but ends before it does.
fn stops_short_of(line: &[u8], whole: &[u8]) -> bool {
    let letters =
        |text: &[u8]| text.iter().copied().filter(u8::is_ascii_lowercase).collect::<Vec<u8>>();
    let ends_in_digit = |text: &[u8]| text.trim_ascii_end().last().is_some_and(u8::is_ascii_digit);
    let start = letters(line);
    let all = letters(whole);
    !start.is_empty()
        && all.starts_with(&start)
        && (start.len() < all.len() || (ends_in_digit(whole) && !ends_in_digit(line)))
}

#[derive(Default)]
struct Scanner<'a> {
    /// The metric that was asked for, and its last word.
    wanted: &'a [u8],
    wanted_key: &'a [u8],
    record: Record,
    name: Vec<u8>,
    /// Where the record's first value has its key.
    first_key_start: usize,
    /// That key is in quotes, as in a dict.
    first_key_quoted: bool,
    /// The first training loss of the latest line that had one.
    usual_loss: Option<usize>,
    previous_step: i64,
    /// The step of the latest [`batch_heading`].
    heading: Option<i64>,
}

impl Scanner<'_> {
    /// Returns whether the line had a training loss.
    fn scan(&mut self, line: Line<'_>, log: &mut Collector) -> Result<bool, Problem> {
        let text = line.text;
        let mut found = None;
        // Words like `validate` that stand alone make the line's losses validation losses.
        let mut validation_words = 0_u32;
        let mut previous_word = None;
        let mut at = 0;
        while let Some(Range { start, end }) = fields::next_word(text, at) {
            let word = &text[start..end];
            let qualifier = qualifier(text, previous_word, start);
            previous_word = Some(start..end);
            at = end;
            // Part of a command-line flag or of a checkpoint's name.
            if start > 0 && text[start - 1] == b'-' {
                continue;
            }
            let key = if start == 0 && word == b"s" {
                Some(StepKey::Step)
            } else {
                names::step_key(word)
            };
            if let Some(key) = key {
                // MMEngine's `Iter(train) [10/720]`.
                let end = if key == StepKey::Iteration { past(b"(train)", text, end) } else { end };
                at = self.step(line, end, key, qualifier, log)?;
            } else if self.is_value_key(word) {
                // LitGPT's `loss train: 2.846`.
                let separator = fields::separator(text, past(b" train", text, end));
                let Some((reading, value_end)) = separator.value(text) else { continue };
                validation_words =
                    validation_words.saturating_sub(u32::from(names::is_validation(qualifier)));
                let column = self.column(qualifier, word, validation_words > 0, log)?;
                if !line.ended && value_end == text.len() && log.columns[column].looks_cut(&reading)
                {
                    log.warn_of_cut_line(line.number);
                    self.record.clear();
                    return Ok(false);
                }
                // Ranks that print at once leave two records on a line.
                if self.record.values.iter().rev().take(32).any(|(known, _)| *known == column) {
                    self.flush(line, log)?;
                }
                let role = log.columns[column].role;
                if role.is_training_loss() && matches!(reading, Reading::Number(_)) {
                    found = found.or(Some(column));
                }
                if self.record.values.is_empty() {
                    self.first_key_start = start;
                    self.first_key_quoted = separator.quoted;
                }
                self.record.beside_validation |= role == FieldRole::Loss(Tier::Validation);
                self.record.values.push((column, reading));
                at = value_end;
                previous_word = None;
            } else if names::is_validation(word) {
                validation_words += 1;
            } else if self.record.rank.is_none() {
                self.record.rank = rank(text, word, end);
            }
        }
        match found {
            Some(_) => self.usual_loss = found,
            None => self.add_unprinted_loss(text, log)?,
        }
        self.flush(line, log)?;
        Ok(found.is_some())
    }

    /// Returns where to go on from.
    fn step(
        &mut self,
        line: Line<'_>,
        key_end: usize,
        key: StepKey,
        qualifier: &[u8],
        log: &mut Collector,
    ) -> Result<usize, Problem> {
        let separator = fields::separator(line.text, key_end);
        let Some((step, end)) = separator.whole(line.text) else { return Ok(key_end) };
        // Hugging Face's epoch is a fraction that is now and then whole.
        if (key == StepKey::Epoch && separator.quoted)
            || matches!(qualifier, b"per" | b"total" | b"max")
        {
            return Ok(end);
        }
        let ends_file = !line.ended && end == line.text.len();
        if ends_file
            && !self.record.values.is_empty()
            && self.record.step.is_none()
            && step < self.previous_step
        {
            log.warn_of_cut_line(line.number);
            self.record.clear();
            return Ok(end);
        }
        let key =
            if qualifier == b"global" && key == StepKey::Step { StepKey::Global } else { key };
        if self.record.step.is_some_and(|(known, _)| known == key) && !self.record.values.is_empty()
        {
            self.flush(line, log)?;
        }
        if self.record.step.is_none_or(|(known, _)| key < known) {
            self.record.step = Some((key, step));
        }
        Ok(end)
    }

    fn is_value_key(&self, word: &[u8]) -> bool {
        let named = word.windows(4).any(|part| part == b"loss" || part == b"norm");
        (named && !word.ends_with(b".py"))
            || matches!(word, b"trl" | b"tel")
            || word == self.wanted_key
    }

    fn column(
        &mut self,
        qualifier: &[u8],
        key: &[u8],
        validating: bool,
        log: &mut Collector,
    ) -> Result<usize, Problem> {
        self.name.clear();
        if validating && !qualifier.starts_with(b"train") && !key.starts_with(b"train") {
            self.name.extend_from_slice(b"validation ");
        }
        // `--metric mfu` is not to become `bf16 mfu`, but `--metric loss` is not `val loss`.
        let alone = key == self.wanted && !key.ends_with(b"loss") && !key.ends_with(b"norm");
        if !qualifier.is_empty() && !alone {
            self.name.extend_from_slice(qualifier);
            self.name.push(b' ');
        }
        self.name.extend_from_slice(key);
        log.column(&self.name)
    }

    /// Megatron leaves the loss off its line when the step was skipped or the loss was NaN.
    fn add_unprinted_loss(&mut self, text: &[u8], log: &mut Collector) -> Result<(), Problem> {
        const KEY: &[u8] = b"number of nan iterations";
        if !matches!(self.record.step, Some((StepKey::Iteration, _))) {
            return Ok(());
        }
        let count = memmem::find(text, KEY)
            .and_then(|at| fields::separator(text, at + KEY.len()).whole(text));
        let reading = match count {
            Some((0, _)) => Reading::Empty,
            Some(_) => Reading::Number(Number::exact(f64::NAN)),
            None => return Ok(()),
        };
        let column = match self.usual_loss {
            Some(column) => column,
            None => log.column(b"lm loss")?,
        };
        self.record.values.push((column, reading));
        Ok(())
    }

    fn flush(&mut self, line: Line<'_>, log: &mut Collector) -> Result<(), Problem> {
        if self.record.values.is_empty() {
            self.record.clear();
            return Ok(());
        }
        let key_start = self.first_key_start;
        // Looking back only so far keeps a line of many records linear.
        let before = &line.text[key_start.saturating_sub(4096)..key_start];
        if self.record.step.is_none_or(|(key, _)| key == StepKey::Epoch)
            && let Some(count) = fields::progress_bar_count(before)
        {
            self.record.step = Some((StepKey::ProgressBar, count));
        }
        if self.record.step.is_none() && line.text[key_start..].starts_with(b"loss/train/") {
            self.record.step = self.heading.map(|step| (StepKey::Counter, step));
        }
        // Outside a dict, a loss with no step is as likely a setting or a summary.
        if self.record.step.is_some() || (self.first_key_quoted && before.contains(&b'{')) {
            self.previous_step = self.record.step.map_or(0, |(_, step)| step);
            return log.add(&mut self.record, line.number);
        }
        for (column, reading) in &self.record.values {
            if matches!(reading, Reading::Number(_)) {
                log.columns[*column].unnumbered.add(line.number);
            }
        }
        self.record.clear();
        Ok(())
    }
}

/// The `lm` of `lm loss`: the word one space before `start`, unless it is a unit or filler.
fn qualifier(text: &[u8], previous_word: Option<Range<usize>>, start: usize) -> &[u8] {
    let Some(Range { start: from, end: to }) = previous_word else { return &[] };
    if to + 1 != start || text[to] != b' ' || (from > 0 && text[from - 1].is_ascii_digit()) {
        return &[];
    }
    match &text[from..to] {
        b"info" | b"debug" | b"warning" | b"ms" | b"s" | b"sec" | b"and" | b"with" | b"the" => &[],
        word if word.ends_with(b"/s") || word.ends_with(b".") => &[],
        word => word,
    }
}

/// From `[rank3]`, `[default3]` or `rank: 3`.
fn rank(text: &[u8], word: &[u8], end: usize) -> Option<u16> {
    let number = match word.strip_prefix(b"rank").or_else(|| word.strip_prefix(b"default"))? {
        [] => fields::separator(text, end).whole(text)?.0,
        digits => number::parse_digits(digits)?,
    };
    u16::try_from(number).ok()
}
