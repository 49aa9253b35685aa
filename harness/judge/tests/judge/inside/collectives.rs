//! The collectives of a user's trainer.

use super::*;

#[test]
fn collectives_are_held_to_the_baselines() {
    const GATHER: &str = "forward all_gather bf16 unknown waited";
    const REGATHER: &str = "backward all_gather bf16 unknown waited";
    const SCATTER: &str = "backward reduce_scatter fp32 gradients waited";
    let against = |calls| {
        let recording = json!({"has_coarse_weights": true});
        let due = Trainer { calls: &[GATHER, REGATHER, SCATTER], recording, ..baseline() };
        between(&due, &Trainer { calls, ..due.clone() })
    };
    let activations = &[GATHER, REGATHER, "backward all_reduce bf16 activations waited", SCATTER];
    assert_passes(&against(activations), Check::Collectives);
    for (calls, words) in [
        (&[GATHER, SCATTER][..], "backward all-gather: missing"),
        (&[GATHER, REGATHER, "backward reduce_scatter bf16 gradients waited"], "travel in bf16"),
        (&[GATHER, REGATHER, "backward reduce_scatter fp32 gradients never"], "never waited for"),
    ] {
        assert_first_finding(&against(calls), Check::Collectives, words);
    }
}

#[test]
fn the_recorders_collectives_are_held_to_the_settings_that_it_was_given() {
    const GATHER: &str = "forward all_gather bf16 unknown waited";
    const REGATHER: &str = "backward all_gather bf16 unknown waited";
    const SCATTER: &str = "backward reduce_scatter fp32 gradients waited";
    const COARSE: &str = "backward reduce_scatter bf16 gradients waited";
    let told = |strategy, calls| {
        let recording =
            json!({"is_attached": false, "is_traced": true, "has_coarse_weights": true});
        let due = Trainer { recording, calls, ..baseline() };
        let declared = Some(Declared { strategy, resume: None, states_precision: true });
        between(&due, &Trainer { calls, declared, ..due.clone() })
    };
    let fsdp2 = Strategy::new("fsdp2".parse().unwrap(), Precision::Bf16);
    assert_passes(&told(fsdp2, &[GATHER, GATHER, REGATHER, SCATTER]), Check::Collectives);
    assert_passes(&told(fsdp2, &[GATHER, SCATTER]), Check::Collectives);

    let (kept, coarse) = (&[GATHER, GATHER, SCATTER], &[GATHER, REGATHER, COARSE]);
    assert_first_finding(&told(fsdp2, kept), Check::Collectives, "backward all-gather: missing");
    assert_first_finding(&told(fsdp2, coarse), Check::Collectives, "`reduce_precision` is fp32");
    let meant =
        Strategy { reshard_after_forward: false, reduce_precision: Precision::Bf16, ..fsdp2 };
    assert_passes(&told(meant, kept), Check::Collectives);
    assert_passes(&told(meant, coarse), Check::Collectives);
}
