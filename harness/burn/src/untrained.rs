//! Follows the tensors that no optimizer trains: constants, frozen weights and running state.

use std::collections::BTreeMap;

use parity_judge::attached::State;
use parity_spec::{HostTensor, digest};

use crate::params::{Weight, Writes};

#[derive(Default)]
pub(crate) struct Untrained {
    /// The digest of its own value, for each that was given the other arm's.
    replaced: BTreeMap<String, u64>,
    /// The digest that each started from.
    started: BTreeMap<String, u64>,
    /// Those that have changed since.
    pub(crate) state: State,
}

fn digest_of(tensor: &HostTensor) -> u64 {
    digest::of_floats(0, &tensor.values)
}

impl Untrained {
    pub(crate) fn new(own: &[Weight], writes: &Writes) -> Self {
        let mut untrained = Self::default();
        for Weight { name, tensor, .. } in own.iter().filter(|weight| !weight.is_trained) {
            let written = writes.get(name);
            untrained.started.insert(name.clone(), digest_of(written.unwrap_or(tensor)));
            if written.is_some() {
                untrained.replaced.insert(name.clone(), digest_of(tensor));
            }
        }
        untrained
    }

    pub(crate) fn update(&mut self, weights: &[Weight]) {
        let has_changed = |weight: &&Weight| {
            self.started.get(&weight.name).is_some_and(|&it| it != digest_of(&weight.tensor))
        };
        let changed = weights.iter().filter(has_changed);
        self.state = changed.map(|weight| (weight.name.clone(), weight.tensor.clone())).collect();
    }

    pub(crate) fn has_replaced(&self) -> bool {
        !self.replaced.is_empty()
    }

    /// Those that were replaced, and that `rerun` made alike, so that they were not drawn at random.
    pub(crate) fn constants(&self, rerun: &Self) -> Vec<String> {
        let alike =
            self.replaced.iter().filter(|(name, own)| rerun.replaced.get(*name) == Some(own));
        alike.map(|(name, _)| name.clone()).collect()
    }
}
