//! Text as people save it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::SpecError;

/// Opens a regular file, and gives its size. A pipe or a device could block for ever.
pub(crate) fn open_file(path: &Path) -> Result<(File, u64), SpecError> {
    let metadata = path.metadata().map_err(SpecError::reading(path))?;
    if !metadata.is_file() {
        return Err(SpecError::new(path, "this is not a regular file; give the path of one"));
    }
    Ok((File::open(path).map_err(SpecError::reading(path))?, metadata.len()))
}

/// Reads a file of at most `limit` bytes.
pub(crate) fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, SpecError> {
    let (file, size) = open_file(path)?;
    if size > limit {
        let problem = format!("it has {size} bytes, and the limit is {limit}; use a smaller file");
        return Err(SpecError::new(path, problem));
    }
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(limit).read_to_end(&mut bytes).map_err(SpecError::reading(path))?;
    Ok(bytes)
}

/// The encoding that a file's first four bytes show: that of its byte-order mark, or UTF-16 if they
/// are two Latin-1 characters in it. `None` for binary data, and for other text with no mark.
pub fn detect_encoding(start: &[u8]) -> Option<&'static Encoding> {
    if let Some((encoding, _)) = Encoding::for_bom(start) {
        return Some(encoding);
    }
    // Neither character may be NUL: a binary file may start with a length, like `[24, 0, 0, 0]`.
    match start {
        [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    }
}

/// Reads UTF-8, UTF-16 or Windows-1252 text of at most `limit` bytes. The byte-order mark is
/// dropped and every line ends in `\n`, so a file reads the same however it was saved.
pub fn read_text(path: &Path, limit: u64) -> Result<String, SpecError> {
    read_decoded(path, limit).map(|decoded| decoded.text)
}

pub(crate) struct Decoded {
    pub(crate) text: String,
    /// What the file was saved in.
    pub(crate) encoding: &'static Encoding,
}

/// As [`read_text`], with the encoding.
pub(crate) fn read_decoded(path: &Path, limit: u64) -> Result<Decoded, SpecError> {
    let bytes = read_bytes(path, limit)?;
    let encoding = match detect_encoding(&bytes) {
        Some(encoding) => encoding,
        None if std::str::from_utf8(&bytes).is_ok() => UTF_8,
        None => WINDOWS_1252,
    };
    let (text, damaged) = encoding.decode_with_bom_removal(&bytes);
    if damaged || text.contains('\0') {
        let problem = format!("this is not {} text; save it as UTF-8", encoding.name());
        return Err(SpecError::new(path, problem));
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    Ok(Decoded { text, encoding })
}

/// The known word that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(100).flat_map(char::to_lowercase).collect();
    let scored = known.into_iter().map(|known| (strsim::jaro_winkler(&word, known), known));
    let close = scored.filter(|(score, _)| *score > 0.75);
    let (_, best) = close.max_by(|(a, _), (b, _)| a.total_cmp(b))?;
    Some(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        let file = tempfile::NamedTempFile::new().unwrap();
        for saved in [
            "café\nb".as_bytes().to_vec(),
            "\u{feff}café\r\nb".as_bytes().to_vec(),
            b"caf\xe9\rb".to_vec(),
            utf16("\u{feff}café\r\nb"),
            utf16("café\nb"),
        ] {
            std::fs::write(&file, saved).unwrap();
            assert_eq!(read_text(file.path(), 100).unwrap(), "café\nb");
        }
        assert!(read_text(file.path(), 3).unwrap_err().to_string().contains("the limit is 3"));
    }

    #[test]
    fn damaged_text_and_nul_are_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let files: [(&[u8], &str); 5] = [
            (b"a\0b\0c", "not UTF-16LE text"),
            (b"\xfe\xff\xd8\0\0a", "not UTF-16BE text"),
            (b"\xef\xbb\xbfcaf\xe9", "not UTF-8 text"),
            (b"text\0", "not UTF-8 text"),
            (b"a\0\0\0", "not UTF-8 text"),
        ];
        for (saved, words) in files {
            std::fs::write(&file, saved).unwrap();
            let problem = read_text(file.path(), 100).unwrap_err().to_string();
            assert!(problem.contains(words), "{saved:?}: {problem}");
        }
    }

    #[test]
    fn the_length_that_starts_an_event_file_is_not_utf16() {
        assert_eq!(detect_encoding(&[0x18, 0, 0, 0]), None);
        assert_eq!(detect_encoding(&[0, 1, 0, 0]), None);
    }
}
