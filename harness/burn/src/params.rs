//! A module's weights and gradients on the host, by name, through burn's visitors.

use std::collections::{BTreeMap, HashMap, HashSet};

use burn_core::module::{AutodiffModule, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn_core::tensor::backend::{AutodiffBackend, Backend};
use burn_core::tensor::{DType, Tensor, TensorData};
use burn_optim::GradientsParams;
use parity_spec::{HostTensor, digest};

use crate::error::{Result, unrecordable};

/// What a module's tensors are called in a record and in a seed, and how they are laid out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Names {
    /// The path of fields, such as `layers.0.norm.gamma`, with each tensor as it is.
    #[default]
    Burn,
    /// The same paths as PyTorch would have them: a norm has a `weight` and a `bias`, and a `Linear`'s
    /// weight is transposed. It suits a scenario's checkpoint, and a PyTorch arm.
    PyTorch,
}

#[derive(Clone, Default)]
pub(crate) struct Naming {
    pub(crate) names: Names,
    /// What the other arm calls those that it names otherwise.
    pub(crate) renamed: BTreeMap<String, String>,
}

pub(crate) struct Weight {
    pub(crate) name: String,
    pub(crate) is_trained: bool,
    pub(crate) dtype: DType,
    pub(crate) tensor: HostTensor,
}

/// Of a trained weight.
pub(crate) struct Gradient {
    pub(crate) name: String,
    /// `None` if backward gave it none. Its tensor is then zeros.
    pub(crate) dtype: Option<DType>,
    pub(crate) tensor: HostTensor,
}

/// By name, the values that take the place of a module's own.
pub(crate) type Writes = BTreeMap<String, HostTensor>;

/// Where a visitor is: each field on the way, with the kind of container that has it.
struct Path<'a> {
    naming: &'a Naming,
    fields: Vec<(String, String)>,
}

impl<'a> Path<'a> {
    fn new(naming: &'a Naming) -> Self {
        Self { naming, fields: Vec::new() }
    }

    fn as_pytorch(&self) -> Option<(&str, &str)> {
        let (field, container) =
            self.fields.last().filter(|_| self.naming.names == Names::PyTorch)?;
        Some((field, container))
    }

    fn name(&self) -> String {
        let mut fields = Vec::from_iter(self.fields.iter().map(|(field, _)| field.as_str()));
        let of_norm = self.as_pytorch().filter(|(_, container)| container.ends_with("Norm"));
        match (of_norm, fields.last_mut()) {
            (Some(("gamma", _)), Some(last)) => *last = "weight",
            (Some(("beta", _)), Some(last)) => *last = "bias",
            _ => {}
        }
        let name = fields.join(".");
        self.naming.renamed.get(&name).cloned().unwrap_or(name)
    }

    /// That is done on the host, since a view's strides could lead a kernel to add in another order.
    fn is_transposed(&self, dimensions: usize) -> bool {
        self.as_pytorch() == Some(("weight", "Struct:Linear")) && dimensions == 2
    }

    fn read<B: Backend, const D: usize>(&self, tensor: Tensor<B, D>) -> HostTensor {
        let host = to_host(tensor);
        if self.is_transposed(D) { transposed(&host) } else { host }
    }

    /// On the device of `like`, and in its dtype.
    fn upload<B: Backend, const D: usize>(
        &self,
        host: &HostTensor,
        like: &Tensor<B, D>,
    ) -> Tensor<B, D> {
        let values =
            if self.is_transposed(D) { transposed(host).values } else { host.values.clone() };
        Tensor::from_data(TensorData::new(values, like.shape()), (&like.device(), like.dtype()))
    }
}

fn transposed(HostTensor { shape, values }: &HostTensor) -> HostTensor {
    let [rows, columns] = [shape[0], shape[1]];
    let column = |first: usize| values.iter().skip(first).step_by(columns).copied();
    HostTensor { shape: vec![columns, rows], values: (0..columns).flat_map(column).collect() }
}

pub(crate) fn to_host<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> HostTensor {
    let shape = tensor.dims().to_vec();
    HostTensor { shape, values: tensor.into_data().iter::<f32>().collect() }
}

/// What is done with each float parameter. A tied one comes once, under its first name.
trait Visit<B: AutodiffBackend> {
    fn visit<const D: usize>(&mut self, path: &Path, id: ParamId, weight: Tensor<B, D>);

    /// For each further field that has a tied one.
    fn visit_copy<const D: usize>(&mut self, _: &Path, _: ParamId, _: Tensor<B, D>) {}
}

struct Visitor<'a, V> {
    path: Path<'a>,
    seen: HashSet<ParamId>,
    each: V,
}

impl<B: AutodiffBackend, V: Visit<B>> ModuleVisitor<B> for Visitor<'_, V> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.fields.push((name.into(), container.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.fields.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        if self.seen.insert(param.id) {
            self.each.visit(&self.path, param.id, param.val());
        } else {
            self.each.visit_copy(&self.path, param.id, param.val());
        }
    }
}

impl<B: AutodiffBackend> Visit<B> for Vec<Weight> {
    fn visit<const D: usize>(&mut self, path: &Path, _: ParamId, weight: Tensor<B, D>) {
        self.push(Weight {
            name: path.name(),
            is_trained: weight.is_require_grad(),
            dtype: weight.dtype(),
            tensor: path.read(weight.inner()),
        });
    }
}

