//! A text file as tokens.

use std::path::Path;

use encoding_rs::UTF_8;

use crate::text::read_decoded;
use crate::tokens::TokenError;
use crate::{SpecError, Tokens, read_text};

const MAX_TEXT_BYTES: u64 = 256 << 20;

/// The tokens of a text file, and how its bytes were taken.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Corpus {
    /// The start of the text, as ids within the vocabulary.
    pub tokens: Tokens,
    /// The encoding's name, such as "windows-1252" or "UTF-16LE", unless it is UTF-8.
    pub other_encoding: Option<&'static str>,
}

impl Corpus {
    /// The first `limit` tokens of a text, with no special tokens: by `tokenizer`, else its bytes
    /// in UTF-8. Each must be below `vocab`.
    pub fn read(
        path: &Path,
        tokenizer: Option<&Path>,
        vocab: usize,
        limit: usize,
    ) -> Result<Self, SpecError> {
        let decoded = read_decoded(path, MAX_TEXT_BYTES)?;
        let mut ids = match tokenizer {
            Some(tokenizer) => tokenize(&decoded.text, tokenizer, limit)?,
            None => decoded.text.bytes().take(limit).map(u32::from).collect(),
        };
        ids.truncate(limit);
        if let Some(index) = ids.iter().position(|&id| id as usize >= vocab) {
            let error = TokenError::OutsideVocabulary { id: ids[index].into(), index, vocab };
            return Err(SpecError::new(path, error));
        }
        let other_encoding =
            if decoded.encoding == UTF_8 { None } else { Some(decoded.encoding.name()) };
        Ok(Self { tokens: Tokens(ids), other_encoding })
    }
}

fn tokenize(text: &str, path: &Path, limit: usize) -> Result<Vec<u32>, SpecError> {
    let refuse = |error: tokenizers::Error| {
        SpecError::new(path, format!("this tokenizer cannot be used: {error}"))
    };
    let mut tokenizer: tokenizers::Tokenizer =
        read_text(path, MAX_TEXT_BYTES)?.parse().map_err(refuse)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(refuse)?;
    // Tokenizing costs far more memory than the text, so only enough of it is taken. Twice the
    // tokens needed keeps the cut away from those that are used.
    let mut bytes = limit.saturating_mul(16).max(1 << 16);
    loop {
        let head = &text[..text.floor_char_boundary(bytes)];
        let encoding = tokenizer.encode_fast(head, false).map_err(refuse)?;
        if head.len() == text.len() || encoding.len() / 2 > limit {
            return Ok(encoding.get_ids().to_vec());
        }
        bytes *= 4;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(saved: &[u8], vocab: usize, limit: usize) -> Result<Corpus, SpecError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), saved).unwrap();
        Corpus::read(file.path(), None, vocab, limit)
    }

    #[test]
    fn a_corpus_has_the_same_tokens_in_any_encoding_and_names_all_but_utf8() {
        let files: [(&[u8], Option<&str>); 7] = [
            (b"a\xc3\xa9", None),
            (b"\xef\xbb\xbfa\xc3\xa9", None),
            (b"a\xe9", Some("windows-1252")),
            (b"a\0\xe9\0", Some("UTF-16LE")),
            (b"\xff\xfea\0\xe9\0", Some("UTF-16LE")),
            (b"\0a\0\xe9", Some("UTF-16BE")),
            (b"\xfe\xff\0a\0\xe9", Some("UTF-16BE")),
        ];
        for (saved, encoding) in files {
            let corpus = read(saved, 256, 10).unwrap();
            assert_eq!(corpus.tokens, Tokens(vec![0x61, 0xc3, 0xa9]), "{saved:?}");
            assert_eq!(corpus.other_encoding, encoding, "{saved:?}");
        }
    }

    #[test]
    fn only_tokens_within_the_limit_must_be_in_the_vocabulary() {
        assert_eq!(read(b"abz", 100, 2).unwrap().tokens, Tokens(vec![97, 98]));
        let problem = read(b"abz", 100, 3).unwrap_err().to_string();
        assert!(problem.contains("token 122 at index 2"), "{problem}");
    }
}
