//! What a pair is held to: equal bits where they are owed, and measured noise elsewhere.

use parity_schema::arm::{Declared, Precision, Resume, Strategy, Zero};
use parity_schema::layout::Layout;
use parity_schema::result::{Check, Expected};
use serde::{Deserialize, Serialize};

/// What a user can do about a pair that has no noise to be held to.
pub(crate) const WAYS_TO_NOISE: &str = "list honest variants of the baseline in the pair's \
    `noise`, give a [model] of a built-in family with [data] and [train], let the baseline's \
    command use {precision} or {checkpoint}, or set `expect = { atol = ... }`";

const NCCL_REORDERS: &str =
    "NCCL orders a sum of more than two ranks differently in an all-reduce and a reduce-scatter";

/// What the user asks of a pair.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub enum Expect {
    /// The strictest standard that honest arms are sure to meet.
    Auto,
    /// Equal bits, owed or not.
    Bitwise,
    /// Measured noise, also where equal bits are owed.
    Noise,
    /// The loss within `atol + rtol * |baseline|`.
    Tolerance {
        /// In units of the loss.
        atol: f64,
        /// As a share of the baseline's loss.
        rtol: f64,
    },
    /// That the pair fails under `Auto`, and in this check if one is named.
    Diverge(Option<Check>),
}

/// How far a pair's losses, norms and gradients may differ.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Criterion {
    // Strictest first: the order decides between stored pairs.
    /// Not at all.
    Bitwise,
    /// Only past the digits that the logs print.
    Printed,
    /// As far as honest runs were measured to.
    Noise,
    /// The loss by `atol + rtol * |baseline|`. Norms and gradients are not compared.
    Tolerance {
        /// In units of the loss.
        atol: f64,
        /// As a share of the baseline's loss.
        rtol: f64,
    },
}

impl Criterion {
    /// Its name in a result.
    pub fn expected(self) -> Expected {
        match self {
            Self::Bitwise => Expected::Bitwise,
            Self::Printed => Expected::Printed,
            Self::Noise => Expected::Noise,
            Self::Tolerance { .. } => Expected::Tolerance,
        }
    }
}

/// What is known of an arm before its record is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ArmPlan {
    /// With defaults for all that the arm leaves unsaid.
    pub strategy: Strategy,
    /// What it trains under first, if it resumes.
    pub resume: Option<Resume>,
    /// `None` if it names no layout.
    pub declared: Option<Declared>,
    /// Whether it is only files, which may be printed to a few digits and cannot be run again.
    pub is_recorded: bool,
    /// What its ddp ranks shard.
    pub zero: Zero,
}

impl ArmPlan {
    /// An arm that will be run as it says.
    pub fn new(strategy: Strategy, resume: Option<Resume>) -> Self {
        let declared = Declared { strategy, resume, states_precision: true };
        Self { strategy, resume, declared: Some(declared), is_recorded: false, zero: Zero::Off }
    }

    /// Files, of which nothing is known but the precision of their run.
    pub fn recorded(precision: Precision) -> Self {
        let strategy = Strategy::new(Layout::SINGLE, precision);
        Self { strategy, resume: None, declared: None, is_recorded: true, zero: Zero::Off }
    }

    /// The most ranks that it has at any step.
    pub(crate) fn ranks(&self) -> usize {
        let before = self.resume.map_or(1, |resume| resume.layout.ranks());
        before.max(self.strategy.layout.ranks())
    }

    /// Without the options that change no number.
    fn arithmetic(&self) -> Arithmetic {
        let strategy = Strategy { reshard_after_forward: true, recompute: false, ..self.strategy };
        let resume = self.resume.filter(|resume| resume.layout != strategy.layout);
        Arithmetic { strategy, resume }
    }
}

#[derive(PartialEq)]
struct Arithmetic {
    strategy: Strategy,
    resume: Option<Resume>,
}

/// What is known of the code that two arms run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Code {
    /// It differs, or may.
    Different,
    /// It is one program, whose order of summation is not known.
    Same,
    /// It is one program, whose sums go in rank order unless NCCL makes them.
    RankOrdered {
        /// Whether either arm's collectives run over NCCL.
        uses_nccl: bool,
    },
    /// It is one program, whose sums do not depend on their order.
    Exact,
}

/// What a pair's noise could be measured from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NoiseAtHand {
    /// Nothing.
    Nothing,
    /// Honest variants of the baseline, which the user has listed.
    Variants,
    /// Something that can be run on request.
    Reruns,
}

/// What is known of a pair before its records are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PairPlan {
    /// The arm that is trusted.
    pub baseline: ArmPlan,
    /// The arm that is tested.
    pub candidate: ArmPlan,
    /// What they run.
    pub code: Code,
    /// What could measure their noise.
    pub noise: NoiseAtHand,
    /// If these two records were stored as a pair: what each such pair was held to.
    pub stored: Vec<Criterion>,
}

impl PairPlan {
    /// Two arms of which nothing more is known.
    pub fn new(baseline: ArmPlan, candidate: ArmPlan) -> Self {
        let noise = NoiseAtHand::Nothing;
        Self { baseline, candidate, code: Code::Different, noise, stored: Vec::new() }
    }

