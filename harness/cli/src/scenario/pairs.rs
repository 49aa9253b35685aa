//! `[[pair]]`, which gives one pair for each of its candidates and precisions.

use std::collections::BTreeSet;

use parity_schema::arm::Precision;
use parity_schema::result::Check;

use super::arm::Inherited;
use super::fields::Item;
use super::{Arm, Expect, Kind, Pair, Scenario};
use crate::exit::Result;

const MAX_PAIRS: usize = 10_000;
pub(super) const KEYS: [&str; 8] =
    ["baseline", "candidate", "precision", "expect", "require", "trainer", "noise", "name"];

pub(super) fn read(item: Item, scenario: &Scenario) -> Result<Vec<Pair>> {
    let mut pairs = Vec::new();
    for table in item.list().map_err(|_| item.must_be("written [[pair]], with double brackets"))? {
        expand(table, scenario, &mut pairs)?;
    }
    let mut names = BTreeSet::new();
    for pair in &mut pairs {
        let (first, mut number) = (pair.name.clone(), 1);
        while !names.insert(pair.name.clone()) {
            number += 1;
            pair.name = format!("{first} #{number}");
        }
    }
    Ok(pairs)
}

fn expand(item: Item, scenario: &Scenario, pairs: &mut Vec<Pair>) -> Result<()> {
    let fields = item.table(&KEYS)?;
    let (baseline, candidates) =
        (fields.need("baseline")?, fields.need("candidate")?.one_or_more()?);
    let is_golden = baseline.text().is_ok_and(|text| text == "golden");
    let each = |key| fields.get(key).map_or_else(Vec::new, Item::one_or_many);
    let stated = |it: Item| it.one_or_more()?.into_iter().map(|it| it.parsed().map(Some)).collect();
    let precisions: Vec<Option<Precision>> =
        fields.optional("precision", stated)?.unwrap_or(vec![None]);
    if pairs.len() + candidates.len() * precisions.len() > MAX_PAIRS {
        return Err(item.refuse(format!("a scenario may have {MAX_PAIRS} pairs; split it")));
    }
    let (expect, title) =
        (fields.optional("expect", expectation)?, fields.optional("name", Item::text)?);
    if is_golden && !matches!(expect, None | Some(Expect::Auto | Expect::Bitwise)) {
        return Err(fields.need("expect")?.refuse("a golden holds to the bit; remove `expect`"));
    }
    for &candidate in &candidates {
        for &precision in &precisions {
            let arm = |item| {
                Arm::read(item, Inherited { precision, trainer: fields.get("trainer") }, scenario)
            };
            let (baseline, candidate) =
                ((!is_golden).then(|| arm(baseline)).transpose()?, arm(candidate)?);
            if is_golden && matches!(candidate.kind, Kind::Recorded { .. }) {
                return Err(candidate
                    .place
                    .refuse("a recorded arm has no golden; compare it with another log"));
            }
            let first = baseline.as_ref().map_or("golden", |arm| &arm.name);
            let spelt =
                format!("{first} vs {} ({})", candidate.name, precision.unwrap_or(Precision::Fp32));
            pairs.push(Pair {
                name: match title {
                    Some(title) if candidates.len() * precisions.len() == 1 => title.to_owned(),
                    Some(title) => format!("{title}: {spelt}"),
                    None => spelt,
                },
                baseline,
                candidate,
                expect: expect.unwrap_or(Expect::Auto),
                require: each("require").into_iter().map(Item::parsed).collect::<Result<_>>()?,
                noise: each("noise").into_iter().map(arm).collect::<Result<_>>()?,
            });
        }
    }
    Ok(())
}

fn expectation(item: Item) -> Result<Expect> {
    if !item.is_table() {
        return Ok(match item.one_of(&["auto", "bitwise", "noise", "diverge"])? {
            "bitwise" => Expect::Bitwise,
            "noise" => Expect::Noise,
            "diverge" => Expect::Diverge(None),
            _ => Expect::Auto,
        });
    }
    let fields = item.table(&["atol", "rtol", "diverge"])?;
    if let Some(check) = fields.get("diverge") {
        fields.forbid(&["atol", "rtol"], "an expected divergence")?;
        return match check.parsed()? {
            Check::Golden => Err(check.refuse("a golden must always hold; name another check")),
            check => Ok(Expect::Diverge(Some(check))),
        };
    }
    let tolerance = |key| {
        fields.optional(key, |it| {
            it.number(|x| x.is_finite() && x >= 0.0, "that is finite and not negative")
        })
    };
    match (tolerance("atol")?, tolerance("rtol")?) {
        (None, None) => Err(item.must_be("a table with `atol`, `rtol` or `diverge`")),
        (atol, rtol) => {
            Ok(Expect::Tolerance { atol: atol.unwrap_or(0.0), rtol: rtol.unwrap_or(0.0) })
        }
    }
}
