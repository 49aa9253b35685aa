//! The tape: ops record their backwards as they run, and the tape replays them in reverse.
//!
//! A backward keeps the [`Slot`] of a weight and never the weight, so a gathered buffer can be
//! freed after forward and gathered again before backward.

use std::collections::BTreeMap;
use std::ops::Range;

use parity_kernels::{DType, Out, Tensor};

use crate::{Across, Failure, Microbatch, Numerics, Observer, Peers, Place, Rows, Slot, Tap};

/// What a rank brings to a forward or a backward pass.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    /// Runs its collectives.
    pub peers: &'a dyn Peers,
    /// Sees its routing and taps, and supplies its buffers.
    pub observer: &'a dyn Observer,
    /// Where each parameter's slice lies, by its full name in the checkpoint.
    pub slots: &'a BTreeMap<String, Slot>,
    /// Each unit's flat weights, where they are gathered.
    pub weights: &'a [Option<Tensor>],
    /// The tokens that it computes on.
    pub batch: &'a Microbatch,
    /// The types that it computes and sums in.
    pub numerics: Numerics,
    /// Whether tp ranks split the residual stream's tokens.
    pub sequence_parallel: bool,
    /// Whether the loss is found without gathering the logits over tp.
    pub loss_parallel: bool,
}

impl Pass<'_> {
    pub(crate) fn weight(&self, slot: Slot) -> Tensor {
        self.weights[slot.unit]
            .as_ref()
            .expect("a unit is gathered before it runs")
            .window(slot.offset, slot.shape)
    }

    /// How tp ranks split the microbatch's tokens, where they do.
    pub(crate) fn token_split(&self) -> Rows {
        Rows { total: self.batch.inputs.len(), granule: self.numerics.granule() }
    }

    /// This rank's tokens: its share if `split` among tp ranks, else all of them.
    pub(crate) fn tokens(&self, split: bool) -> Range<usize> {
        let Place { index, size } = self.peers.place(Across::Tensor);
        if split { self.token_split().part(size, index) } else { 0..self.batch.inputs.len() }
    }

    /// The tokens of the residual stream that this rank holds.
    pub fn residual_tokens(&self) -> Range<usize> {
        self.tokens(self.sequence_parallel)
    }
}

/// What a backward remembers of a value.
#[derive(Clone, Copy)]
pub(crate) struct Node {
    id: usize,
    pub(crate) shape: [usize; 2],
    /// Whether other ranks hold further terms of its gradient, which is then kept unrounded.
    pub(crate) shared: bool,
}

/// A value on the tape.
#[derive(Clone)]
pub(crate) struct Var {
    pub(crate) node: Node,
    pub(crate) value: Tensor,
}

/// One rank's term of a sum. Only an exchange can make a [`Var`] of it.
pub(crate) struct Partial(pub(crate) Var);

type Step = Box<dyn FnOnce(&mut Backward) -> Result<(), Failure>>;

pub(crate) struct Graph<'a> {
    pub(crate) pass: Pass<'a>,
    /// What the names of this part's parameters start with.
    prefix: String,
    /// How deep in the model this part is: the embedding is 0.
    depth: usize,
    steps: Vec<Step>,
    nodes: usize,
    taps: usize,
}

