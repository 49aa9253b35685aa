//! Record folders that `--records` keeps, changed as a bug would change them.

use approx::assert_relative_eq;
use parity_spec::{HostTensor, TensorSet, write_tensors};

use crate::support::{MICRO, Sandbox, assert_first_finding, list, pair, text};

const LLAMA: &str = "\
model.checkpoint = 'fixtures/llama'
data = { tokens = 'fixtures/llama/tokens.npy', seq_len = 32, global_batch = 8 }
train = { steps = 1, lr = 3e-3 }
";
/// The smallest error of scale that must be caught in any one gradient.
const SCALES: [(&str, f64); 2] = [("fp32", 1.001), ("bf16", 1.1)];

fn tensors(sandbox: &Sandbox, name: &str) -> Vec<(String, HostTensor)> {
    let set = TensorSet::open(&[sandbox.path(name)]).unwrap();
    set.names().map(|name| (name.to_owned(), set.read(name).unwrap())).collect()
}

/// Trains `single`, and leaves its record in each of `folders`.
fn record(sandbox: &Sandbox, head: &str, flags: &str, folders: &[&str]) {
    sandbox.write("made.toml", [head, &pair("single", "single", "")].concat());
    sandbox.parity(&format!("run made.toml --records {flags}"), 0);
    for folder in folders {
        let source = "parity-out/records/made/single.fp32/.";
        assert!(sandbox.program("cp").args(["-R", source, *folder]).status().unwrap().success());
    }
}

/// With two equal record folders, `a` and `b`.
fn twins() -> Sandbox {
    let sandbox = Sandbox::new();
    record(&sandbox, MICRO, "", &["a", "b"]);
    sandbox
}

#[test]
fn any_one_gradient_scaled_by_a_thousandth_in_fp32_or_a_tenth_in_bf16_is_caught() {
    let sandbox = Sandbox::linked_to("fixtures");
    let honest = pair("single", "ddp2+tp2", "precision = ['fp32', 'bf16']");
    sandbox.write("honest.toml", [LLAMA, &honest].concat());
    let result = sandbox.result("run honest.toml --records --out honest", 0);

    let mut scenario = LLAMA.to_owned();
    let mut planted = Vec::new();
    for (honest, (precision, factor)) in list(&result["pairs"]).iter().zip(SCALES) {
        assert_eq!(list(&honest["gradients"]).len(), 39);
        for row in list(&honest["gradients"]) {
            // An honest gap has a part along the baseline's gradient, and a part across it.
            let [gap, scale, bound] =
                ["gap", "scale", "bound"].map(|key| row[key].as_f64().unwrap());
            let across = (gap.powi(2) - (scale - 1.0).powi(2)).max(0.0).sqrt();
            let scaled_gap = (factor * scale - 1.0).hypot(factor * across);
            assert!(scaled_gap > bound, "{precision}: {row}");
        }
        let folder = format!("honest/records/honest/ddp2+tp2.{precision}");
        for name in [
            "lm_head.weight",
            "model.layers.2.self_attn.k_proj.weight",
            "model.layers.0.input_layernorm.weight",
        ] {
            let mut gradients = tensors(&sandbox, &format!("{folder}/grads/step-1.safetensors"));
            let (_, tensor) = gradients.iter_mut().find(|it| it.0 == name).unwrap();
            tensor.values.iter_mut().for_each(|value| *value *= factor as f32);
            let file = format!("{name}.{precision}.safetensors");
            write_tensors(&sandbox.path(&file), &gradients).unwrap();
            let arm = format!("{{ log = '{folder}/metrics.jsonl', gradients = '{file}' }}");
            scenario += &pair("single", &arm, &format!("precision = '{precision}'"));
            planted.push((name, factor));
        }
    }
    sandbox.write("parity.toml", scenario);
    let result = sandbox.result("run", 1);
    for (pair, (name, factor)) in list(&result["pairs"]).iter().zip(planted) {
        assert_first_finding(pair, "gradients", &format!("{name} is scaled by"));
        let off: Vec<_> =
            list(&pair["gradients"]).iter().filter(|it| it["passed"] != true).collect();
        assert_eq!(off.len(), 1);
        assert_relative_eq!(off[0]["scale"].as_f64().unwrap(), factor, max_relative = 1e-2);
    }
}

