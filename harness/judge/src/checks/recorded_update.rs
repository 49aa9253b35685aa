//! Another trainer's weights against AdamW on its own recorded gradients. Its moments are not
//! recorded, so this reaches as far as it recorded every step from the first.

use parity_schema::record::Record;
use parity_schema::settings::Training;
use parity_spec::{SpecError, TensorSet};

use crate::Pair;
use crate::pair::{Judgement, Rank};
use crate::tensors::{sort_backward, square_sum};
use parity_schema::words::{counted, listed};

/// The share of a step's change that an fp32 optimizer may be off by, beside the weight's own ulps.
const CHANGE_TOLERANCE: f64 = 1e-3;
const WEIGHT_TOLERANCE: f64 = 2.0 * f32::EPSILON as f64;

/// One recorded update.
struct Update {
    gradients: TensorSet,
    weights: [TensorSet; 2],
    clip: f64,
}

/// Ways in which an update may have been made.
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    AsDue,
    Unclipped,
    Undecayed,
}

/// The first update, counted from 1, that `rule` does not explain.
fn first_miss(
    name: &str,
    updates: &[Update],
    training: &Training,
    rule: Rule,
) -> Result<Option<usize>, SpecError> {
    let mut moments = Vec::new();
    for (step, update) in (1..).zip(updates) {
        let sets = [&update.gradients, &update.weights[0], &update.weights[1]];
        if sets.iter().any(|set| set.shape(name) != updates[0].gradients.shape(name)) {
            break;
        }
        let [gradient, before, after] = sets.map(|set| set.read(name).map(|tensor| tensor.values));
        let gradient = gradient?;
        let before = before?;
        let after = after?;
        let adamw = training.adamw(step);
        let clip = if rule == Rule::Unclipped { 1.0 } else { update.clip };
        let decay = if rule == Rule::Undecayed { 1.0 } else { adamw.decay };
        moments.resize(gradient.len(), [0.0; 2]);
        let mut gap = 0.0;
        let mut moved = 0.0;
        for (at, moments) in moments.iter_mut().enumerate() {
            *moments = adamw.moments(*moments, clip * f64::from(gradient[at]));
            let change = adamw.change(*moments);
            gap += (f64::from(after[at]) + change - decay * f64::from(before[at])).powi(2);
            moved += change * change;
        }
        let is_lost = gap.is_nan() && (moved + square_sum(&before)).is_finite();
        if is_lost
            || gap.sqrt()
                > CHANGE_TOLERANCE * moved.sqrt() + WEIGHT_TOLERANCE * square_sum(&before).sqrt()
        {
            return Ok(Some(step));
        }
    }
    Ok(None)
}

/// Returns whether there was an update to check.
pub(super) fn check(
    pair: &Pair,
    role: &str,
    record: &Record,
    judgement: &mut Judgement,
) -> Result<bool, SpecError> {
    // Two outside arms may share an optimizer of their own. Their weights are compared instead.
    let follows_contract = pair.baseline.is_built_in || pair.candidate.is_built_in;
    let Some(training) = pair.training.filter(|_| follows_contract) else { return Ok(false) };
    let mut updates = Vec::new();
    for step in 1..training.steps as i64 {
        let Some((now, next)) = record.probes.get(&step).zip(record.probes.get(&(step + 1))) else {
            break;
        };
        if now.gradients.is_empty() || now.weights.is_empty() || next.weights.is_empty() {
            break;
        }
        let gradients = TensorSet::open(&now.gradients)?;
        let squares = gradients.names().map(|name| Ok(square_sum(&gradients.read(name)?.values)));
        let clip = training.clip_factor(squares.sum::<Result<f64, SpecError>>()?.sqrt());
        let weights = [TensorSet::open(&now.weights)?, TensorSet::open(&next.weights)?];
        updates.push(Update { gradients, weights, clip });
    }
    let Some(first) = updates.first() else { return Ok(false) };

    let mut wrong = Vec::new();
    for name in first.gradients.names() {
        wrong.extend(first_miss(name, &updates, training, Rule::AsDue)?.map(|step| (step, name)));
    }
    sort_backward(&mut wrong, pair.table, |(_, name)| name);
    let Some(&(step, tensor)) = wrong.iter().min_by_key(|(step, _)| *step) else { return Ok(true) };
    let explains = |rule| {
        let misses = wrong.iter().map(|(_, name)| first_miss(name, &updates, training, rule));
        misses.collect::<Result<Vec<_>, _>>().map(|misses| misses.iter().all(Option::is_none))
    };
    let cause = if explains(Rule::Unclipped)? {
        format!(
            "from unclipped gradients (clipping by {:.2} did not reach them)",
            updates[step - 1].clip
        )
    } else if explains(Rule::Undecayed)? {
        "without weight decay".into()
    } else {
        "otherwise than by AdamW on its own gradients".into()
    };
    let names: Vec<String> = wrong.iter().map(|(_, name)| (*name).to_owned()).collect();
    let message = format!(
        "by step {step} the {role} updated {} {cause}: {}",
        counted(names.len(), "tensor"),
        listed(&names)
    );
    judgement.fail(Rank::Update, Some(step as i64), Some(tensor), message);
    Ok(true)
}
