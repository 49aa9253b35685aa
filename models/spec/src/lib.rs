//! What a model is, as data: its config, its blocks' ops, its table of parameters and their
//! placements, its checkpoints and its tokens. Nothing here trains.

#[cfg(feature = "approx")]
mod approximate;
mod block;
mod checkpoint;
mod config;
mod corpus;
pub mod digest;
mod error;
mod families;
mod first_layers;
mod held;
mod label;
mod op;
pub mod sampling;
mod seed;
mod stored_weights;
mod table;
mod tensor_set;
mod text;
mod tokens;

pub use checkpoint::{Checkpoint, checkpoint_files};
pub use config::{ModelConfig, Rope, Routing};
pub use corpus::Corpus;
pub use error::SpecError;
pub use families::{Architecture, DeepSeek, Llama, OtherFamily};
pub use first_layers::{first_layers, write_first_layers, write_first_layers_config};
pub use held::{HeldFile, Room};
pub use label::ActivationLabel;
pub use op::{Op, Scoring, ValueId};
pub use seed::{perturb, perturbation_key, write_perturbed};
pub use table::{Block, Init, Param, Placement, Site, Table, largest_divisor, split};
pub use tensor_set::{HostTensor, TensorReader, TensorSet, write_tensors};
pub use text::{closest, detect_encoding, read_text};
pub use tokens::Tokens;
