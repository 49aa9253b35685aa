//! The grammar of console lines: `key: value`, `key=value`, `key value` and `'key': 'value'`.
//! Everything here takes text in lower case.

use std::ops::Range;

use super::collector::Reading;
use super::number::{self, Decimal};

const IN_WORD: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0;
    while byte < table.len() {
        table[byte] = matches!(byte as u8, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'/' | b'.' | b'-');
        byte += 1;
    }
    table
};

/// The next word at or after `from`.
pub(super) fn next_word(line: &[u8], from: usize) -> Option<Range<usize>> {
    let start = from + line[from..].iter().position(u8::is_ascii_lowercase)?;
    let length = line[start..].iter().position(|&byte| !IN_WORD[usize::from(byte)]);
    let end = length.map_or(line.len(), |length| start + length);
    Some(start..end)
}

/// What stands between a key and its value.
#[derive(Clone, Copy)]
pub(super) struct Separator {
    /// The key is in quotes, as in a dict.
    pub(super) quoted: bool,
    /// There is a `:` or a `=`, so something that is no number is not just prose.
    assigned: bool,
    value_start: usize,
}

pub(super) fn separator(line: &[u8], key_end: usize) -> Separator {
    let quoted = is_quote(line, key_end);
    let at = skip_spaces(line, key_end + usize::from(quoted));
    let assigned = matches!(line.get(at), Some(b':' | b'='));
    let at = skip_spaces(line, at + usize::from(assigned));
    Separator { quoted, assigned, value_start: at + usize::from(assigned && is_quote(line, at)) }
}

impl Separator {
    /// A whole number, as in `10`, `[10/500]`, `1,000` or `10.0`, and where it ends.
    pub(super) fn whole(self, line: &[u8]) -> Option<(i64, usize)> {
        let bracket = matches!(line.get(self.value_start), Some(b'[' | b'(' | b'#'));
        let start = skip_spaces(line, self.value_start + usize::from(bracket));
        let digits = line[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        if digits == 0 {
            return None;
        }
        // Progress bars round, so `3.1e+4` is no step: an exponent fails the test for an end.
        let end = grouped_end(line, start + digits);
        let step = Decimal::Point.step(&line[start..end])?;
        ends_value(line, end).then_some((step, end))
    }

    /// The value and where it ends; `None` if the key is only a word in a sentence.
    pub(super) fn value(self, line: &[u8]) -> Option<(Reading, usize)> {
        let mut start = self.value_start;
        if line.get(start).is_some_and(u8::is_ascii_lowercase) {
            for wrapper in ["tensor(", "array(", "np.float32(", "np.float64(", "["] {
                if line[start..].starts_with(wrapper.as_bytes()) {
                    start += wrapper.len();
                }
            }
        }
        let rest = &line[start..];
        match number::scan(rest) {
            // `2,53` and `1,234.5` must not be read as 2 and 1.
            Some((number, length))
                if number.printed.decimals == 0 && is_comma_digit(rest, length) =>
            {
                let text = &rest[..grouped_end(rest, length)];
                let number = Decimal::either(text);
                Some((Reading::of(number, text), start + text.len()))
            }
            Some((number, length)) if ends_value(rest, length) => {
                Some((Reading::Number(number), start + length))
            }
            _ if self.assigned => {
                let length = rest.iter().position(|byte| b" \t,|}'\"".contains(byte));
                let text = &rest[..length.unwrap_or(rest.len())];
                // A word here is a setting, or source code from a traceback.
                let garbled = matches!(text, [b'0'..=b'9' | b'-' | b'+' | b'.', ..]);
                let reading = if garbled { Reading::of(None, text) } else { Reading::Empty };
                Some((reading, start + text.len()))
            }
            _ => {
                let word = rest.iter().take_while(|byte| byte.is_ascii_lowercase()).count();
                matches!(&rest[..word], b"none" | b"null").then(|| (Reading::Empty, start + word))
            }
        }
    }
}

/// The count in `12/500 [00:03<02:10, loss=2.3]`, given the line up to the loss.
pub(super) fn progress_bar_count(before_loss: &[u8]) -> Option<i64> {
    let bracket =
        memchr::memrchr2(b'[', b']', before_loss).filter(|&at| before_loss[at] == b'[')?;
    let mut pieces = before_loss[..bracket].trim_ascii_end().rsplit(|byte| b" |".contains(byte));
    let fraction = pieces.next()?;
    number::parse_digits(&fraction[..memchr::memchr(b'/', fraction)?])
}

/// Where the digits end that go on after commas and points.
fn grouped_end(line: &[u8], mut at: usize) -> usize {
    while matches!(line[at..], [b',' | b'.', b'0'..=b'9', ..]) {
        at += 1 + line[at + 1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    }
    at
}

fn is_comma_digit(line: &[u8], at: usize) -> bool {
    matches!(line[at..], [b',', b'0'..=b'9', ..])
}

fn ends_value(line: &[u8], at: usize) -> bool {
    let rest = line[at..].strip_prefix(b".").unwrap_or(&line[at..]);
    !rest.first().is_some_and(u8::is_ascii_alphanumeric)
}

fn is_quote(line: &[u8], at: usize) -> bool {
    matches!(line.get(at), Some(b'\'' | b'"'))
}

fn skip_spaces(line: &[u8], at: usize) -> usize {
    at + line[at..].iter().take_while(|&&byte| byte == b' ' || byte == b'\t').count()
}
