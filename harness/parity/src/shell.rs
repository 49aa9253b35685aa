//! Commands as people type them.

use std::borrow::Cow;

/// Words as a shell would need them typed.
pub fn shell_line<T: AsRef<str>>(words: impl IntoIterator<Item = T>) -> String {
    let quoter = shlex::Quoter::new().allow_nul(true);
    let mut quoted = Vec::new();
    for word in words {
        let word = word.as_ref();
        // shlex would quote `--steps=3` too, which no shell needs.
        let text = if is_plain(word) { Ok(Cow::Borrowed(word)) } else { quoter.quote(word) };
        quoted.push(text.expect("only a NUL is refused, and it is allowed").into_owned());
    }
    quoted.join(" ")
}

/// Whether a word needs no quotes.
pub(crate) fn is_plain(word: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+=./:,@".contains(c);
    !word.is_empty() && word.chars().all(is_plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_splits_into_the_words_that_made_it() {
        let words = ["--steps=3", "", "a b", "it's", "$HOME", "a\\b", "x\ny", "#", "é*"];
        let line = shell_line(words);
        assert!(line.starts_with("--steps=3 '' 'a b' "), "{line}");
        assert_eq!(shlex::split(&line).unwrap(), words);
    }
}
