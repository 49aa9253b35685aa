//! Makes a run follow another's record: its weights before each step, and then its gradients.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use parity_judge::attached::ShadowGap;
use parity_schema::record_folder::{TensorKind, UPDATED};
use parity_spec::{HostTensor, TensorSet, digest};

use crate::backend::rounded;
use crate::error::Result;
use crate::folder::INITIAL;
use crate::params::{Gradient, Weight, Writes};
use crate::plan::Orders;

/// With no leader and no perturbation in its orders, it does nothing.
#[derive(Default)]
pub(crate) struct Shadow {
    /// By name, what the perturbation has added to each trained weight.
    shifts: BTreeMap<String, Vec<f32>>,
}

/// A record's tensors of one kind and step, which a PyTorch arm may have in several files.
fn open(folder: &Path, kind: &str, step: i64) -> Result<TensorSet> {
    let prefix = format!("step-{step}.");
    let entries = folder.join(kind).read_dir().into_iter().flatten().flatten();
    let of_step = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    Ok(TensorSet::open(&Vec::<PathBuf>::from_iter(of_step.map(|entry| entry.path())))?)
}

/// A tensor that is missing, or has another shape, is the judge's to report.
fn read_like(set: &TensorSet, name: &str, like: &HostTensor) -> Result<Option<HostTensor>> {
    Ok((set.shape(name) == Some(&like.shape)).then(|| set.read(name)).transpose()?)
}

/// Multiplies each value by 1 plus `size` times a draw that is about normal, and that `what` decides.
fn perturb(values: &mut [f32], size: f64, what: &str) {
    let key = digest::of_text(what);
    for (index, value) in (0..).zip(values) {
        let bits = digest::mix(key.wrapping_add(index));
        let uniforms =
            (0..4).map(|part| f64::from((bits >> (16 * part)) as u16) / f64::from(u16::MAX));
        let draw = (uniforms.sum::<f64>() - 2.0) * 3.0_f64.sqrt();
        *value = (f64::from(*value) * (1.0 + size * draw)) as f32;
    }
}

/// The record folder that this step takes its tensors from.
fn followed(orders: &Orders, step: i64) -> Option<&Path> {
    orders.leader.as_deref().filter(|_| orders.follows && step <= orders.kept_steps)
}

impl Shadow {
    /// The weights that `step` is to start from, where they are not the run's `own`.
    pub(crate) fn begin(&mut self, orders: &Orders, step: i64, own: &[Weight]) -> Result<Writes> {
        let leader = match (&orders.leader, followed(orders, step)) {
            (Some(leader), _) if step == 1 && leader.join(INITIAL).exists() => {
                open(leader, INITIAL, 1)?
            }
            (Some(leader), _) if step == 1 => open(leader, TensorKind::Weights.folder(), 1)?,
            (_, Some(leader)) => open(leader, UPDATED, step - 1)?,
            _ => TensorSet::default(),
        };
        let mut writes = Writes::new();
        for &Weight { ref name, is_trained, dtype, ref tensor } in own {
            let led =
                read_like(&leader, name, tensor)?.filter(|_| !orders.constants.contains(name));
            let mut due = led.unwrap_or_else(|| tensor.clone());
            due.values.iter_mut().for_each(|value| *value = rounded(*value, dtype));
            // A weight that never changes is moved once, and stays so.
            if let Some(noise) = orders.perturbation.filter(|_| is_trained || step == 1) {
                let clean = due.values.clone();
                perturb(
                    &mut due.values,
                    noise.weights,
                    &format!("{} {step} weight {name}", noise.seed),
                );
                due.values.iter_mut().for_each(|value| *value = rounded(*value, dtype));
                let shift = due.values.iter().zip(clean).map(|(noisy, clean)| noisy - clean);
                self.shifts.extend(is_trained.then(|| (name.clone(), shift.collect())));
            }
            // Equal values are left alone, since an fp64 weight has more digits than its record.
            if due != *tensor {
                writes.insert(name.clone(), due);
            }
        }
        Ok(writes)
    }

    pub(crate) fn has_moved_weights(&self) -> bool {
        !self.shifts.is_empty()
    }

    /// Takes the perturbation out of `weights`, so that the update starts where the leader's did.
    pub(crate) fn restore(&mut self, weights: &mut [Weight]) -> Writes {
        let mut writes = Writes::new();
        for Weight { name, tensor, .. } in weights {
            let Some(shift) = self.shifts.remove(name) else { continue };
            tensor.values.iter_mut().zip(shift).for_each(|(value, shift)| *value -= shift);
            writes.insert(name.clone(), tensor.clone());
        }
        writes
    }
}

/// The leader's gradients, if this step follows it.
pub(crate) fn leaders_gradients(orders: &Orders, step: i64, own: &[Gradient]) -> Result<Writes> {
    let Some(leader) = followed(orders, step) else { return Ok(Writes::new()) };
    let leader = open(leader, TensorKind::Gradients.folder(), step)?;
    let mut writes = Writes::new();
    for Gradient { name, dtype, tensor } in own {
        let Some(mut due) = read_like(&leader, name, tensor)? else { continue };
        // burn does not update a weight that has no gradient, and would if it were given zeros.
        if dtype.is_none() && due == *tensor {
            continue;
        }
        if let Some(noise) = orders.perturbation {
            perturb(
                &mut due.values,
                noise.gradients,
                &format!("{} {step} gradient {name}", noise.seed),
            );
        }
        writes.insert(name.clone(), due);
    }
    Ok(writes)
}

/// How far a step's tensors of one `kind` are from those in the record folder `reference`.
pub(crate) fn gaps(
    reference: &Path,
    kind: &str,
    step: i64,
    own: &[(String, HostTensor)],
) -> Result<Vec<(String, ShadowGap)>> {
    let reference = open(reference, kind, step)?;
    let mut gaps = Vec::new();
    for (name, tensor) in own {
        let first = read_like(&reference, name, tensor)?;
        let gap = first.and_then(|first| ShadowGap::between(&first, tensor));
        gaps.extend(gap.map(|gap| (name.clone(), gap)));
    }
    Ok(gaps)
}
