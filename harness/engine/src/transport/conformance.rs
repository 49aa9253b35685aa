//! The one suite that every transport must pass: each collective, in each type, on the whole world
//! and on subgroups. The values are small whole numbers, so any order of summation is exact.

use parity_kernels::{DType, Reduce};
use parity_nn::{Collective, Failure};

use super::CallSignature;
use crate::mesh::Group;
use crate::rank::RankContext;

/// One collective, and what it must give this rank.
struct Check {
    collective: Collective,
    /// The rows that this rank puts in.
    rows: usize,
    due: Vec<i64>,
}

pub(super) fn run(ranks: usize, context: &RankContext) -> Result<(), Failure> {
    let same_parity = (context.rank % 2..ranks).step_by(2).collect();
    for members in [(0..ranks).collect::<Vec<_>>(), same_parity] {
        let group = Group { run: members.len(), members };
        for dtype in [DType::F32, DType::Bf16, DType::F16, DType::I64] {
            if group.run > 1 {
                exercise(&group, dtype, context)?;
            }
        }
    }
    Ok(())
}

fn exercise(group: &Group, dtype: DType, context: &RankContext) -> Result<(), Failure> {
    let size = group.run;
    let me = group.members.partition_point(|&rank| rank < context.rank);
    let value = |member: usize, row: usize| ((group.members[member] + 2 * row) % 7) as i64 - 3;
    let rows_of = |member, rows: std::ops::Range<usize>| rows.map(move |row| value(member, row));
    let column = |row| (0..size).map(move |member| value(member, row));
    let uneven = |from: usize, to: usize| (from + 2 * to) % 3;
    // One message from the first member to the last, as a pipeline sends.
    let message = |from: usize, to: usize| if (from, to) == (0, size - 1) { 5 } else { 0 };

    let mut checks = vec![
        Check {
            collective: Collective::AllReduce(Reduce::Sum),
            rows: 5,
            due: (0..5).map(|row| column(row).sum()).collect(),
        },
        Check {
            collective: Collective::AllGather,
            rows: 3,
            due: (0..size).flat_map(|member| rows_of(member, 0..3)).collect(),
        },
        Check {
            collective: Collective::ReduceScatter,
            rows: 3 * size,
            due: (3 * me..3 * me + 3).map(|row| column(row).sum()).collect(),
        },
        Check {
            collective: Collective::Broadcast { root: size - 1 },
            rows: 4,
            due: rows_of(size - 1, 0..4).collect(),
        },
    ];
    for count in [&uneven as &dyn Fn(usize, usize) -> usize, &message] {
        let sent: Vec<usize> = (0..size).map(|to| count(me, to)).collect();
        let received = (0..size).map(|from| count(from, me)).collect();
        let due = (0..size).flat_map(|from| {
            let start = (0..me).map(|to| count(from, to)).sum();
            rows_of(from, start..start + count(from, me))
        });
        let rows = sent.iter().sum();
        let collective = Collective::AllToAll { sent, received };
        checks.push(Check { collective, rows, due: due.collect() });
    }
    if dtype == DType::I64 {
        checks.push(Check {
            collective: Collective::AllReduce(Reduce::Max),
            rows: 5,
            due: (0..5).flat_map(|row| column(row).max()).collect(),
        });
    }

    for (index, Check { collective, rows, due }) in checks.into_iter().enumerate() {
        // A window, so that the tensor does not start where its buffer does.
        let own: Vec<i64> = std::iter::once(9).chain(rows_of(me, 0..rows)).collect();
        let floats: Vec<f64> = own.iter().map(|&value| value as f64).collect();
        let x = match dtype {
            DType::I64 => context.device.from_i64(&own),
            _ => context.device.from_f64(&floats, [own.len(), 1], dtype),
        };
        let x = x.row_range(1..own.len());
        let signature = CallSignature::new(group.clone(), format!("test {index}"), &collective, &x);
        let output = context.transport.run(signature, &collective, x)?;
        let seen: Vec<f64> = output.to_f64()?;
        if output.dtype() != dtype || !seen.iter().copied().eq(due.iter().map(|&it| it as f64)) {
            return Err(Failure(format!("{collective:?} in {dtype:?} gave {seen:?}, not {due:?}")));
        }
    }
    Ok(())
}
