//! `[[pair]]`, which gives one pair for each of its candidates and precisions.

use std::collections::{BTreeMap, BTreeSet};

use parity_judge::Expect;
use parity_schema::arm::Precision;
use parity_schema::result::Check;

use super::arm::Inherited;
use super::file::{ExpectTable, ExpectWord, PairTable};
use super::reader::{Reader, key};
use super::shapes::{Located, OneOrMany, Table, TextOrTable};
use super::{Arm, Kind, Trainer};
use crate::Result;

const MAX_PAIRS: usize = 10_000;
/// As a baseline, this stands for the candidate's accepted curve.
const GOLDEN: &str = "golden";

/// One baseline, one candidate and one precision.
pub(crate) struct Pair {
    pub(crate) name: String,
    /// `None` holds the candidate to its golden alone.
    pub(crate) baseline: Option<Arm>,
    pub(crate) candidate: Arm,
    pub(crate) expect: Expect,
    pub(crate) require: Vec<Check>,
    /// Honest variants of the baseline.
    pub(crate) noise: Vec<Arm>,
}

impl Pair {
    pub(crate) fn arms(&self) -> impl Iterator<Item = &Arm> {
        self.baseline.iter().chain([&self.candidate]).chain(&self.noise)
    }

    pub(super) fn arms_mut(&mut self) -> impl Iterator<Item = &mut Arm> {
        self.baseline.iter_mut().chain([&mut self.candidate]).chain(&mut self.noise)
    }

    pub(crate) fn baseline_name(&self) -> &str {
        self.baseline.as_ref().map_or(GOLDEN, |arm| &arm.name)
    }
}

impl Reader<'_> {
    pub(super) fn pairs(
        &self,
        tables: &[Located<Table<PairTable>>],
        trainers: &BTreeMap<String, Trainer>,
    ) -> Result<Vec<Pair>> {
        let mut pairs = Vec::new();
        for Located { value: Table(table), offset } in tables {
            let candidates = self.one_or_more("candidate", &table.candidate)?;
            let precisions = self.precisions(table)?;
            let count = candidates.len() * precisions.len();
            if pairs.len() + count > MAX_PAIRS {
                let problem = format!("a scenario may have {MAX_PAIRS} pairs; split it");
                return Err(self.source.refuse(*offset, problem));
            }
            for candidate in &candidates {
                for &precision in &precisions {
                    let trainer = table.trainer.as_ref();
                    let inherited = Inherited { precision, trainer, trainers };
                    let candidate = self.arm("candidate", candidate, inherited)?;
                    let mut pair = self.pair(table, candidate, inherited)?;
                    match &table.name {
                        Some(title) if count == 1 => pair.name = title.0.clone(),
                        Some(title) => pair.name = format!("{}: {}", title.0, pair.name),
                        None => {}
                    }
                    pairs.push(pair);
                }
            }
        }
        number_namesakes(&mut pairs);
        Ok(pairs)
    }

    fn one_or_more<'t, T>(
        &self,
        key: &str,
        list: &'t Located<OneOrMany<T>>,
    ) -> Result<Vec<Located<&'t T>>> {
        let items = list.items();
        if items.is_empty() {
            let problem = format!("`{key}` must be more than an empty list");
            return Err(self.source.refuse(list.offset, problem));
        }
        Ok(items)
    }

    /// `None` stands for a precision that is not stated.
    fn precisions(&self, table: &PairTable) -> Result<Vec<Option<Precision>>> {
        let Some(list) = &table.precision else { return Ok(vec![None]) };
        let names = self.one_or_more("precision", list)?;
        Ok(names.iter().map(|name| Some(name.value.0)).collect())
    }

    fn pair(&self, table: &PairTable, candidate: Arm, inherited: Inherited) -> Result<Pair> {
        let expect = self.expect(table)?;
        let is_golden = matches!(&table.baseline.value, TextOrTable::Text(it) if it.0 == GOLDEN);
        let baseline = if is_golden {
            self.check_golden_pair(table, expect, &candidate)?;
            None
        } else {
            Some(self.arm("baseline", &table.baseline.as_ref(), inherited)?)
        };
        let noise = table.noise.iter().flat_map(Located::items);
        let noise = noise.map(|entry| self.arm("noise", &entry, inherited));
        let require = table.require.iter().flat_map(Located::items);
        let mut pair = Pair {
            name: String::new(),
            baseline,
            candidate,
            expect,
            require: require.map(|check| check.value.0).collect(),
            noise: noise.collect::<Result<_>>()?,
        };
        if let Some(arm) = pair.noise.iter().find(|arm| arm.trains_like(&pair.candidate)) {
            let problem =
                "the candidate cannot be its own `noise`; list honest variants of the baseline";
            return Err(arm.location.refuse(problem));
        }
        let precision = inherited.shared_precision();
        pair.name = format!("{} vs {}", pair.baseline_name(), pair.candidate.name);
        if inherited.precision.is_some() || !pair.arms().all(|arm| arm.is_attached) {
            pair.name += &format!(" ({precision})");
        }
        Ok(pair)
    }

    fn check_golden_pair(&self, table: &PairTable, expect: Expect, candidate: &Arm) -> Result<()> {
        if let Some(stated) = &table.expect
            && !matches!(expect, Expect::Auto | Expect::Bitwise)
        {
            let problem = "a golden holds to the bit; remove `expect`";
            return Err(self.source.refuse(stated.offset, problem));
        }
        if matches!(candidate.kind, Kind::Recorded { .. }) {
            let problem = "a recorded arm has no golden; compare it with another log";
            return Err(candidate.location.refuse(problem));
        }
        Ok(())
    }

    fn expect(&self, table: &PairTable) -> Result<Expect> {
        let Some(Located { value, offset }) = &table.expect else { return Ok(Expect::Auto) };
        match value {
            TextOrTable::Text(ExpectWord::Auto) => Ok(Expect::Auto),
            TextOrTable::Text(ExpectWord::Bitwise) => Ok(Expect::Bitwise),
            TextOrTable::Text(ExpectWord::Noise) => Ok(Expect::Noise),
            TextOrTable::Text(ExpectWord::Diverge) => Ok(Expect::Diverge(None)),
            TextOrTable::Table(table) => self.expect_table(table, *offset),
        }
    }

    fn expect_table(&self, table: &ExpectTable, offset: usize) -> Result<Expect> {
        let ExpectTable { atol, rtol, diverge } = table;
        if let Some(Located { value: check, offset }) = diverge {
            self.forbid(&[key("atol", atol), key("rtol", rtol)], "an expected divergence")?;
            if check.0 == Check::Golden {
                let problem = "a golden must always hold; name another check";
                return Err(self.source.refuse(*offset, problem));
            }
            return Ok(Expect::Diverge(Some(check.0)));
        }
        if atol.is_none() && rtol.is_none() {
            let problem = "`expect` must be a table with `atol`, `rtol` or `diverge`";
            return Err(self.source.refuse(offset, problem));
        }
        Ok(Expect::Tolerance {
            atol: atol.as_ref().map_or(0.0, |atol| atol.value.0),
            rtol: rtol.as_ref().map_or(0.0, |rtol| rtol.value.0),
        })
    }
}

/// Makes names unique, with `#2` and so on.
fn number_namesakes(pairs: &mut [Pair]) {
    let mut names = BTreeSet::new();
    let mut last_numbers = BTreeMap::new();
    for pair in pairs {
        let plain = pair.name.clone();
        let number = last_numbers.entry(plain.clone()).or_insert(1);
        while !names.insert(pair.name.clone()) {
            *number += 1;
            pair.name = format!("{plain} #{number}");
        }
    }
}
