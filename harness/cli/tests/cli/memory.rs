//! Models that are large for their machine: where probes go, `layers`, and noise on several devices.

use serde_json::Value;

use crate::support::{
    MICRO, MICRO_CONFIG, Sandbox, assert_has, bits, faulty, list, pair, text, trainer_pair,
};

/// Six million weights, so that tensors outweigh the process.
const DEBUG: &str = "\
model.preset = 'llama-debug'
data = { seq_len = 8, global_batch = 4 }
train = { steps = 2, lr = 1e-3 }
";

/// One small pair, with these keys under `[model]`.
fn scenario_of(model: &str) -> String {
    let settings = MICRO.replace("model.config = 'micro.json'", &format!("model = {{ {model} }}"));
    settings + &pair("fsdp2", "ddp2", "")
}

fn without_times(result: &Value) -> Vec<Value> {
    let mut pairs = list(&result["pairs"]).to_vec();
    for pair in &mut pairs {
        pair["seconds"].take();
        pair["baseline"]["median_step_seconds"].take();
        pair["candidate"]["median_step_seconds"].take();
    }
    pairs
}

#[test]
fn a_result_is_the_same_wherever_its_probes_are() {
    let candidates = format!("['ddp2+tp2', {}]", faulty("tp2", "partial-input-grad"));
    let pairs = pair("fsdp2", &candidates, "precision = ['fp32', 'bf16']");
    let sandbox = Sandbox::with(&(MICRO.to_owned() + &pairs));
    let in_memory = sandbox.result("run", 1);
    assert_eq!(list(&in_memory["pairs"]).iter().filter(|pair| pair["passed"] == true).count(), 2);
    // The second has room for a few probes, and the rest go to disk.
    for room in ["0", "0.00002"] {
        let result = sandbox.result(&format!("run --probe-memory {room}"), 1);
        assert_eq!(without_times(&result), without_times(&in_memory), "{room}");
    }
}

#[test]
fn probes_go_to_disk_only_when_there_is_no_room() {
    for (flags, are_on_disk) in [("", false), ("--probe-memory 0", true)] {
        let sandbox = Sandbox::new();
        // The arms of the first pair are kept for the last, while the second waits.
        let gate = sandbox.gate("gate");
        let pairs = [pair("fsdp2", "ddp2", ""), gate, pair("fsdp2", "tp2", "")].concat();
        let settings = MICRO.replace("steps = 3", "steps = 2");
        sandbox.write("parity.toml", settings + &pairs);
        let running = sandbox.start(&format!("run --jobs 1 {flags}"));
        sandbox.wait_for("gate.waiting");
        sandbox.shell("find parity-out -path '*/grads/*' > found");
        sandbox.write("gate.open", "");
        running.exits(0);
        assert_eq!(!sandbox.read("found").is_empty(), are_on_disk, "{flags}");
    }
}

#[test]
fn the_first_layers_of_a_config_or_a_checkpoint_train_as_a_shallower_model_does() {
    let sandbox = Sandbox::new();
    sandbox.write("one.json", MICRO_CONFIG.replace("layers\": 2", "layers\": 1"));
    sandbox.parity("seed micro.json --out seed", 0);
    let run = |model: &str| {
        sandbox.write("parity.toml", scenario_of(model));
        sandbox.result("run", 0)
    };
    let due = bits(&run("config = 'one.json'"));
    assert_ne!(bits(&run("config = 'micro.json'")), due);
    for model in ["config = 'micro.json', layers = 1", "checkpoint = 'seed', layers = 1"] {
        let result = run(model);
        assert_eq!(bits(&result), due, "{model}");
        assert_has(text(&result["scenarios"][0]["model"]), "first 1 layer");
    }
    sandbox.parity("seed parity.toml --out cut", 0);
    assert_eq!(bits(&run("checkpoint = 'cut'")), due);
}

#[test]
fn a_cut_checkpoint_takes_no_seed_and_keeps_the_files_of_its_folder() {
    let sandbox = Sandbox::new();
    sandbox.parity("seed micro.json --out seed", 0);
    sandbox.write("seed/README.md", "of the model");
    sandbox.write("seed/tokenizer.json", "{}");
    sandbox.write("seed/cut/README.md", "mine");
    sandbox.write("parity.toml", scenario_of("checkpoint = 'seed', layers = 1"));
    sandbox.refuses("seed parity.toml --seed 5 --out seed/cut", &["remove --seed"]);
    sandbox.parity("seed parity.toml --out seed/cut", 0);
    let files = ["README.md", "config.json", "model.safetensors", "tokenizer.json"];
    assert_eq!(sandbox.names("seed/cut"), files);
    assert_eq!(sandbox.read("seed/cut/README.md"), "mine");
}

#[test]
fn a_layer_that_a_cut_checkpoint_lacks_is_blamed_on_the_users_folder() {
    let sandbox = Sandbox::new();
    sandbox.parity("seed micro.json --out short", 0);
    sandbox.replace("short/config.json", "layers\": 2", "layers\": 4");
    sandbox.write("parity.toml", scenario_of("checkpoint = 'short', layers = 3"));
    sandbox.refuses("run", &["short: config.json calls for `model.layers.2."]);
}

