use parity_schema::arm::Strategy;
use parity_schema::settings::Training;
use parity_spec::{Checkpoint, ModelConfig, Tokens};

use super::*;
use crate::transport::CallSignature;

/// Stands for four ranks that all hold the same.
struct Mirror;

impl Transport for Mirror {
    fn run(&self, _: CallSignature, collective: &Collective, x: Tensor) -> Result<Tensor, Failure> {
        Ok(match collective {
            Collective::AllGather => Tensor::join_rows(&vec![x; 4]),
            Collective::ReduceScatter => x.row_range(0..x.rows() / 4).copy(),
            _ => x,
        })
    }
}

impl Reporter for Mirror {
    fn send(&self, _: Report, _: &[f32]) -> Result<(), Failure> {
        Ok(())
    }

    fn check_running(&self) -> Result<(), Failure> {
        Ok(())
    }
}

#[test]
fn an_fsdp4_rank_holds_a_quarter_of_the_weights_and_moments() {
    let folder = tempfile::tempdir().unwrap();
    let config = ModelConfig::preset("llama-tiny").unwrap();
    let checkpoint = Checkpoint::draw(&config, 0, folder.path()).unwrap();
    let tokens = folder.path().join("tokens.npy");
    Tokens::generate(config.vocab, 0, 100).write_npy(&tokens).unwrap();
    let strategy = Strategy::new("fsdp4".parse().unwrap(), Precision::Fp32);
    let job =
        Job::new(&checkpoint, tokens, Training::new(8, 4, 2, 1e-3), strategy, folder.path().into());
    let segment = &ArmJob::from(job).segments()[0];
    let inputs = SegmentFiles::open(segment).unwrap();
    let context =
        RankContext { rank: 1, device: Device::cpu(), transport: &Mirror, reporter: &Mirror };
    let rank = Rank::new(segment, &inputs, context);

    let mut state = State::load(&rank).unwrap();
    rank.step(&mut state, 1).unwrap();
    let shards = StateSlot::ALL.iter().flat_map(|&slot| state.shards.slot(slot));
    let held: usize = shards.map(Tensor::held_bytes).sum();
    let whole = 3 * size_of::<f32>() * config.table().elements();
    approx::assert_relative_eq!(held as f64, whole as f64 / 4.0, max_relative = 0.01);
}
