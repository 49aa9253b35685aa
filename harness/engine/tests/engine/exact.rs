//! Under exact arithmetic, every layout has the bits of `single`.

use parity_engine::choose_pieces;
use parity_schema::arm::{Precision, Resume};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::case::{Case, bits, case_names, strategy, train};
use crate::reference::{draw_job, draw_strategy};

#[test]
fn random_layouts_and_options_have_the_bits_of_single() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for name in case_names() {
        for precision in [Precision::Fp32, Precision::Bf16] {
            let mut case = Case::open(&name);
            let arms: Vec<_> =
                (0..6).map(|_| draw_strategy(&case, precision, &mut random)).collect();
            case.training.pieces = Some(choose_pieces(case.training.seq_len, arms.clone()));
            let mut run = |arm, resume| {
                let mut job = draw_job(&case, arm, &mut random);
                job.tapped_step = Some(3);
                job.resume = resume;
                train(&job)
            };
            let single = run(strategy("single", precision), None);
            assert!(!single.digests.ops.is_empty());
            for (index, &arm) in arms.iter().enumerate() {
                let resume =
                    (index == 0).then_some(Resume { step: 1, layout: "fsdp2".parse().unwrap() });
                assert_eq!(bits(&run(arm, resume)), bits(&single), "{name} {arm:?}");
            }
        }
    }
}

#[test]
fn exact_runs_match_pytorch() {
    for (name, precision) in
        [("llama", Precision::Fp32), ("llama", Precision::Bf16), ("deepseek", Precision::Fp32)]
    {
        let mut case = Case::open(name);
        let arm = strategy("fsdp2+tp2+cp2", precision);
        case.training.pieces = Some(choose_pieces(case.training.seq_len, [arm]));
        case.assert_matches(&case.job(arm));
    }
}

#[test]
fn an_overflow_is_an_error() {
    let mut case = Case::open("llama");
    let arm = strategy("single", Precision::Fp32);
    case.training.pieces = Some(choose_pieces(32, [arm]));
    case.training.lr = 1e4;
    let options = parity_engine::Options::new(parity_engine::Hardware::Cpu, Default::default());
    let engine = parity_engine::Engine::open(options).unwrap();
    let outcome = engine.train(&case.job(arm).job, parity_engine::TransportKind::Local, &|_| {});
    assert!(outcome.unwrap_err().to_string().contains("left the range of exact arithmetic"));
}