#[test]
fn a_refusal_for_memory_never_gives_two_equal_sizes() {
    let sandbox = Sandbox::with(&(DEBUG.to_owned() + &pair("single", "ddp2", "")));
    let words = "needs about 0.2 GiB of memory, and 0.1 GiB is available";
    sandbox.refuses("check --device-memory 0.17", &[words]);
}

#[test]
fn a_trainer_is_given_the_first_layers_alone() {
    let sandbox = Sandbox::new();
    sandbox.parity("seed micro.json --out seed", 0);
    sandbox.write("look.sh", "cp \"$2/config.json\" seen.json; sh metrics.sh \"$1\" 2.5 2.25\n");
    let trainer = trainer_pair("t", "command = ['sh', 'look.sh', '{out}', '{checkpoint}']");
    sandbox
        .write("parity.toml", format!("model = {{ checkpoint = 'seed', layers = 1 }}\n{trainer}"));
    sandbox.parity("run", 0);
    assert_eq!(sandbox.json("seen.json")["num_hidden_layers"], 1);
}

#[test]
fn layers_that_the_model_or_its_pipeline_lacks_are_refused() {
    let refuses = |layers: &str, layout: &str, words: &str| {
        let settings = format!("model.layers = {layers}\n{MICRO}");
        Sandbox::with(&(settings + &pair("single", layout, ""))).refuses("check", &[words]);
    };
    refuses("3", "ddp2", "has only 2");
    refuses("0", "ddp2", "layers");
    refuses("1", "pp2", "lower pp");
}

#[test]
fn a_refusal_for_memory_offers_layers_that_fit() {
    let sandbox = Sandbox::with(&(DEBUG.to_owned() + &pair("fsdp2", "ddp4", "")));
    let check = "check --device-memory 0.55";
    let refusal = sandbox.parity(check, 2).stderr;
    let offered = refusal.split('`').find(|words| words.starts_with("layers = "));
    let offered = offered.unwrap_or_else(|| panic!("no layers are offered in: {refusal}"));
    sandbox.write("parity.toml", format!("model.{offered}\n{}", sandbox.read("parity.toml")));
    sandbox.parity(check, 0);

    let hopeless = sandbox.parity("check --device-memory 0.001", 2).stderr;
    assert!(hopeless.contains("a smaller model") && !hopeless.contains("`layers ="), "{hopeless}");
}

#[test]
fn a_cut_that_has_no_experts_is_never_offered_and_gets_a_note() {
    let settings = DEBUG.replace("llama-debug", "deepseek-debug");
    let sandbox = Sandbox::with(&(settings + &pair("fsdp2", "tp2", "")));
    let whole = sandbox.read("parity.toml");
    let check = |layers: usize, megabytes: usize| {
        sandbox.write("parity.toml", format!("model.layers = {layers}\n{whole}"));
        let line = format!("check --device-memory {}", megabytes as f64 / 1e3);
        sandbox.command(&line).output().unwrap()
    };
    let dense = check(1, 100_000);
    assert_has(&String::from_utf8_lossy(&dense.stdout), "leaves out every layer with experts");
    assert!(!String::from_utf8_lossy(&check(2, 100_000).stdout).contains("leaves out"));

    let least = (10..).step_by(10).find(|&megabytes| check(1, megabytes).status.success()).unwrap();
    let refusal = String::from_utf8_lossy(&check(3, least).stderr).into_owned();
    assert!(refusal.contains("a smaller model") && !refusal.contains("`layers ="), "{refusal}");
}

#[test]
fn noise_is_measured_on_several_devices_where_single_does_not_fit_one() {
    let candidates = format!("['fsdp2+tp2', {}]", faulty("fsdp2+tp2", "partial-input-grad"));
    let sandbox = Sandbox::with(&(DEBUG.to_owned() + &pair("fsdp4", &candidates, "")));
    let plan = |memory: &str| {
        sandbox.parity(&format!("check --transport sockets --device-memory {memory}"), 0).stdout
    };
    assert_has(&plan("1"), "noise: 3 runs and 4 more steps of single: 1 rank on local");
    assert_has(&plan("0.09"), "noise: 3 runs and 4 more steps of fsdp2: 2 ranks on sockets");

    let result = sandbox.result("run --transport sockets --device-memory 0.09", 1);
    let [honest, planted] = list(&result["pairs"]) else { panic!("{result}") };
    assert_eq!(honest["verdict"], "close", "{}", honest["reason"]);
    assert_has(&honest["notes"].to_string(), "noise was measured under `fsdp2`");
    assert_eq!(honest["coverage"]["gradients"]["steps"], 2);
    assert_eq!(planted["checks"]["gradients"], "failed");
}

#[test]
fn a_pair_whose_noise_fits_nowhere_is_refused_before_it_trains() {
    // The finer step is in fp64, and one long sequence cannot be split into microbatches.
    let settings =
        DEBUG.replace("seq_len = 8, global_batch = 4", "seq_len = 65536, global_batch = 1");
    let arms = ["single", "tp2"].map(|it| format!("{{ layout = '{it}', recompute = true }}"));
    let sandbox = Sandbox::with(&(settings + &pair(&arms[0], &arms[1], "")));
    let words = ["measuring the noise of", "needs about 6.4 GiB"];
    sandbox.refuses("check --device-memory 5", &words);
    assert_has(&sandbox.parity("check --device-memory 7", 0).stdout, "of single[recompute=true]");
}
