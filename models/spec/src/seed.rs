//! Drawing a seed checkpoint, and nudging one to measure noise.

use std::path::{Path, PathBuf};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::{
    Checkpoint, HostTensor, Init, ModelConfig, Param, SpecError, TensorSet, digest, write_tensors,
};

const BIAS_STD: f64 = 0.02;
/// Twelve uniform draws add up to a unit bell curve. Unlike `ln`, addition has the same bits on
/// every platform. Each draw is the low half of one word of the generator.
const DRAWS: usize = 12;
/// A core draws so many weights at a time, and takes their words in batches.
const PIECE_ELEMENTS: usize = 1 << 16;
const BATCH_ELEMENTS: usize = 256;

impl Checkpoint {
    /// Draws every weight whole, from `seed` and its name alone, and writes a folder that
    /// transformers opens.
    pub fn draw(config: &ModelConfig, seed: u64, folder: &Path) -> Result<Self, SpecError> {
        let params = config.table().params;
        let tensors: Vec<_> =
            params.par_iter().map(|param| (param.name.clone(), param.draw(config, seed))).collect();
        let weights = folder.join("model.safetensors");
        write_tensors(&weights, &tensors)?;

        let mut json = config.json.clone();
        for key in ["dtype", "torch_dtype"] {
            if let Some(dtype) = json.get_mut(key) {
                *dtype = "float32".into();
            }
        }
        let path = folder.join("config.json");
        std::fs::write(&path, format!("{json:#}\n")).map_err(SpecError::writing(&path))?;
        Ok(Self { folder: folder.to_owned(), config: config.clone(), files: vec![weights] })
    }
}

impl Param {
    /// The whole initial tensor. It depends on `seed` and the name, and not on other parameters.
    pub fn draw(&self, config: &ModelConfig, seed: u64) -> HostTensor {
        let mut values = vec![0.0; self.elements()];
        values.par_chunks_mut(PIECE_ELEMENTS).enumerate().for_each(|(index, piece)| {
            self.draw_piece(config, seed, index * PIECE_ELEMENTS, piece);
        });
        HostTensor { shape: self.shape.clone(), values }
    }

    /// Fills `piece` with the elements from `start` on.
    fn draw_piece(&self, config: &ModelConfig, seed: u64, start: usize, piece: &mut [f32]) {
        let std = match self.init {
            Init::Normal => config.init_std,
            Init::Bias => BIAS_STD,
            Init::Ones => return piece.fill(1.0),
        };
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(digest::of_text(&self.name));
        random.set_word_pos((DRAWS * start) as u128);
        let mut words = [[0u32; DRAWS]; BATCH_ELEMENTS];
        for batch in piece.chunks_mut(BATCH_ELEMENTS) {
            random.fill(words[..batch.len()].as_flattened_mut());
            for (value, words) in batch.iter_mut().zip(&words) {
                let sum: u32 = words.iter().map(|word| word & 0xffff).sum();
                *value = (std * ((f64::from(sum) + 6.0) / 65_536.0 - 6.0)) as f32;
            }
        }
    }
}

/// What [`perturb`] adds to an element's position before it hashes that.
pub fn perturbation_key(name: &str, seed: u64) -> u64 {
    digest::mix(digest::of_text(name) ^ seed)
}

/// Moves each value up or down by `relative` of its size, in a direction that `seed` decides.
pub fn perturb(name: &str, values: &mut [f32], seed: u64, relative: f64) {
    let key = perturbation_key(name, seed);
    for (position, value) in values.iter_mut().enumerate() {
        let sign = if digest::mix(key.wrapping_add(position as u64)) & 1 == 0 { 1.0 } else { -1.0 };
        *value = (f64::from(*value) * (1.0 + sign * relative)) as f32;
    }
}

/// Writes a perturbed f32 copy of some weights, of any architecture, as one file.
pub fn write_perturbed(
    files: &[PathBuf],
    to: &Path,
    seed: u64,
    relative: f64,
) -> Result<(), SpecError> {
    let weights = TensorSet::open(files)?;
    let perturbed = weights.names().map(|name| {
        let mut tensor = weights.read(name)?;
        perturb(name, &mut tensor.values, seed, relative);
        Ok((name.to_owned(), tensor))
    });
    write_tensors(to, &perturbed.collect::<Result<Vec<_>, SpecError>>()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drawn_checkpoint_opens_and_depends_on_its_seed_alone() {
        let config = ModelConfig::preset("deepseek-tiny").unwrap();
        let files = [0, 0, 1].map(|seed| {
            let folder = tempfile::tempdir().unwrap();
            Checkpoint::draw(&config, seed, folder.path()).unwrap();
            std::fs::read(&Checkpoint::open(folder.path()).unwrap().files[0]).unwrap()
        });
        assert!(files[0] == files[1] && files[0] != files[2]);
    }

    #[test]
    fn pieces_have_the_bits_of_one_draw_after_another() {
        let config = ModelConfig::preset("llama-tiny").unwrap();
        let param =
            Param { shape: vec![2 * PIECE_ELEMENTS + 301], ..config.table().params[0].clone() };
        let mut random = ChaCha8Rng::seed_from_u64(7);
        random.set_stream(digest::of_text(&param.name));
        for value in param.draw(&config, 7).values {
            let sum: u32 = random.random::<[u16; 12]>().into_iter().map(u32::from).sum();
            assert_eq!(value, (config.init_std * ((f64::from(sum) + 6.0) / 65_536.0 - 6.0)) as f32);
        }
    }

    #[test]
    fn weights_have_the_configured_spread() {
        let config = ModelConfig::preset("llama-tiny").unwrap();
        let values = config.table().params[0].draw(&config, 0).values;
        let variance = values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32;
        assert!((variance.sqrt() - 0.02).abs() < 5e-4);
    }
}
