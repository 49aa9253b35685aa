//! What a model is, as data: its config, its table of parameters and their placements, its
//! checkpoints and its tokens. Nothing here trains.

mod checkpoint;
mod config;
mod corpus;
pub mod digest;
mod error;
mod presets;
mod seed;
mod table;
mod tensor_set;
mod text;
mod tokens;

pub use checkpoint::{Checkpoint, checkpoint_files};
pub use config::{Architecture, DeepSeek, Llama, ModelConfig, Rope, Routing};
pub use corpus::Corpus;
pub use error::SpecError;
pub use seed::{perturb, write_perturbed};
pub use table::{Block, Init, Param, Placement, Site, Table, largest_divisor, split};
pub use tensor_set::{HostTensor, TensorSet, write_tensors};
pub use text::{closest, detect_encoding, read_text};
pub use tokens::Tokens;
