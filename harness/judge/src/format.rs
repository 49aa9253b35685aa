//! What rounding does in each number format that a trainer is seen to use. docs/compare.md says how
//! the figures were chosen.
//!
//! A [`Precision`] is what an arm declares. A [`Format`] is observed, and there are more of them.

use parity_schema::arm::Precision;
use parity_schema::judged::Dtypes;
use parity_schema::record::ArmRecord;

/// Finest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Format {
    /// And fp64, since records are compared in fp32.
    Fp32,
    /// And TF32, which has as many digits.
    Fp16,
    /// And all that is coarser, whose noise is then larger than the perturbation.
    Bf16,
}

/// One row of the table.
pub(crate) struct FormatRow {
    /// The distance from 1 to the next number.
    pub(crate) epsilon: f64,
    /// The relative noise that a perturbed shadow gets on each weight.
    pub(crate) perturbation: f64,
    /// A gradient may be off by this many times what that noise does to it.
    pub(crate) factor: f64,
    /// The least relative noise that is granted to a gradient, the loss and the gradient norm.
    pub(crate) tensor_floor: f64,
    pub(crate) loss_floor: f64,
    pub(crate) norm_floor: f64,
}

impl Format {
    pub(crate) fn row(self) -> FormatRow {
        match self {
            // Several roundings, so that a ReLU or a router that one could flip is flipped.
            Self::Fp32 => FormatRow {
                epsilon: f32::EPSILON.into(),
                perturbation: 1.0 / f64::from(1 << 20),
                factor: 8.0,
                tensor_floor: 1e-6,
                loss_floor: 2e-7,
                norm_floor: 2e-6,
            },
            Self::Fp16 => FormatRow {
                epsilon: half::f16::EPSILON.into(),
                perturbation: 1.0 / f64::from(1 << 12),
                factor: 5.0,
                tensor_floor: 2.5e-4,
                loss_floor: 1.25e-5,
                norm_floor: 3e-4,
            },
            Self::Bf16 => FormatRow {
                epsilon: half::bf16::EPSILON.into(),
                perturbation: 1.0 / f64::from(1 << 9),
                factor: 5.0,
                tensor_floor: 2e-3,
                loss_floor: 1e-4,
                norm_floor: 2.5e-3,
            },
        }
    }

    /// Whether it rounds so much that a gap alone would let errors of percents pass.
    pub(crate) fn is_coarse(self) -> bool {
        match self {
            Self::Fp32 => false,
            Self::Fp16 | Self::Bf16 => true,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Fp16 => "fp16 or TF32",
            Self::Bf16 => "bf16",
        }
    }

    /// The nearest value that it has.
    pub(crate) fn round(self, value: f32) -> f32 {
        match self {
            Self::Fp32 => value,
            Self::Fp16 => half::f16::from_f32(value).into(),
            Self::Bf16 => half::bf16::from_f32(value).into(),
        }
    }

    /// The declared precision whose bands are wide enough for it.
    pub(crate) fn precision(self) -> Precision {
        match self {
            Self::Fp32 => Precision::Fp32,
            Self::Fp16 | Self::Bf16 => Precision::Bf16,
        }
    }

    pub(crate) fn of_precision(precision: Precision) -> Self {
        match precision {
            Precision::Fp32 | Precision::Fp64 => Self::Fp32,
            Precision::Fp16 => Self::Fp16,
            Precision::Bf16 => Self::Bf16,
        }
    }

    pub(crate) fn of_dtype(name: &str) -> Self {
        match name {
            "float32" | "float64" => Self::Fp32,
            "float16" | "tfloat32" => Self::Fp16,
            _ => Self::Bf16,
        }
    }

    /// The coarsest that an arm was seen to use in one role.
    pub(crate) fn seen(arm: &ArmRecord, role: fn(&Dtypes) -> &Vec<String>) -> Self {
        let names = arm.observed.run.iter().flat_map(|run| role(&run.dtypes));
        names.map(|name| Self::of_dtype(name)).max().unwrap_or(Self::Fp32)
    }

    /// The coarsest that an arm computes in on purpose. A cast that nobody asked for is a bug, and
    /// must not widen its own bounds.
    pub(crate) fn chosen(arm: &ArmRecord) -> Self {
        let strategy = arm.declared.map(|declared| declared.strategy);
        let declared = strategy.iter().flat_map(|it| [it.precision, it.reduce_precision]);
        declared.map(Self::of_precision).fold(Self::seen(arm, |it| &it.compute), Self::max)
    }
}
