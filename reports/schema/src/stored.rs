//! Reading a stored document, whose `format` says how to read the rest.

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// The version of every stored format that this release writes.
pub const FORMAT: u32 = 1;

/// Why a stored document cannot be read. Its message follows the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum StoredError {
    /// A later release wrote it, in this format.
    #[error("it has format {0}, and this parity reads up to format {FORMAT}: upgrade parity")]
    Newer(u32),
    /// It is not JSON, or not of the shape that its format has.
    #[error("it is damaged, or parity did not write it: {0}")]
    Damaged(#[from] serde_json::Error),
}

/// Reads a document that has a `format`, and refuses one that a later release wrote.
pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, StoredError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let text = text.trim_start_matches('\u{feff}');
    match serde_json::from_str::<Header>(text)?.format {
        format if format > FORMAT => Err(StoredError::Newer(format)),
        _ => Ok(serde_json::from_str(text)?),
    }
}