#[test]
fn equal_record_folders_pass_with_their_gradients_compared() {
    let pair = &twins().result("diff a b", 0)["pairs"][0];
    assert_eq!(pair["verdict"], "bitwise");
    for check in ["inputs", "loss", "grad_norm", "gradients"] {
        assert_eq!(pair["checks"][check], "passed", "{check}");
    }
}

#[test]
fn the_parts_of_a_step_merge() {
    let sandbox = twins();
    let gradients = tensors(&sandbox, "b/grads/step-1.safetensors");
    std::fs::remove_file(sandbox.path("b/grads/step-1.safetensors")).unwrap();
    for (stage, part) in gradients.chunks(8).enumerate() {
        let path = sandbox.path(&format!("b/grads/step-1.stage{stage}.safetensors"));
        write_tensors(&path, part).unwrap();
    }
    let result = sandbox.result("diff a b", 0);
    let compared = list(&result["pairs"][0]["gradients"]).iter().filter(|it| it["step"] == 1);
    assert_eq!(compared.count(), gradients.len());
}

#[test]
fn a_tensor_that_one_side_lacks_is_a_finding() {
    let sandbox = twins();
    let mut gradients = tensors(&sandbox, "b/grads/step-1.safetensors");
    gradients.retain(|it| it.0 != "model.norm.weight");
    write_tensors(&sandbox.path("b/grads/step-1.safetensors"), &gradients).unwrap();
    for (line, side) in [("diff a b", "candidate"), ("diff b a", "baseline")] {
        let pair = &sandbox.result(line, 1)["pairs"][0];
        assert_first_finding(pair, "gradients", &format!("is missing from the {side}"));
        assert_eq!(text(&pair["findings"][0]["tensor"]), "model.norm.weight");
    }
}

#[test]
fn differing_inputs_are_reported_before_all_that_follows_from_them() {
    let sandbox = twins();
    record(&sandbox, &MICRO.replace("data = {", "data = { seed = 1,"), "", &["data"]);
    record(&sandbox, &format!("model.seed = 1\n{MICRO}"), "", &["weights"]);
    for (other, words) in [("data", "different batches"), ("weights", "different weights")] {
        let pair = &sandbox.result(&format!("diff a {other}"), 1)["pairs"][0];
        assert_first_finding(pair, "inputs", words);
        assert_eq!(pair["checks"]["loss"], "failed");
        assert_eq!(pair["checks"]["gradients"], "failed");
    }
}

#[test]
fn updates_from_unclipped_gradients_are_named() {
    let sandbox = Sandbox::new();
    let head = |clip: &str| MICRO.replace("lr =", &format!("clip_norm = {clip}, lr ="));
    sandbox.parity("seed micro.json", 0);
    for (folder, clip) in [("clipped", "0.01"), ("unclipped", "inf")] {
        // A run keeps the tensors of its last step, and these records need every step's.
        for flags in ["--steps 2", "--steps 3"] {
            record(&sandbox, &head(clip), flags, &[folder]);
        }
        let first = sandbox.path(&format!("{folder}/weights/step-1.safetensors"));
        std::fs::copy(sandbox.path("seed/model.safetensors"), first).unwrap();
    }
    let pairs = pair("single", "[{ record = 'clipped' }, { record = 'unclipped' }]", "");
    sandbox.write("parity.toml", head("0.01") + &pairs);
    let pairs = &sandbox.result("run", 1)["pairs"];
    assert_eq!(pairs[0]["passed"], true);
    assert_eq!(pairs[0]["checks"]["update"], "passed");
    assert_first_finding(&pairs[1], "update", "from unclipped gradients");
}
