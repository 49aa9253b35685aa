//! Reading logs.

use std::fs;

use parity_import::logs::LogErrorKind::{
    Ambiguous, Malformed, NoLoss, OverLimit, UnknownMetric, Unreadable,
};
use parity_import::logs::{LogOptions, read_log};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::log_files::{
    SHAPES, assert_refused, assert_warns, console, events, gzip, losses, metric, pattern, read,
    read_with,
};

#[test]
fn every_format_is_known_by_its_content_gzipped_or_not() {
    for (format, name, content) in SHAPES {
        for log in [
            read(content),
            read(gzip(content.as_bytes())),
            read_with(content, &metric(name)).unwrap(),
        ] {
            assert_eq!((log.format, log.metric.as_str()), (format, name), "{content}");
            assert_eq!(log.curve.steps, [1, 2], "{content}");
            assert_eq!(log.curve.loss, [7.25, 6.5], "{content}");
            let norms =
                if content.contains("norm") { vec![Some(3.0), Some(2.0)] } else { Vec::new() };
            assert_eq!(log.curve.grad_norm, norms, "{content}");
        }
    }
}

#[test]
fn paritys_own_output_is_exact_and_asks_which_arm() {
    let result = r#"{"format": 1, "pairs": [{"scenario": "s", "name": "a vs b",
        "baseline": {"name": "a", "steps": [1, 2], "loss": [7.25, 6.5], "grad_norm": [3.0, null]},
        "candidate": {"name": "b", "steps": [1, 2], "loss": [7.25, "inf"], "grad_norm": []}}]}"#;
    let table = "scenario,pair,step,baseline_loss,candidate_loss,loss_gap,baseline_grad_norm,candidate_grad_norm\n\
                 s,a vs b,1,7.25,7.25,0,3.0,\ns,a vs b,2,6.5,inf,inf,,\n";
    for content in [result, table] {
        assert_refused(content, Ambiguous, "s/a vs b/candidate - loss");
        assert_eq!(losses(content, "candidate"), [7.25, f64::INFINITY]);
        let baseline = read_with(content, &metric("baseline")).unwrap();
        assert_eq!(baseline.curve.grad_norm, [Some(3.0), None]);
        assert!(baseline.resolution.loss.is_empty());
    }
    assert_refused(r#"{"format": 99, "pairs": []}"#, Malformed, "newer parity");
}

#[test]
fn tables_as_people_save_them_read_like_clean_ones() {
    let clean = "step,loss\n999,7.25\n1000,6.55\n";
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{clean}").encode_utf16().flat_map(order).collect::<Vec<u8>>()
    };
    let mut files = vec![utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
    files.push(b"R\xe9sum\xe9\nstep;loss\n999;7,25\n1\xa0000;6,55\n".to_vec());
    let texts = [
        "\u{feff}step,loss\r\n999,7.25\r\n1000,6.55",
        "step,loss\r999,7.25\r1000,6.55\r",
        "sep=;\nSTEP;LOSS\n999;7,25\n1.000;6,55\n",
        "Loss,,\nSteps,2,\n,,\nStep , Loss ,\n999, 7.25,\n\n,,\n\"1,000\",\"6.55\",\n",
        "Training Loss\tStep\n7.25\t999.0\n6.55E+00\t1000.0\n",
        "step, loss\n999, 7.25\n1000, 6.55\n",
        "step,note,loss\n999,\"two\nlines\",\"7,25\"\nstep,note,loss\n1000,,\"6,55\"\n",
        "```\n| step | loss |\n|---|---|\n| 999 | 7.25 |\n| 1000 | 6.55 |\n```\n",
        "STEP 999 LOSS 7.25\rSTEP 1,000 LOSS 6.55",
    ];
    files.extend(texts.map(|text| text.as_bytes().to_vec()));
    let expected = read(clean);
    for file in files {
        let log = read(&file);
        assert_eq!(log.curve, expected.curve, "{}", String::from_utf8_lossy(&file));
        assert_eq!(log.resolution, expected.resolution);
    }
}

