//! Whether a strategy fits a model and a batch.

use parity_schema::arm::{Precision, Strategy};
use parity_schema::layout::Layout;
use parity_schema::settings::{Pieces, Training};
use parity_spec::{Table, largest_divisor};

/// Grid sums leave room for 2048 terms, and each rank is a thread or a process.
const MAX_RANKS: usize = 1024;
/// The longest piece of a sum over tokens under exact arithmetic.
const MAX_TOKEN_PIECE: usize = 64;

/// Why a strategy does not fit: the arithmetic that does not work out, and then what to change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Misfit {
    message: String,
}

impl Misfit {
    /// The message without its advice on what to change.
    pub fn cause(&self) -> &str {
        match self.message.split_once(';') {
            Some((cause, _advice)) => cause,
            None => &self.message,
        }
    }
}

/// As [`find_misfit`], with the misfit's whole message as the error.
pub fn check_fit(table: &Table, training: &Training, strategy: &Strategy) -> Result<(), String> {
    match find_misfit(table, training, strategy) {
        Some(misfit) => Err(misfit.to_string()),
        None => Ok(()),
    }
}

/// The first reason why `strategy` cannot train this model on this batch, if there is one.
pub fn find_misfit(table: &Table, training: &Training, strategy: &Strategy) -> Option<Misfit> {
    if let Err(misfit) = check_layout(table, training, strategy) {
        return Some(misfit);
    }
    check_precision(training, strategy).err()
}

fn require(holds: bool, message: String) -> Result<(), Misfit> {
    if holds { Ok(()) } else { Err(Misfit { message }) }
}

fn check_layout(table: &Table, training: &Training, strategy: &Strategy) -> Result<(), Misfit> {
    let layout @ Layout { ddp, fsdp, tp, cp, ep, .. } = strategy.layout;
    let &Training { global_batch, seq_len, .. } = training;
    let microbatches = strategy.microbatches;
    let ranks = layout.ranks();
    let stages = strategy.stages();
    let layers = table.blocks.len();
    require(ranks <= MAX_RANKS, format!("it has {ranks} ranks, and the limit is {MAX_RANKS}"))?;
    let ways = (ddp * fsdp).saturating_mul(microbatches);
    require(
        global_batch.is_multiple_of(ways),
        format!(
            "ddp x fsdp x microbatches = {ddp} x {fsdp} x {microbatches} = {ways} does not divide \
             the global batch of {global_batch}; change one of them"
        ),
    )?;
    let heads = table.head_groups().unwrap_or(tp);
    require(
        heads.is_multiple_of(tp),
        format!("tp{tp} does not divide the model's {heads} key/value heads; use a tp that does"),
    )?;
    require(
        cp == 1 || seq_len.is_multiple_of(2 * cp),
        format!("2 x cp = {} does not divide seq_len = {seq_len}; change one of them", 2 * cp),
    )?;
    require(
        stages <= layers,
        format!(
            "{stages} pipeline stages need as many layers, and the model has {layers}; lower pp"
        ),
    )?;
    match table.routing() {
        None => require(ep == 1, format!("ep{ep} needs a model with experts; remove it"))?,
        Some(routing) => require(
            routing.experts.is_multiple_of(ep),
            format!(
                "ep{ep} does not divide the model's {} experts; use an ep that does",
                routing.experts
            ),
        )?,
    }
    Ok(())
}

fn check_precision(training: &Training, strategy: &Strategy) -> Result<(), Misfit> {
    let is_fp64 = |precision: Precision| match precision {
        Precision::Bf16 | Precision::Fp16 | Precision::Fp32 => false,
        Precision::Fp64 => true,
    };
    require(
        is_fp64(strategy.precision) || !is_fp64(strategy.reduce_precision),
        "reduce_precision = \"fp64\" needs precision = \"fp64\"".into(),
    )?;
    require(
        strategy.precision == Precision::Fp16 || strategy.reduce_precision != Precision::Fp16,
        "reduce_precision = \"fp16\" needs the loss scale of precision = \"fp16\"".into(),
    )?;
    let can_be_exact = match (strategy.precision, strategy.reduce_precision) {
        (Precision::Bf16 | Precision::Fp32, Precision::Fp32) => true,
        (Precision::Fp16 | Precision::Fp64, _) => false,
        (_, Precision::Bf16 | Precision::Fp16 | Precision::Fp64) => false,
    };
    require(
        training.pieces.is_none() || can_be_exact,
        "exact arithmetic sums in integers, in fp32 or bf16 runs; remove fp16, fp64 and \
         reduce_precision"
            .into(),
    )
}

/// The longest pieces that every one of `strategies` has its shards aligned to.
pub fn choose_pieces(seq_len: usize, strategies: impl IntoIterator<Item = Strategy>) -> Pieces {
    let mut tokens = seq_len;
    let mut tp = 1;
    for Strategy { layout, .. } in strategies {
        if layout.cp > 1 {
            tokens = common_divisor(tokens, seq_len / (2 * layout.cp));
        }
        tp = tp / common_divisor(tp, layout.tp) * layout.tp;
    }
    Pieces { tokens: largest_divisor(tokens, MAX_TOKEN_PIECE), tp }
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use parity_spec::ModelConfig;

    use super::*;

    fn misfit_of(layout: &str) -> Option<Misfit> {
        let table = ModelConfig::preset("llama-tiny").unwrap().table();
        let strategy = Strategy::new(layout.parse().unwrap(), Precision::Fp32);
        find_misfit(&table, &Training::new(8, 4, 1, 1e-3), &strategy)
    }

    #[test]
    fn a_layout_that_fits_has_no_misfit() {
        assert_eq!(misfit_of("fsdp4"), None);
    }

    #[test]
    fn a_cause_leaves_out_the_advice() {
        let misfit = misfit_of("ddp3").unwrap();
        assert!(misfit.cause().ends_with("does not divide the global batch of 4"), "{misfit}");
        assert_eq!(misfit.to_string(), format!("{}; change one of them", misfit.cause()));
    }

    #[test]
    fn a_message_without_advice_is_all_cause() {
        let misfit = Misfit { message: "it has too many ranks".into() };
        assert_eq!(misfit.cause(), misfit.to_string());
    }
}
