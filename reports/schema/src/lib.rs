//! Everything that `parity` stores or exchanges, as plain serde types.
//!
//! [`record`] is what one arm leaves behind, [`result`] and [`judged`] are `result.json`, and
//! [`golden`] is an accepted curve. Floats round-trip exactly; non-finite ones are `"nan"`, `"inf"`
//! and `"-inf"`.

#[cfg(feature = "approx")]
mod approximate;
pub mod arm;
pub mod collective;
pub mod float;
pub mod golden;
pub mod gradient_norms;
pub mod judged;
pub mod layout;
mod names;
pub mod optimizer;
pub mod recipe;
pub mod record;
pub mod record_folder;
pub mod recording;
pub mod result;
pub mod settings;
mod stored;
pub mod words;
pub mod writer;

pub use stored::{FORMAT, StoredError, from_json as from_stored_json};