#[test]
fn utf16_needs_no_byte_order_mark() {
    for text in ["step,loss\n1,7.25\n2,6.5\n", "Résumé\nstep,loss\n1,7.25\n2,6.5\n"] {
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        assert_eq!(read(little).curve.loss, [7.25, 6.5], "{text}");
        assert_eq!(read(big).curve.loss, [7.25, 6.5], "{text}");
    }
}

#[test]
fn latin1_after_a_utf8_mark_is_still_latin1() {
    let log = read(b"\xef\xbb\xbfstep,caf\xe9 - loss\n1,7.25\n2,6.5\n");
    assert_eq!(log.metric, "café - loss");
}

#[test]
fn quoted_cells_read_the_same_between_any_delimiters() {
    for content in [
        "step, note, loss\n1, \"a, b\", 7.25\n2, \"say \"\"c, d\"\"\" , 6.5\n",
        "step;note;loss\n1;\"a;b\";7,25\n2;\"c\n;d\";6,5\n",
        "step\tnote\tloss\n1\t\"a\tb\"\t7.25\n2\t\t6.5\n",
        "step | note | loss\n1 | \"a | b\" | 7.25\n2 | 3\" disk | 6.5\n",
        "step   note \t loss\n   1   \"a b\"\t7.25\n   2   c      6.5  \n",
    ] {
        let log = read(content);
        assert_eq!(log.curve.steps, [1, 2], "{content}");
        assert_eq!(log.curve.loss, [7.25, 6.5], "{content}");
    }
}

#[test]
fn digits_after_a_closing_quote_are_not_joined_to_the_number() {
    assert_refused("step,loss\n1,7.25\n2,\"6.5\"1\n", Malformed, "line 3: `loss` is `\"6.5\"1`");
}

#[test]
fn lines_inside_a_quoted_cell_count_towards_line_numbers() {
    assert_refused("step,note,loss\n1,\"a\n\nb\",7.25\n2,,6.5.1\n", Malformed, "line 5");
}

#[test]
fn a_quote_left_open_in_the_last_line_marks_it_as_cut_short() {
    let log = read("step,loss\n1,7.25\n2,6.5\n3,\"5.7");
    assert_eq!(log.curve.loss, [7.25, 6.5]);
    assert_warns(&log, "left out line 4, the last, which is cut short");
}

#[test]
fn a_repeated_header_loses_no_row_above_it() {
    for content in [
        "step,loss\n1,7.25\nstep,loss\nstep,loss\nstep,loss\n2,6.5\n",
        "step,loss\n1,7.25\nwarming up\nsaved\nresumed\nstep,loss\n2,6.5\n",
        "step,note,loss\n1,\"a\nb\nc\nd\",7.25\nstep,note,loss\n2,,6.5\n",
        "note,step,loss\n\"a\nb\",1,7.25\n,2,6.5\n",
        "step,\"Training\nloss\"\n1,7.25\n2,6.5\n",
    ] {
        assert_eq!(read(content).curve.loss, [7.25, 6.5], "{content}");
    }
}

#[test]
fn no_row_is_lost_in_silence() {
    assert_warns(&read("1,7.25\nstep,loss\n2,6.5\n"), "1 row of numbers above the header (line 1)");
    for content in [
        "step,loss,note\n1,7.5,\n2,7.25,\"oops\n3,6.5,\n4,6.25,end\"\n5,6.0,\n",
        "step,loss,note\n1,7.5,\n2,7.25,\"oops\n3,6.5,\"oops\n4,6.25,\n",
    ] {
        assert_refused(content, Malformed, "line 3: a quote opens here");
    }
}

#[test]
fn a_row_of_totals_is_no_step() {
    let log = read("Wall time,Step,Value\n100.5,1,7.25\n101.5,2,6.5\nTotal,3,13.75\n");
    assert_eq!(log.curve.steps, [1, 2]);
    assert_warns(&log, "1 row of totals (line 4)");
    assert_eq!(read("kind,step,loss\ntotal,1,7.25\ntotal,2,6.5\n").curve.steps, [1, 2]);
}