impl<'a> Graph<'a> {
    pub(crate) fn new(pass: Pass<'a>, prefix: String, depth: usize) -> Self {
        Self { pass, prefix, depth, steps: Vec::new(), nodes: 0, taps: 0 }
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(crate) fn slot(&self, module: &str) -> Slot {
        self.pass.slots[&format!("{}{module}.weight", self.prefix)]
    }

    pub(crate) fn bias_slot(&self, module: &str) -> Option<Slot> {
        self.pass.slots.get(&format!("{}{module}.bias", self.prefix)).copied()
    }

    pub(crate) fn leaf(&mut self, value: Tensor) -> Var {
        let node = Node { id: self.nodes, shape: value.shape(), shared: false };
        self.nodes += 1;
        Var { node, value }
    }

    /// Records `value`, and what to do with its gradient.
    pub(crate) fn record(
        &mut self,
        value: Tensor,
        backward: impl FnOnce(&mut Backward, Tensor) -> Result<(), Failure> + 'static,
    ) -> Var {
        let var = self.leaf(value);
        let id = var.node.id;
        self.steps.push(Box::new(move |state| {
            let grad = state.grads[id].take().expect("every value reaches the loss");
            backward(state, grad)
        }));
        var
    }

    /// Shows the observer an op's output, and later its gradient. `first_column` is given where
    /// tp ranks hold columns of every token; otherwise the value is in the residual stream.
    pub(crate) fn tap(
        &mut self,
        op: &str,
        var: &Var,
        first_column: Option<usize>,
    ) -> Result<(), Failure> {
        self.taps += 1;
        let Pass { observer, peers, sequence_parallel, .. } = self.pass;
        let is_copy =
            first_column.is_none() && !sequence_parallel && peers.place(Across::Tensor).index > 0;
        if is_copy || !observer.wants_taps() {
            return Ok(());
        }
        let first_token = self.pass.tokens(first_column.is_none() && sequence_parallel).start;
        let op = self.full_name(op);
        let order = (self.depth, self.taps);
        let first_column = first_column.unwrap_or(0);
        let show = move |observer: &dyn Observer, gradient, tensor: &Tensor| {
            observer.tap(Tap { op: &op, order, gradient, first_token, first_column, tensor })
        };
        show(observer, false, &var.value)?;
        let id = var.node.id;
        self.steps.push(Box::new(move |state| match &state.grads[id] {
            Some(grad) => show(state.pass.observer, true, grad),
            None => Ok(()),
        }));
        Ok(())
    }

    pub(crate) fn finish(self, input: Option<&Var>, output: &Var) -> Tape {
        Tape {
            steps: self.steps,
            nodes: self.nodes,
            input: input.map(|var| var.node.id),
            output: output.node.id,
        }
    }
}

/// The backward of one part of a model, for one microbatch.
pub struct Tape {
    steps: Vec<Step>,
    nodes: usize,
    input: Option<usize>,
    output: usize,
}

impl Tape {
    /// Adds to each unit's flat `gradients`, and returns the input's gradient if there is an input.
    pub fn backward(
        self,
        pass: Pass,
        gradients: &mut [Option<Tensor>],
        grad: Tensor,
    ) -> Result<Option<Tensor>, Failure> {
        let mut state = Backward { pass, gradients, grads: vec![None; self.nodes] };
        state.grads[self.output] = Some(grad);
        for step in self.steps.into_iter().rev() {
            step(&mut state)?;
        }
        Ok(self.input.and_then(|id| state.grads[id].take()))
    }
}

pub(crate) struct Backward<'a> {
    pub(crate) pass: Pass<'a>,
    gradients: &'a mut [Option<Tensor>],
    grads: Vec<Option<Tensor>>,
}

impl Backward<'_> {
    pub(crate) fn gradient(&mut self, slot: Slot) -> Out<'_> {
        self.gradients[slot.unit]
            .as_mut()
            .expect("a unit has a gradient before it runs")
            .window_mut(slot.offset, slot.shape)
    }

    /// Adds all the rows of `terms` to a vector's gradient.
    pub(crate) fn add_over_tokens(&mut self, slot: Slot, terms: &Tensor) {
        // As a product with ones, this sum has the pieces that every other over tokens has.
        let rows = terms.rows();
        let ones = terms.device().from_f64(&vec![1.0; rows], [1, rows], terms.dtype());
        let piece = self.pass.numerics.granule();
        ones.plain().add_product_to(terms.plain(), self.gradient(slot), piece);
    }

    /// The type in which an op should hand `node` its gradient.
    pub(crate) fn grad_type(&self, node: Node) -> DType {
        if node.shared { self.pass.numerics.accumulator() } else { self.pass.numerics.activations }
    }

    pub(crate) fn add(&mut self, node: Node, grad: Tensor) {
        let sum = match self.grads[node.id].take() {
            Some(sum) => sum.plus(&grad),
            None => grad,
        };
        self.grads[node.id] = Some(sum);
    }
}
