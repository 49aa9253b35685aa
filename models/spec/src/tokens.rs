//! Token streams, from a NumPy file, from text or from a seeded generator.

use std::io::BufReader;
use std::path::Path;

use npyz::{DType, NpyFile, TypeChar};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::text::open_file;
use crate::{Corpus, SpecError};

const MAX_NPY_HEADER_BYTES: u32 = 1 << 16;
/// How often the built-in stream follows its rule, and not chance.
const PREDICTABLE: f64 = 0.8;

/// One stream of token ids, from which training sequences are cut in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens(pub Vec<u32>);

/// Why a file's tokens are refused. The messages leave the file to the caller.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TokenError {
    #[error("it holds {dtype}; save it as integers")]
    NotIntegers { dtype: String },
    #[error(transparent)]
    Dtype(#[from] npyz::DTypeError),
    #[error("it is truncated after {index} of {length} tokens; write it again")]
    Truncated { index: usize, length: u64 },
    #[error(
        "token {id} at index {index} is outside the model's vocabulary of {vocab}; use the \
         tokenizer that belongs to the model"
    )]
    OutsideVocabulary { id: i128, index: usize, vocab: usize },
}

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
                _ => Err(TokenError::NotIntegers { dtype: dtype.descr() }),
            },
            _ => Err(TokenError::NotIntegers { dtype: dtype.descr() }),
        };
        ids.map(Self).map_err(|error| SpecError::new(path, error))
    }

    /// The tokens of [`Corpus::read`], for a caller with no use for the encoding.
    pub fn read_text(
        path: &Path,
        tokenizer: Option<&Path>,
        vocab: usize,
        limit: usize,
    ) -> Result<Self, SpecError> {
        Corpus::read(path, tokenizer, vocab, limit).map(|corpus| corpus.tokens)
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
) -> Result<Vec<u32>, TokenError> {
    let length = file.len();
    let mut ids = Vec::new();
    for (index, id) in file.data::<T>()?.take(limit).enumerate() {
        let Ok(id) = id else { return Err(TokenError::Truncated { index, length }) };
        let id: i128 = id.into();
        if !(0..vocab as i128).contains(&id) {
            return Err(TokenError::OutsideVocabulary { id, index, vocab });
        }
        ids.push(id as u32);
    }
    Ok(ids)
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