#[test]
fn a_console_dict_may_give_its_step_as_a_fraction() {
    let log = read(
        "{'loss': 7.25, 'epoch': 0.1, 'global_step/max_steps': '1/90'}\n\
         {'loss': 6.5, 'epoch': 0.5, 'global_step/max_steps': '5/90'}\n",
    );
    assert_eq!(log.curve.steps, [1, 5]);
}

#[test]
fn doubtful_values_are_refused_with_their_line() {
    assert_refused("step,loss\n1,7.25\n2,\"6,500\"\n", Malformed, "line 3: `loss` is `6,500`");
    assert_refused("step,loss\n1,7.25\n2,#DIV/0!\n", Malformed, "#DIV/0!");
    assert_refused("step,loss\n1,7.25\n2,6,5\n", Malformed, "line 3");
    assert_refused("step,loss\n999,7.25\n1.000,6.5\n", Malformed, "`1.000`");
    assert_refused("step 1 loss: 7.25\nstep 2 loss: 6.5.1\n", Malformed, "line 2");
    assert_refused("step,loss\n1,7.25\n2,7.0\nloss,step\n6.5,3\n", Ambiguous, "second header");
    assert_refused(
        "{\"step\": 1, \"loss\": 7}\n{\"step\": 2, \"lo\n{\"step\": 3}\n",
        Malformed,
        "line 2",
    );
}