    /// The strictest stored criterion that `expect` leaves room for. Listed variants come first, and
    /// a tolerance compares no gradient, so it holds only where it is asked for.
    fn stored_criterion(&self, expect: Expect) -> Option<Criterion> {
        if self.noise == NoiseAtHand::Variants {
            return None;
        }
        let fits = |criterion: &Criterion| match expect {
            Expect::Auto | Expect::Diverge(_) => !matches!(criterion, Criterion::Tolerance { .. }),
            Expect::Bitwise => *criterion == Criterion::Bitwise,
            Expect::Noise => *criterion == Criterion::Noise,
            Expect::Tolerance { .. } => false,
        };
        let fitting = self.stored.iter().copied().filter(fits);
        fitting.reduce(|strictest, other| if other < strictest { other } else { strictest })
    }

    /// Logs that name no layout count as one run only if nothing could measure their noise.
    fn are_logs_of_one_run(&self) -> bool {
        let Self { baseline, candidate, .. } = self;
        let may_be_one_run = match self.noise {
            NoiseAtHand::Nothing => true,
            NoiseAtHand::Reruns => baseline.declared.is_some(),
            NoiseAtHand::Variants => false,
        };
        baseline.is_recorded
            && candidate.is_recorded
            && baseline.declared == candidate.declared
            && baseline.zero == candidate.zero
            && may_be_one_run
    }

    /// Equal bits where they are owed, and else noise. A planted fault has no say in it.
    fn owed(&self) -> Choice {
        let bitwise = |why| Choice::new(Criterion::Bitwise, why);
        let noise = |why| Choice::new(Criterion::Noise, why);
        let one = self.baseline.arithmetic();
        let other = self.candidate.arithmetic();
        let zeros = [self.baseline.zero, self.candidate.zero];
        match self.code {
            Code::Different => noise("the arms run different code"),
            _ if one.strategy.precision != other.strategy.precision => {
                noise("the precisions differ, and the coarser decides")
            }
            Code::Exact => bitwise("exact arithmetic has the same bits in every layout"),
            _ if one == other && zeros[0] == zeros[1] => {
                bitwise("both arms make the same sums in the same order")
            }
            Code::RankOrdered { uses_nccl } if one == other => {
                let Layout { ddp, cp, .. } = one.strategy.layout;
                if uses_nccl && zeros.contains(&Zero::Gradients) && ddp.max(cp) > 2 {
                    noise(NCCL_REORDERS)
                } else {
                    bitwise("ZeRO shards ddp's update, and changes none of its sums")
                }
            }
            Code::RankOrdered { uses_nccl } if are_ddp_and_fsdp(&one, &other) => {
                let widest = widest_sum(one.strategy.layout).max(widest_sum(other.strategy.layout));
                if uses_nccl && widest > 2 {
                    noise(NCCL_REORDERS)
                } else {
                    bitwise("ddp and fsdp add the same terms in the same order")
                }
            }
            Code::Same | Code::RankOrdered { .. } => noise("the arms add up in different orders"),
        }
    }
}

/// Whether they are `ddpN+X` and `fsdpN+X`, with all else equal.
fn are_ddp_and_fsdp(one: &Arithmetic, other: &Arithmetic) -> bool {
    let layout = one.strategy.layout;
    let swapped = Layout { ddp: layout.fsdp, fsdp: layout.ddp, ..layout };
    layout.ddp.min(layout.fsdp) == 1
        && Strategy { layout: swapped, ..one.strategy } == other.strategy
        && one.resume.is_none()
        && other.resume.is_none()
}

/// The most ranks in any of a layout's reductions.
fn widest_sum(layout: Layout) -> usize {
    let experts = if layout.ep > 1 { layout.expert_fsdp() } else { 1 };
    layout.data_parallel().max(layout.tp).max(layout.cp).max(experts)
}

/// A standard, with its reason.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// What the numbers are held to. An expected divergence has one too.
    pub criterion: Criterion,
    /// In words that follow "because".
    pub why: &'static str,
    /// Whether it is that of a stored pair, whose noise then serves too.
    pub is_stored: bool,
}

impl Choice {
    fn new(criterion: Criterion, why: &'static str) -> Self {
        Self { criterion, why, is_stored: false }
    }
}

/// A pair is to be held to noise, and nothing can measure that.
#[derive(Debug, thiserror::Error)]
#[error("there is nothing to measure noise from: {WAYS_TO_NOISE}")]
pub struct NoNoiseSource;

/// Resolves `expect`. `pair` is `None` where an arm is held to its golden alone.
pub fn choose_standard(expect: Expect, pair: Option<&PairPlan>) -> Result<Choice, NoNoiseSource> {
    let Some(pair) = pair else {
        return Ok(Choice::new(Criterion::Bitwise, "a golden holds to the bit"));
    };
    if let Some(criterion) = pair.stored_criterion(expect) {
        let why = "the records were stored as a pair that was held to it";
        return Ok(Choice { criterion, why, is_stored: true });
    }
    let asked = |criterion| Choice::new(criterion, "the pair asks for it");
    let choice = match expect {
        Expect::Bitwise => asked(Criterion::Bitwise),
        Expect::Noise => asked(Criterion::Noise),
        Expect::Tolerance { atol, rtol } => asked(Criterion::Tolerance { atol, rtol }),
        Expect::Auto | Expect::Diverge(_) if pair.are_logs_of_one_run() => {
            Choice::new(Criterion::Printed, "both logs declare the same run")
        }
        Expect::Auto | Expect::Diverge(_) => pair.owed(),
    };
    if choice.criterion == Criterion::Noise && pair.noise == NoiseAtHand::Nothing {
        return Err(NoNoiseSource);
    }
    Ok(choice)
}
