//! Token streams, from a NumPy file, from text or from a seeded generator.

use std::io::BufReader;
use std::path::Path;

use npyz::{DType, NpyFile, TypeChar};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::text::open_file;
use crate::{SpecError, read_text};

const MAX_TEXT_BYTES: u64 = 256 << 20;
const MAX_NPY_HEADER_BYTES: u32 = 1 << 16;
/// How often the built-in stream follows its rule, and not chance.
const PREDICTABLE: f64 = 0.8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens(pub Vec<u32>);

impl Tokens {
    /// The first `limit` ids of a one-dimensional integer array, each of which must be below `vocab`.
    pub fn read_npy(path: &Path, vocab: usize, limit: usize) -> Result<Self, SpecError> {
        let refuse = |problem: String| SpecError::new(path, problem);
        check_npy_header(path)?;
        let file = NpyFile::new(BufReader::new(open_file(path)?.0)).map_err(|error| {
            refuse(format!("this is not a NumPy array ({error}); write it with `numpy.save`"))
        })?;
        let &[length] = file.shape() else {
            return Err(refuse(format!(
                "its shape is {:?}; flatten it to one dimension",
                file.shape()
            )));
        };
        let dtype = file.dtype();
        let limit = limit.min(length as usize);
        let ids = match &dtype {
            DType::Plain(plain) => match (plain.type_char(), plain.size_field()) {
                (TypeChar::Uint, 1) => read_ids::<u8>(file, limit, vocab),
                (TypeChar::Uint, 2) => read_ids::<u16>(file, limit, vocab),
                (TypeChar::Uint, 4) => read_ids::<u32>(file, limit, vocab),
                (TypeChar::Uint, 8) => read_ids::<u64>(file, limit, vocab),
                (TypeChar::Int, 1) => read_ids::<i8>(file, limit, vocab),
                (TypeChar::Int, 2) => read_ids::<i16>(file, limit, vocab),
                (TypeChar::Int, 4) => read_ids::<i32>(file, limit, vocab),
                (TypeChar::Int, 8) => read_ids::<i64>(file, limit, vocab),
                _ => Err(format!("it holds {}; save it as integers", dtype.descr())),
            },
            _ => Err(format!("it holds {}; save it as integers", dtype.descr())),
        };
        ids.map(Self).map_err(refuse)
    }

    /// The first `limit` tokens of a text, with no special tokens: by `tokenizer`, else its bytes.
    pub fn read_text(
        path: &Path,
        tokenizer: Option<&Path>,
        vocab: usize,
        limit: usize,
    ) -> Result<Self, SpecError> {
        let text = read_text(path, MAX_TEXT_BYTES)?;
        let mut ids = match tokenizer {
            Some(tokenizer) => tokenize(&text, tokenizer, limit)?,
            None => text.bytes().take(limit).map(u32::from).collect(),
        };
        ids.truncate(limit);
        match ids.iter().position(|&id| id as usize >= vocab) {
            Some(index) => {
                Err(SpecError::new(path, outside_vocabulary(ids[index].into(), index, vocab)))
            }
            None => Ok(Self(ids)),
        }
    }

    /// A stream that a model can learn: most tokens follow from the one before, and the rest are
    /// drawn with small ids the likeliest, as words are.
    pub fn generate(vocab: usize, seed: u64, length: usize) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let word = |random: &mut ChaCha8Rng| {
            let draw: f64 = random.random();
            (draw * draw * vocab as f64) as u32
        };
        let successors: Vec<u32> = (0..vocab).map(|_| word(&mut random)).collect();
        let mut token = 0;
        let ids = (0..length).map(|_| {
            token = if random.random_bool(PREDICTABLE) {
                successors[token as usize]
            } else {
                word(&mut random)
            };
            token
        });
        Self(ids.collect())
    }

    /// Writes a one-dimensional int64 array.
    pub fn write_npy(&self, path: &Path) -> Result<(), SpecError> {
        npyz::to_file_1d(path, self.0.iter().map(|&id| i64::from(id)))
            .map_err(SpecError::writing(path))
    }

    /// The number of whole sequences.
    pub fn sequences(&self, seq_len: usize) -> usize {
        self.0.len().saturating_sub(1) / seq_len
    }

    /// The `seq_len + 1` tokens of a sequence. `index` wraps at the end of the data.
    pub fn sequence(&self, index: usize, seq_len: usize) -> &[u32] {
        &self.0[index % self.sequences(seq_len) * seq_len..][..=seq_len]
    }
}

/// The header's stated length is allocated at once, so it is bounded first.
fn check_npy_header(path: &Path) -> Result<(), SpecError> {
    let mut start = [0; 12];
    let read = std::io::Read::read_exact(&mut open_file(path)?.0, &mut start);
    let length = u32::from_le_bytes([start[8], start[9], start[10], start[11]]);
    if read.is_err()
        || !start.starts_with(b"\x93NUMPY")
        || (start[6] > 1 && length > MAX_NPY_HEADER_BYTES)
    {
        return Err(SpecError::new(path, "this is not a NumPy array; write it with `numpy.save`"));
    }
    Ok(())
}

fn read_ids<T: npyz::Deserialize + Into<i128>>(
    file: NpyFile<impl std::io::Read>,
    limit: usize,
    vocab: usize,
) -> Result<Vec<u32>, String> {
    let length = file.len();
    let ids = file.data::<T>().map_err(|error| error.to_string())?.take(limit).enumerate();
    ids.map(|(index, id)| match id.map(Into::into) {
        Ok(id) if (0..vocab as i128).contains(&id) => Ok(id as u32),
        Ok(id) => Err(outside_vocabulary(id, index, vocab)),
        Err(_) => Err(format!("it is truncated after {index} of {length} tokens; write it again")),
    })
    .collect()
}

fn outside_vocabulary(id: i128, index: usize, vocab: usize) -> String {
    format!(
        "token {id} at index {index} is outside the model's vocabulary of {vocab}; use the \
         tokenizer that belongs to the model"
    )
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

    #[test]
    fn sequences_overlap_by_one_token_and_wrap() {
        let tokens = Tokens((0..8).collect());
        assert_eq!(tokens.sequences(3), 2);
        assert_eq!(tokens.sequence(1, 3), [3, 4, 5, 6]);
        assert_eq!(tokens.sequence(2, 3), [0, 1, 2, 3]);
    }

    #[test]
    fn a_token_file_round_trips_and_its_faults_are_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let tokens = Tokens(vec![3, 300, 5]);
        tokens.write_npy(file.path()).unwrap();
        assert_eq!(Tokens::read_npy(file.path(), 301, 10).unwrap(), tokens);
        let problem = |vocab| Tokens::read_npy(file.path(), vocab, 10).unwrap_err().to_string();
        assert!(problem(256).contains("token 300 at index 1"));
        file.as_file().set_len(file.path().metadata().unwrap().len() - 4).unwrap();
        assert!(problem(301).contains("truncated after 2 of 3"));
    }

    #[test]
    fn a_longer_stream_starts_with_the_shorter_one() {
        assert_eq!(Tokens::generate(50, 1, 200).0[..100], Tokens::generate(50, 1, 100).0);
    }
}