#[test]
fn a_file_with_no_training_loss_is_refused() {
    assert_refused("", NoLoss, "empty");
    assert_refused("step 1 val_loss 9.0\n", NoLoss, "val_loss");
    assert_refused("step,accuracy\n1,0.5\n", NoLoss, "accuracy");
    assert_refused("x,y\n1,0.5\n2,0.6\n", NoLoss, "--metric");
    assert_refused("step=1, loss scale: 1024\n", NoLoss, "--pattern");
    assert_refused("loss: 7.25\n", NoLoss, "no step");
    assert_refused(r#"{"traceEvents": []}"#, NoLoss, "parity trace");
}

#[test]
fn several_runs_or_losses_are_listed_and_never_guessed() {
    let runs = "Step,owl - loss,elk - loss,elk - grad_norm\n1,7.25,5.5,3.0\n";
    assert_refused(runs, Ambiguous, "elk - loss");
    assert_eq!(losses(runs, "elk"), [5.5]);
    assert!(read_with(runs, &metric("owl - loss")).unwrap().curve.grad_norm.is_empty());
    assert_eq!(read_with(runs, &metric("loss")).unwrap_err().kind, Ambiguous);
    assert_eq!(read_with(runs, &metric("yak")).unwrap_err().kind, UnknownMetric);

    let parts = "step 1 actor_loss -0.5 critic_loss 0.25 reward 3.5\n";
    assert_refused(parts, Ambiguous, "critic_loss");
    assert_eq!(losses(parts, "Actor-Loss"), [-0.5]);
    assert_eq!(losses(parts, "reward"), [3.5]);
    assert_refused("step,loss,loss\n1,7.25,5.5\n", Ambiguous, "column 3 - loss");
    assert_warns(&read("step,loss,aux_loss\n1,7.25,0.5\n"), "not `aux_loss`");
}

#[test]
fn repeated_and_unordered_steps_are_merged() {
    let log = read(console(&[(1, 7.0), (3, 5.0), (1, 7.0), (2, 6.0), (3, 5.0)]));
    assert_eq!(log.curve.loss, [7.0, 6.0, 5.0]);
    assert_warns(&log, "2 exact repeats");
    assert_warns(&log, "out of order");
}

#[test]
fn ranks_that_disagree_are_refused() {
    let ranks = "[rank0] step 1 loss 7.0\n[rank1] step 1 loss 7.5\n[rank0] step 2 loss 6.0\n[rank1] step 2 loss 6.5\n";
    assert_refused(ranks, Ambiguous, "loss@rank1");
    assert_eq!(losses(ranks, "loss@rank0"), [7.0, 6.0]);
    assert_eq!(losses(ranks, "@last"), [7.5, 6.5]);
    assert_eq!(losses(ranks, "@order"), [7.0, 7.5, 6.0, 6.5]);
    assert_refused(console(&[(1, 7.0), (1, 7.5), (2, 6.0), (2, 6.5)]), Ambiguous, "loss@last");
}

#[test]
fn a_restart_replaces_what_it_went_back_over_except_nan() {
    let log =
        read(console(&[(1, 7.0), (2, 6.0), (3, 5.0), (4, 4.0), (5, 3.0), (3, 5.5), (4, 4.5)]));
    assert_eq!(log.curve.loss, [7.0, 6.0, 5.5, 4.5]);
    assert_warns(&log, "back to step 3 (line 6)");
    let log = read(console(&[(1, 7.0), (2, 6.0), (3, f64::NAN), (2, 6.5), (3, 5.5)]));
    assert!(log.curve.loss[2].is_nan());
}

#[test]
fn starting_over_is_another_run_even_if_the_first_step_agrees() {
    let twice = console(&[(1, 7.0), (2, 6.0), (3, 5.0), (1, 7.0), (2, 6.5)]);
    assert_refused(&twice, Ambiguous, "loss@run2");
    assert_eq!(losses(&twice, "loss@run1"), [7.0, 6.0, 5.0]);
    assert_eq!(losses(&twice, "loss@run2"), [7.0, 6.5]);
}

#[test]
fn dummy_losses_go_and_real_negative_ones_stay() {
    let log = read(console(&[(1, -2.0), (1, 0.5), (2, -0.25), (2, -2.0)]));
    assert_eq!(log.curve.loss, [0.5, -0.25]);
    assert_warns(&log, "dummy");
    assert_eq!(
        read(console(&[(1, 0.0), (2, -0.25), (3, 0.0), (4, -1.0)])).curve.loss,
        [0.0, -0.25, 0.0, -1.0]
    );
    assert_refused(console(&[(1, -1.0), (2, -1.0)]), NoLoss, "last stage");
}

#[test]
fn a_nan_loss_is_kept() {
    let files = [
        "step 1 loss 7.25\nstep 2 loss -nan\n",
        "step,loss\n1,7.25\n2,NaN\n",
        "{\"step\": 1, \"loss\": 7.25}\n{\"step\": 2, \"loss\": NaN}\n",
        "{\"step\": 1, \"loss\": 7.25}\n{\"step\": 2, \"loss\": \"nan\"}\n",
        r#"{"lm loss": {"values": {"1": 7.25, "2": "nan"}}, "time": {"values": {"2": 0.5}}}"#,
        "iteration 1/ 2 | lm loss: 7.25 |\niteration 2/ 2 | loss scale: 1.0 | number of nan iterations: 1 |\n",
    ];
    for file in files {
        assert!(read(file).curve.loss[1].is_nan(), "{file}");
    }
    assert_warns(&read("step,loss\n1,7.25\n2,\n3,6.5\n"), "1 step with no `loss` (line 3)");
}

#[test]
fn precision_is_the_files_and_not_each_values() {
    let units =
        |values: &str| read(format!("loss\n{}\n", values.replace(' ', "\n"))).resolution.loss;
    assert_eq!(units("10.1234 2.5 2.4321"), [1e-4; 3]);
    assert_eq!(units("10.12 9.5 9.123 0.9876"), [1e-2, 1e-3, 1e-3, 1e-4]);
    assert_eq!(units("1.250000E+01 9.500000E+00 nan"), [1e-5, 1e-6, 0.0]);
    assert!(units("2.5 2.299999952316284").is_empty());
}

#[test]
fn a_last_line_is_left_out_only_if_it_is_cut_short() {
    let files = [
        ("step,loss\n1,7.2511\n2,6.5022\n3,5.7533", 2),
        ("loss,step\n7.25,10\n6.5,11\n5.75,12", 1),
        ("step,loss,lr\n1,7.25,0.1\n2,6.5,0.1\n3,5.75,0.1", 5),
        ("step 1 loss 7.2511\nstep 2 loss 6.5022\nstep 3 loss 5.7533", 2),
        ("step 1 loss 7.25 lr 0.1\nstep 2 loss 6.5 lr 0.1\nstep 3 loss 5.75 lr 0.1", 8),
        ("{\"step\":1,\"loss\":7.25}\n{\"step\":2,\"loss\":6.5}\n{\"step\":3,\"loss\":5.75}", 2),
    ];
    for (whole, lost) in files {
        let log = read(whole);
        assert!(log.curve.steps.len() == 3 && log.warnings.is_empty(), "{whole}");
        let log = read(&whole[..whole.len() - lost]);
        assert_eq!(log.curve.steps.len(), 2, "{whole}");
        assert_warns(&log, "cut short");
    }
}

#[test]
fn a_pattern_reads_the_rest() {
    let content = "t=10 cost=7.25e0 g=3.0\nt=20 cost=nan g=2.0\n";
    let named = pattern(r"t=(?P<step>\d+) cost=(?P<loss>[\d.e]+) g=(?P<grad_norm>\S+)");
    assert_eq!(read_with(content, &named).unwrap().curve.grad_norm, [Some(3.0), Some(2.0)]);
    let curve = read_with(content, &pattern(r"t=(\d+) cost=([\d.]+)")).unwrap().curve;
    assert!(curve.steps == [10, 20] && curve.loss[0] == 7.25 && curve.loss[1].is_nan());
    assert_eq!(read_with(content, &pattern(r"cost=(\S+)")).unwrap().curve.steps, [1, 2]);
    for (regex, kind) in
        [("(", Malformed), ("cost", Malformed), ("(?P<los>.)", Malformed), ("zz(.)", NoLoss)]
    {
        assert_eq!(read_with(content, &pattern(regex)).unwrap_err().kind, kind, "{regex}");
    }
}

#[test]
fn event_files_are_checked() {
    let mut file = events("train/loss", &[(1, 7.25), (2, 6.5)]);
    let log = read(&file);
    assert!(log.curve.loss == [7.25, 6.5] && log.resolution.loss.is_empty());
    assert_warns(&read(&file[..file.len() - 3]), "cut short");
    file[20] ^= 1;
    assert_refused(file, Malformed, "event 1 is damaged");
}

#[test]
fn a_folder_gives_its_events_or_its_one_log() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, content: Vec<u8>| {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, content).unwrap();
    };
    let read_folder = || read_log(folder.path(), &LogOptions::default());
    write("a.log", console(&[(1, 9.0)]).into_bytes());
    assert_eq!(read_folder().unwrap().curve.loss, [9.0]);
    write("b.log", Vec::new());
    assert_eq!(read_folder().unwrap_err().kind, Ambiguous);
    write("owl/events.out.tfevents.100", events("loss", &[(1, 7.25)]));
    write("owl/events.out.tfevents.200", events("loss", &[(2, 6.5)]));
    assert_eq!(read_folder().unwrap().curve.loss, [7.25, 6.5]);
    write("elk/events.out.tfevents.300", events("loss", &[(1, 5.5)]));
    assert_eq!(read_folder().unwrap_err().kind, Ambiguous);
    assert_eq!(read_log(folder.path(), &metric("elk")).unwrap().curve.loss, [5.5]);
}

#[test]
fn files_past_a_limit_are_refused() {
    assert_refused(vec![b'.'; 17 << 20], OverLimit, "16 MiB");
    assert_refused("{\"a\":".repeat(100), OverLimit, "64");
    assert_refused(gzip(&vec![b'\n'; 1 << 20]).repeat(64), OverLimit, "unpack");
    let series: String = (0..100_001).map(|index| format!("{{\"m{index}\": 1}}\n")).collect();
    assert_refused(series, OverLimit, "100000 series");
    assert_refused("step,loss\n100000000000000000,7.25\n", OverLimit, "2^53");
    assert_refused(&gzip(console(&[(1, 7.0)]).as_bytes())[..15], Unreadable, "cut short");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        cases: 2000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn printed_numbers_are_read_to_the_bit(value in 1.0..1e4_f64, decimals in 0..18_usize) {
        let printed = [format!("{value:.decimals$}"), format!("{value:.decimals$e}")];
        let log = read(format!("step 1 loss {}\nstep 2 loss {}\n", printed[0], printed[1]));
        prop_assert_eq!(log.curve.loss, printed.map(|text| text.parse::<f64>().unwrap()).to_vec());
    }
}