/// Looks for two fields that have one parameter, and different values.
struct CopyChecker<B: AutodiffBackend> {
    firsts: HashMap<ParamId, (String, Tensor<B::InnerBackend, 1>)>,
    parted: Option<[String; 2]>,
}

impl<B: AutodiffBackend> Visit<B> for CopyChecker<B> {
    fn visit<const D: usize>(&mut self, path: &Path, id: ParamId, weight: Tensor<B, D>) {
        self.firsts.insert(id, (path.name(), weight.inner().reshape([-1])));
    }

    fn visit_copy<const D: usize>(&mut self, path: &Path, id: ParamId, weight: Tensor<B, D>) {
        let Some((name, first)) = self.firsts.get(&id) else { return };
        let [first, copy] = [to_host(first.clone()), to_host(weight.inner())]
            .map(|host| digest::of_floats(0, &host.values));
        if first != copy {
            self.parted = Some([name.clone(), path.name()]);
        }
    }
}

/// There is a part for each device, and a gradient is the sum of its parts.
struct GradientReader<'a, 'p> {
    parts: &'a [&'p mut GradientsParams],
    read: Vec<Gradient>,
}

impl<B: AutodiffBackend> Visit<B> for GradientReader<'_, '_> {
    fn visit<const D: usize>(&mut self, path: &Path, id: ParamId, weight: Tensor<B, D>) {
        if !weight.is_require_grad() {
            return;
        }
        let weight = weight.inner();
        let parts = self.parts.iter().filter_map(|part| part.get::<B::InnerBackend, D>(id));
        let sum = parts.map(|part| part.to_device(&weight.device())).reduce(Tensor::add);
        let dtype = sum.as_ref().map(Tensor::dtype);
        let tensor = path.read(sum.unwrap_or_else(|| weight.zeros_like()));
        self.read.push(Gradient { name: path.name(), dtype, tensor });
    }
}

struct GradientWriter<'a, 'p> {
    parts: &'a mut [&'p mut GradientsParams],
    writes: &'a Writes,
}

impl<B: AutodiffBackend> Visit<B> for GradientWriter<'_, '_> {
    fn visit<const D: usize>(&mut self, path: &Path, id: ParamId, weight: Tensor<B, D>) {
        let Some(values) = self.writes.get(&path.name()) else { return };
        let gradient = path.upload(values, &weight.inner());
        for part in self.parts.iter_mut() {
            part.remove::<B::InnerBackend, D>(id);
        }
        if let Some(first) = self.parts.first_mut() {
            first.register(id, gradient);
        }
    }
}

struct WeightWriter<'a> {
    path: Path<'a>,
    writes: &'a Writes,
    /// The copies of a tied weight must stay one node of the graph.
    written: HashMap<ParamId, Box<dyn std::any::Any>>,
}

impl<B: AutodiffBackend> ModuleMapper<B> for WeightWriter<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.fields.push((name.into(), container.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.fields.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        let (id, mut weight, mapper) = param.consume();
        if let Some(tied) = self.written.get(&id).and_then(|it| it.downcast_ref::<Tensor<B, D>>()) {
            weight = tied.clone();
        } else if let Some(values) = self.writes.get(&self.path.name()) {
            weight = self.path.upload(values, &weight).set_require_grad(weight.is_require_grad());
            self.written.insert(id, Box::new(weight.clone()));
        }
        Param::from_mapped_value(id, weight, mapper)
    }
}

impl Naming {
    fn visit<B: AutodiffBackend, V: Visit<B>>(
        &self,
        module: &impl AutodiffModule<B>,
        each: V,
    ) -> V {
        let mut visitor = Visitor { path: Path::new(self), seen: HashSet::new(), each };
        module.visit(&mut visitor);
        visitor.each
    }

    pub(crate) fn weights<B: AutodiffBackend>(
        &self,
        module: &impl AutodiffModule<B>,
    ) -> Vec<Weight> {
        self.visit(module, Vec::new())
    }

    /// A tied weight is recorded once, so a copy that differed would go unseen.
    pub(crate) fn check_ties<B: AutodiffBackend>(
        &self,
        module: &impl AutodiffModule<B>,
    ) -> Result<()> {
        let checker = self.visit(module, CopyChecker { firsts: HashMap::new(), parted: None });
        let Some([first, copy]) = checker.parted else { return Ok(()) };
        unrecordable(format!(
            "`{first}` and `{copy}` are one parameter, and have different values. burn updates only \
             the first, and draws each anew if it was cloned before its first use; keep a tied weight \
             in one field, or copy it again after each step"
        ))
    }

    pub(crate) fn gradients<B: AutodiffBackend>(
        &self,
        module: &impl AutodiffModule<B>,
        parts: &[&mut GradientsParams],
    ) -> Vec<Gradient> {
        self.visit(module, GradientReader { parts, read: Vec::new() }).read
    }

    /// Each of the `writes` must have the shape of the gradient that it replaces.
    pub(crate) fn write_gradients<B: AutodiffBackend>(
        &self,
        module: &impl AutodiffModule<B>,
        parts: &mut [&mut GradientsParams],
        writes: &Writes,
    ) {
        self.visit(module, GradientWriter { parts, writes });
    }

    pub(crate) fn write_weights<B: AutodiffBackend, M: AutodiffModule<B>>(
        &self,
        module: M,
        writes: &Writes,
    ) -> M {
        if writes.is_empty() {
            return module;
        }
        module.map(&mut WeightWriter { path: Path::new(self), writes, written: HashMap::new() })
    }
}
