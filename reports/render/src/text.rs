//! Making users' text safe to show. Each format adds its own escaping on top.

/// One line in which control characters are spelt out, as `\n` or `\u{1b}`.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let disrupts_layout = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        let illegal_in_xml = matches!(c, '\u{fffe}' | '\u{ffff}');
        if c.is_control() || disrupts_layout || illegal_in_xml {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// As [`printable`], keeping line breaks: a reason may quote the end of a log.
pub(crate) fn printable_lines(text: &str) -> String {
    text.trim_end().lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// At most `limit` characters, cut in the middle because names tend to differ at their ends.
pub(crate) fn shorten(text: &str, limit: usize) -> String {
    let length = text.chars().count();
    if length <= limit {
        return text.to_owned();
    }
    let kept = limit.saturating_sub(1) / 2;
    text.chars().take(kept).chain(['…']).chain(text.chars().skip(length - kept)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
        assert_eq!(printable_lines("a\r\nb\rc\n"), "a\nb\\rc");
    }

    #[test]
    fn a_long_name_keeps_both_its_ends() {
        assert_eq!(shorten("àbcdefghïj", 5), "àb…ïj");
        assert_eq!(shorten("abcde", 5), "abcde");
    }
}
