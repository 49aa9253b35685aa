//! Bad input gets one clear message and the contract's exit code, before any training.

use serde_json::{Value, json};

use crate::support::{MICRO, MICRO_CONFIG, Sandbox, assert_has, bits, pair, preset};

/// A valid scenario, with `from` replaced by `to`.
fn changed(from: &str, to: &str) -> Sandbox {
    let sandbox = Sandbox::with(&[MICRO, &pair("single", "ddp2", "")].concat());
    sandbox.replace("parity.toml", from, to);
    sandbox
}

fn with_checkpoint() -> Sandbox {
    let sandbox = changed("config = 'micro.json'", "checkpoint = 'seed'");
    sandbox.parity("seed micro.json", 0);
    sandbox
}

#[test]
fn a_misspelt_key_is_shown_with_its_line_and_a_suggestion() {
    let sandbox = changed("steps", "stpes");
    for verb in ["run", "check"] {
        sandbox.refuses(verb, &["parity.toml:3:", "unknown key `stpes`", "did you mean `steps`?"]);
    }
    changed("candidate", "canditate").refuses("run", &["parity.toml:6:", "`candidate`?"]);
    changed("config = 'micro.json'", "preset = 'lama-tiny'").refuses("run", &["llama-tiny"]);
}

#[test]
fn a_layout_that_does_not_fit_is_refused_with_its_numbers() {
    for (layout, words) in [
        ("tp3", "tp3 does not divide the model's 4 key/value heads"),
        ("ddp3", "3 x 1 x 1 = 3 does not divide the global batch of 8"),
        ("cp3", "2 x cp = 6 does not divide seq_len = 32"),
        ("pp8", "the model has 4"),
        ("ep2", "must divide 1 x 1 x 1 = 1"),
        ("fsdp2+ep2", "needs a model with experts"),
        ("fsdp0", "needs a number of ranks from 1"),
        ("fsdp2+fsdp2", "gives `fsdp` twice"),
        ("fdsp2", "is not a layout term"),
        ("ddp2048", "2048 ranks, and the limit is 1024"),
        ("ddp99999999999999999999", "needs a number of ranks from 1"),
    ] {
        Sandbox::with(&(preset("llama-tiny") + &pair("single", layout, "")))
            .refuses("run", &["parity.toml:6:", words]);
    }
}

#[test]
fn a_missing_checkpoint_is_named() {
    changed("config = 'micro.json'", "checkpoint = 'nowhere'")
        .refuses("run", &["parity.toml:1:", "nowhere: there is no such folder"]);
}

#[test]
fn a_truncated_checkpoint_is_refused_with_both_sizes() {
    let sandbox = with_checkpoint();
    let bytes = std::fs::read(sandbox.path("seed/model.safetensors")).unwrap();
    let kept = bytes.len() - 100;
    sandbox.write("seed/model.safetensors", &bytes[..kept]);
    let sizes = format!("it has {kept} bytes and needs {}", bytes.len());
    sandbox.refuses("run", &["parity.toml:1:", "model.safetensors: it is truncated", &sizes]);
}

#[test]
fn a_checkpoint_index_cannot_point_outside_its_folder() {
    let sandbox = with_checkpoint();
    let outside = sandbox.path("outside.safetensors");
    std::fs::rename(sandbox.path("seed/model.safetensors"), &outside).unwrap();
    for file in ["../outside.safetensors", outside.to_str().unwrap()] {
        let index = json!({ "weight_map": { "lm_head.weight": file } });
        sandbox.write("seed/model.safetensors.index.json", index.to_string());
        sandbox.refuses("run", &[file, "points outside the checkpoint's folder"]);
    }
}

#[test]
fn a_token_outside_the_vocabulary_is_refused_with_its_place() {
    let sandbox = Sandbox::linked_to("fixtures");
    let head = MICRO.replace("data = {", "data = { tokens = 'fixtures/llama/tokens.npy',");
    sandbox.write("parity.toml", head + &pair("single", "ddp2", ""));
    sandbox.refuses("run", &["parity.toml:2:", "token 133 at index 0", "vocabulary of 16"]);
}

#[test]
fn asking_for_a_gpu_without_one_could_not_run() {
    let sandbox = Sandbox::with(&[MICRO, &pair("single", "ddp2", "")].concat());
    assert_has(&sandbox.parity("run --device cuda", 3).stderr, "--device cuda needs a GPU");
    sandbox.refuses("run --transport nccl", &["runs on GPUs"]);
}

