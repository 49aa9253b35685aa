//! What the engine records beside whole tensors does not depend on the layout.

use parity_engine::Perturbation;
use parity_schema::arm::Precision;
use parity_schema::record::ArmRecord;
use parity_spec::{TensorSet, digest, write_perturbed};

use crate::case::{Case, cut, record};

const LAYOUTS: [&str; 3] = ["single", "ddp2+fsdp2+tp2 sp lp", "cp2+pp2 mb2"];

fn two_steps(case: &Case, layout: &str) -> ArmRecord {
    record(&cut(case.arm(layout, Precision::Fp32), 2))
}

#[test]
fn each_gradients_norm_is_that_of_the_whole_tensor_at_every_step() {
    for (name, layouts) in [("llama", &LAYOUTS[..]), ("deepseek", &["fsdp2+ep2"])] {
        let case = Case::open(name);
        for layout in layouts {
            let arm = two_steps(&case, layout);
            let whole = TensorSet::open(&arm.measured.probes[&1].gradients).unwrap();
            let unrouted = whole.names().filter(|name| !name.contains(".experts."));
            assert!(unrouted.eq(arm.gradient_norms.keys()), "{layout}");
            for (name, norms) in &arm.gradient_norms {
                let values = whole.read(name).unwrap().values;
                let due = values.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt();
                assert!((norms[&1] / due - 1.0).abs() < 1e-6, "{layout}: {name}");
                assert!(norms[&2] > 0.0 && norms[&2] != norms[&1]);
            }
        }
    }
}

#[test]
fn each_token_has_one_loss_under_one_key() {
    let case = Case::open("llama");
    let losses = LAYOUTS.map(|layout| {
        let arm = two_steps(&case, layout);
        let passes = &arm.observed.microbatches[&1];
        let loss: f64 = passes.iter().map(|pass| pass.loss).sum();
        assert!((loss - arm.measured.curve.loss[0]).abs() < 1e-6, "{layout}");
        let samples = TensorSet::open(&arm.samples[&1]).unwrap();
        samples.read(samples.names().find(|name| name.ends_with("loss|1|0|")).unwrap()).unwrap()
    });
    for table in &losses {
        assert_eq!(table.shape, [case.training.global_batch * case.training.seq_len, 3]);
        let mut values = table.values.iter().zip(&losses[0].values);
        assert!(values.all(|(seen, due)| (seen - due).abs() < 1e-4));
    }
}

#[test]
fn shards_are_loaded_perturbed_and_digested_as_whole_tensors_are() {
    let by = Perturbation { seed: 5, relative: 1e-3 };
    for (name, layout) in
        [("llama", "single"), ("llama", "fsdp4+tp2+pp2"), ("deepseek", "fsdp2+tp2+ep2")]
    {
        let case = Case::open(name);
        let mut job = cut(case.arm(layout, Precision::Fp32), 1);
        let whole = job.folder.join("perturbed.safetensors");
        write_perturbed(&job.weights, &whole, by.seed, by.relative).unwrap();
        let due = TensorSet::open(&[whole]).unwrap().digests().unwrap();

        job.perturbation = Some(by);
        let arm = record(&job);
        let due = due.into_iter().map(|(name, sum)| (name, digest::hex(sum)));
        assert_eq!(arm.measured.digests.weights, due.collect(), "{layout}");
    }
}
