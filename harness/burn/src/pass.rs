//! One forward and backward: its batch, its loss, and what passes between its modules.

use std::any::Any;
use std::cell::RefCell;

use burn_core::tensor::backend::{AutodiffBackend, Backend};
use burn_core::tensor::{BasicOps, DType, Int, Tensor, TensorData};
use parity_spec::digest;
use parity_spec::sampling::Key;

use crate::error::unrecordable;
use crate::params::to_host;
use crate::run::Run;
use crate::samples::{Excerpt, Site, lowest};

thread_local! {
    /// burn-train runs each device's passes on a thread of its own.
    static OPEN: RefCell<OpenPass> = RefCell::default();
}

/// A pass counts only once it reaches backward, which one that only evaluates never does.
#[derive(Default)]
struct OpenPass {
    batch: Batch,
    taps: Vec<Tap>,
    excerpts: Vec<Excerpt>,
}

#[derive(Default)]
pub(crate) struct Batch {
    /// The digest and the length of each document, or of each row that is not of tokens.
    pub(crate) rows: Vec<(u64, usize)>,
    row_keys: Vec<Key>,
    /// Empty unless the rows are of tokens.
    pub(crate) token_keys: Vec<Key>,
}

/// A site whose gradient is wanted.
struct Tap {
    site: Site,
    /// The keys that are sampled, each with its row.
    chosen: Vec<(Key, usize)>,
    /// Zeros that were added to the output. burn keeps the gradients of such leaves alone.
    leaf: Box<dyn Any>,
}

pub(crate) struct Pass {
    pub(crate) batch: Batch,
    pub(crate) loss: f64,
    pub(crate) loss_dtype: DType,
    /// Outputs in forward's order, and then gradients in backward's.
    pub(crate) excerpts: Vec<Excerpt>,
}

impl Batch {
    fn of_floats(values: &[f32], width: usize) -> Self {
        let rows =
            Vec::from_iter(values.chunks(width).map(|row| (digest::of_floats(0, row), width)));
        let row_keys = rows.iter().map(|&(row, _)| Key::of_row(row)).collect();
        Self { rows, row_keys, token_keys: Vec::new() }
    }

    fn of_tokens(ids: &[u32], width: usize, document_end: Option<u32>) -> Self {
        let mut batch = Self::default();
        for row in ids.chunks(width) {
            batch.row_keys.push(Key::of_row(digest::of_ids(0, row)));
            for document in row.split_inclusive(|&id| Some(id) == document_end) {
                let sum = digest::of_ids(0, document);
                batch.rows.push((sum, document.len()));
                batch.token_keys.extend((0..document.len()).map(|place| Key::of_token(sum, place)));
            }
        }
        batch
    }

    /// Those of the tokens or else of the rows, whichever the first dimensions of `shape` run over.
    fn keys_for(&self, shape: &[usize]) -> Option<&[Key]> {
        let leading = |count: usize| shape[..count].iter().product::<usize>();
        let fits = |keys: &&Vec<Key>| (1..=shape.len()).any(|count| leading(count) == keys.len());
        [&self.token_keys, &self.row_keys].into_iter().find(fits).map(Vec::as_slice)
    }
}

/// Call this before each forward with the batch: token ids, or any tensor with a row for each sample.
/// `parity` can then tell if the arms had the same data, however they split or order it.
pub fn saw<B: Backend, const D: usize, K: BasicOps<B>>(inputs: &Tensor<B, D, K>) {
    let Some(run) = Run::current().filter(|_| B::ad_enabled(&inputs.device())) else { return };
    let Some(document_end) = run.with(|ledger| Ok(ledger.plan.document_end)) else { return };
    let dims = inputs.dims();
    let width = dims.iter().skip(usize::from(D > 1)).product::<usize>().max(1);
    let data = inputs.to_data();
    let batch = if data.dtype.is_float() {
        Batch::of_floats(&Vec::from_iter(data.iter::<f32>()), width)
    } else {
        let ids = Vec::from_iter(data.iter::<i64>().map(|id| id as u32));
        Batch::of_tokens(&ids, width, document_end)
    };
    OPEN.set(OpenPass { batch, ..OpenPass::default() });
}

fn excerpt<B: Backend>(site: Site, chosen: &[(Key, usize)], table: Tensor<B, 2>) -> Excerpt {
    let rows = Vec::from_iter(chosen.iter().map(|&(_, row)| row as i64));
    let rows =
        Tensor::<B, 1, Int>::from_data(TensorData::new(rows, [chosen.len()]), &table.device());
    Excerpt::new(site, chosen, &to_host(table.select(0, rows)).values)
}

/// Marks the output of a module, which must have the batch first. Go on with the tensor that comes back.
///
/// A sample of it and of its gradient is compared, so that a finding can name the module where two
/// arms first part. It needs [`saw`].
pub fn tap<B: Backend, const D: usize>(module: &str, output: Tensor<B, D>) -> Tensor<B, D> {
    let Some(run) = Run::current().filter(|_| B::ad_enabled(&output.device())) else {
        return output;
    };
    let shape = output.dims();
    let keys = OPEN.with_borrow(|pass| pass.batch.keys_for(&shape).map(<[Key]>::to_vec));
    let sampling = run.with(|ledger| match keys {
        Some(keys) => Ok((keys, ledger.is_sampled())),
        None => unrecordable(format!(
            "`{module}` has the shape {shape:?}, which does not begin with the rows or the tokens that \
             `saw` was given; call `saw` before forward, and tap tensors that have the batch first"
        )),
    });
    let Some((keys, is_sampled)) = sampling.filter(|(keys, _)| !keys.is_empty()) else {
        return output;
    };

    // Added at every step, since one more node may change the order of backward's sums.
    let width = output.shape().num_elements() / keys.len();
    let table = output.clone().detach().reshape([keys.len(), width]);
    let leaf = table.zeros_like().require_grad();
    if is_sampled {
        OPEN.with_borrow_mut(|pass| {
            let occurrence = pass.taps.iter().filter(|tap| tap.site.module == module).count();
            let site = Site { module: module.into(), occurrence, width, is_gradient: false };
            let chosen = lowest(&keys);
            pass.excerpts.push(excerpt(site.clone(), &chosen, table));
            pass.taps.push(Tap { site, chosen, leaf: Box::new(leaf.clone()) });
        });
    }
    output + leaf.reshape(shape)
}

/// Call this in place of `loss.backward()`. A step's loss is the sum of those that it was called on.
pub fn backward<B: AutodiffBackend, const D: usize>(loss: &Tensor<B, D>) -> B::Gradients {
    let gradients = loss.backward();
    let Some(run) = Run::current() else { return gradients };
    let OpenPass { batch, taps, mut excerpts } = OPEN.take();
    for Tap { site, chosen, leaf } in taps.into_iter().rev() {
        let gradient = leaf.downcast_ref::<Tensor<B, 2>>().and_then(|leaf| leaf.grad(&gradients));
        let site = Site { is_gradient: true, ..site };
        excerpts.extend(gradient.map(|gradient| excerpt(site, &chosen, gradient)));
    }
    run.with(|ledger| {
        let value = loss.to_data().iter::<f64>().sum();
        ledger.add_pass(Pass { batch, loss: value, loss_dtype: loss.dtype(), excerpts });
        Ok(())
    });
    gradients
}
