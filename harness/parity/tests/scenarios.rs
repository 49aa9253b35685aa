//! What is wrong in a scenario is said with its line, and the schema says what is right.

use std::path::Path;

use parity_harness::{Error, Scenario, scenario_schema};
use serde_json::{Value, json};

const PAIR: &str = "[[pair]]\nbaseline = 'single'\n";

#[track_caller]
fn assert_refused(text: &str, line: usize, message: &str) {
    let Err(Error::Scenario { location, problem }) = Scenario::parse(text, Path::new("x.toml"))
    else {
        panic!("this is no error of a scenario's line:\n{text}");
    };
    assert_eq!((location.line, problem.as_str()), (line, message), "{text}");
}

#[test]
fn a_key_that_is_missing_is_named_with_its_table() {
    assert_refused("\n[data]\nseq_len = 3", 2, "`data` needs the key `global_batch`; add it");
    assert_refused("[trainer.a]\ncwd = 'x'", 1, "`a` needs the key `command`; add it");
    assert_refused(PAIR, 1, "`pair` needs the key `candidate`; add it");
    let resume = format!("{PAIR}candidate = {{ layout = 'tp2', resume = {{ step = 1 }} }}");
    assert_refused(&resume, 3, "`resume` needs the key `layout`; add it");
}

#[test]
fn an_unknown_key_gets_a_suggestion_or_the_keys_that_there_are() {
    let nested = format!("{PAIR}candidate = [\n'ddp2',\n{{ layout = 'tp2', recompte = true }}]");
    assert_refused(&nested, 5, "unknown key `recompte`; did you mean `recompute`?");
    let keys = "unknown key `zzz`; the keys here are preset, checkpoint, config, seed, layers";
    assert_refused("[model]\nzzz = 1", 2, keys);
}

#[test]
fn a_value_of_the_wrong_type_is_told_what_it_must_be() {
    for (text, message) in [
        ("model = 3", "`model` must be a table"),
        ("[[model]]", "`model` must be a table"),
        ("train = 1979-05-27", "`train` must be a table"),
        ("trainer = 3", "`trainer` must be a table"),
        ("[pair]", "`pair` must be written [[pair]], with double brackets"),
        ("needs = 'cpu'", "`needs` must be one of: \"gpu\""),
        ("train = { steps = 1, betas = 3 }", "`betas` must be a list in brackets"),
        ("train.steps = 1e3", "`steps` must be a whole number from 1 to 10000000"),
        ("model.config = \"a\\u0000\"", "`config` must be a string in quotes"),
    ] {
        assert_refused(text, 1, message);
    }
    for (rest, message) in [
        ("candidate = 3", "`candidate` must be a layout such as \"fsdp2\", or a table"),
        ("candidate = []", "`candidate` must be more than an empty list"),
        ("candidate = { recompute = 1 }", "`recompute` must be true or false"),
        (
            "expect = 'close'",
            "`expect` must be one of: \"auto\", \"bitwise\", \"noise\", \"diverge\"",
        ),
        (
            "precision = 'a, expected b'",
            "`precision`: `a, expected b` is not one of: bf16, fp16, fp32, fp64",
        ),
    ] {
        assert_refused(&format!("{PAIR}{rest}"), 3, message);
    }
}

#[test]
fn keys_that_exclude_each_other_are_refused_at_the_one_to_remove() {
    let both = "[model]\npreset = 'llama-tiny'\nconfig = 'a.json'";
    assert_refused(both, 3, "give `preset` or `config`, not both");
    let stray = format!("{PAIR}[pair.candidate]\nlog = 'a.log'\nfault = 'own-init'");
    assert_refused(&stray, 5, "`fault` does not apply to a recorded arm; remove it");
}

#[test]
fn the_schema_has_the_keys_the_ranges_and_the_words_that_are_read() {
    let schema = scenario_schema();
    let at = |pointer: &str| -> &Value { schema.pointer(pointer).expect(pointer) };
    assert_eq!(at("/additionalProperties"), false);
    assert_eq!(at("/properties/data/required"), &json!(["seq_len", "global_batch"]));
    assert_eq!(at("/properties/train/properties/steps/maximum"), 10_000_000);
    assert_eq!(at("/properties/train/properties/clip_norm/exclusiveMinimum"), 0.0);
    assert_eq!(at("/properties/model/properties/preset/enum/0"), "llama-tiny");
    let arm = "/properties/pair/items/properties/baseline/anyOf/1/properties";
    assert_eq!(at(&format!("{arm}/precision/enum")), &json!(["bf16", "fp16", "fp32", "fp64"]));
    assert!(!schema.to_string().contains("null"), "TOML cannot write one");
}