#[test]
fn zero_negative_nan_and_enormous_settings_are_refused_by_name() {
    let sizes = [("seq_len", "8"), ("global_batch", "4"), ("steps", "3"), ("lr", "3e-3")];
    for bad in ["0", "-1", "nan", "inf", "9223372036854775807", "'8'"] {
        for (key, good) in sizes {
            changed(&format!("{key} = {good}"), &format!("{key} = {bad}"))
                .refuses("run", &[&format!("`{key}` must be")]);
        }
        changed("'ddp2'", &format!("{{ layout = 'ddp2', microbatches = {bad} }}"))
            .refuses("run", &["`microbatches` must be"]);
    }
    for (key, bad) in [
        ("eps", "0"),
        ("clip_norm", "0"),
        ("clip_norm", "nan"),
        ("weight_decay", "-0.1"),
        ("weight_decay", "1e300"),
        ("warmup_steps", "-1"),
        ("betas", "[0.9, 1.0]"),
        ("betas", "[0.9]"),
    ] {
        changed("lr =", &format!("{key} = {bad}, lr ="))
            .refuses("run", &["parity.toml:3:", &format!("`{key}` must be")]);
    }
    changed("'ddp2'", "'ddp2'\nexpect = { atol = nan }").refuses("run", &["`atol` must be"]);
}

#[test]
fn flags_out_of_range_are_refused_by_name() {
    let sandbox = Sandbox::empty();
    for (line, flag) in [
        ("run --steps 0", "--steps"),
        ("run --jobs 0", "--jobs"),
        ("run --timeout 0", "--timeout"),
        ("sweep --ranks 100000", "--ranks"),
        ("diff a b --atol -1", "--atol"),
        ("diff a b --rtol nan", "--rtol"),
        ("diff a b --steps 9..3", "--steps"),
    ] {
        sandbox.refuses(line, &["invalid value", flag]);
    }
}

#[test]
fn a_config_that_cannot_be_honoured_is_refused_by_name() {
    let sandbox = Sandbox::with(&[MICRO, &pair("single", "ddp2", "")].concat());
    for (key, value) in [
        ("hidden_act", json!("gelu")),
        ("attention_bias", json!(true)),
        ("hidden_size", json!(0)),
        ("hidden_size", json!(1_000_000_000_000_u64)),
        ("vocab_size", json!(-1)),
    ] {
        let mut config: Value = serde_json::from_str(MICRO_CONFIG).unwrap();
        config[key] = value;
        sandbox.write("micro.json", config.to_string());
        sandbox.refuses("run", &["micro.json", &format!("`{key}`")]);
    }
}

#[test]
fn a_run_that_will_not_fit_in_memory_is_refused_with_the_numbers() {
    changed("seq_len = 8, global_batch = 4", "seq_len = 1048576, global_batch = 1048576")
        .refuses("run", &["needs about", "GiB is available"]);
}

#[test]
fn a_scenario_that_is_empty_huge_or_nested_without_end_is_refused() {
    Sandbox::with("").refuses("run", &["it has no [[pair]]"]);
    Sandbox::with(&"#".repeat(2 << 20)).refuses("run", &["2097152 bytes, and the limit is"]);
    Sandbox::with(&format!("a = {}", "[".repeat(100_000))).refuses("run", &["not valid TOML"]);
}

#[test]
fn files_saved_on_windows_give_the_same_bits() {
    let sandbox = Sandbox::new();
    let head = MICRO.replace("data = {", r"data = { text = 'data\corpus.txt',");
    let files = [
        ("parity.toml", head + &pair("single", "ddp2", "")),
        ("micro.json", MICRO_CONFIG.replace("\"vocab_size\": 16", "\"vocab_size\": 256")),
        ("data/corpus.txt", "one line of text\nand another one\n".repeat(30)),
    ];
    let [plain, marked, wide] = ["plain", "UTF-8", "UTF-16"].map(|encoding| {
        for (name, contents) in &files {
            let windows = format!("\u{feff}{}", contents.replace('\n', "\r\n"));
            let bytes: Vec<u8> = match encoding {
                "plain" => contents.clone().into_bytes(),
                "UTF-8" => windows.into_bytes(),
                _ => windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            };
            sandbox.write(name, bytes);
        }
        bits(&sandbox.result("run", 0))
    });
    assert_eq!(plain, marked);
    assert_eq!(plain, wide);
}

#[test]
fn a_corpus_that_was_not_taken_as_utf8_says_so() {
    let sandbox = changed("data = {", "data = { text = 'corpus.txt',");
    sandbox.replace("micro.json", "\"vocab_size\": 16", "\"vocab_size\": 256");
    sandbox.write("corpus.txt", "café au lait\n".repeat(30));
    let plain = sandbox.result("run", 0);
    assert!(!plain["pairs"][0]["notes"].to_string().contains("UTF-8"));

    sandbox.write("corpus.txt", b"caf\xe9 au lait\n".repeat(30));
    let legacy = sandbox.result("run", 0);
    let note = "corpus.txt was read as windows-1252";
    assert_has(&legacy["pairs"][0]["notes"].to_string(), note);
    assert_has(&sandbox.parity("check", 0).stdout, note);
    assert_eq!(bits(&legacy), bits(&plain));
}
