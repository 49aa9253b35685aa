//! The other forms in which transformers loads a model's weights.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::first_layers::layer_of;
use crate::{ModelConfig, Param, Site, SpecError, Table, TensorSet};

pub(crate) const HEAD: &str = "lm_head.weight";

/// Where a parameter lies in a stored tensor of another name.
pub(crate) struct Part {
    pub(crate) tensor: String,
    /// What the config calls for in that tensor.
    pub(crate) shape: Vec<usize>,
    /// The parameter's first element in it.
    start: usize,
}

impl Table {
    /// Opens a checkpoint's files. Each parameter has its own name, in whichever form it is stored.
    pub fn open_weights(&self, files: &[PathBuf]) -> Result<TensorSet, SpecError> {
        let mut weights = TensorSet::open(files)?;
        for param in &self.params {
            if let Some(part) = self.stored_part(param, &weights)
                && weights.shape(&part.tensor) == Some(&part.shape)
            {
                weights.add_view(&param.name, &param.shape, &part.tensor, part.start)?;
            }
        }
        Ok(weights)
    }

    /// `None` if the parameter is stored under its own name, or not at all.
    pub(crate) fn stored_part(&self, param: &Param, weights: &TensorSet) -> Option<Part> {
        if weights.shape(&param.name).is_some() {
            return None;
        }
        let part = match param.site {
            Site::Tied => Part { tensor: HEAD.into(), shape: param.shape.clone(), start: 0 },
            _ => fused_expert(param, self.routing()?.experts)?,
        };
        weights.shape(&part.tensor).map(|_| part)
    }
}

/// All of a layer's experts are stacked, and each one's gate lies above its up projection.
fn fused_expert(param: &Param, experts: usize) -> Option<Part> {
    let expert = param.expert?;
    let (module, projection) = param.name.rsplit_once(&format!(".{expert}."))?;
    let (fused, parts, index) = match projection {
        "gate_proj.weight" => ("gate_up_proj", 2, 0),
        "up_proj.weight" => ("gate_up_proj", 2, 1),
        _ => ("down_proj", 1, 0),
    };
    let [rows, columns] = param.matrix();
    Some(Part {
        tensor: format!("{module}.{fused}"),
        shape: vec![experts, parts * rows, columns],
        start: (expert * parts + index) * rows * columns,
    })
}

/// The tensors of multi-token prediction, which transformers does not load. Their layers follow the
/// model's own, and are known by the config's count of them or by their `eh_proj`.
pub(crate) fn predictor_tensors<'a>(
    config: &ModelConfig,
    weights: &'a TensorSet,
) -> BTreeSet<&'a str> {
    let declared = config.json["num_nextn_predict_layers"].as_u64().unwrap_or(0) as usize;
    let extra_layer = |name| layer_of(name).map(|(_, it)| it).filter(|&it| it >= config.layers);
    let marked = weights.names().filter(|name| name.contains(".eh_proj."));
    let marked: BTreeSet<usize> = marked.filter_map(extra_layer).collect();
    let is_predictor = |layer: usize| match marked.is_empty() {
        true => layer - config.layers < declared,
        false => marked.contains(&layer),
    };
    let is_its_tensor = |name: &&'a str| {
        name.split('.').any(|part| part == "mtp") || extra_layer(name).is_some_and(is_predictor)
    };
    weights.names().filter(is_its_tensor).collect()
}
