use parity_kernels::Reduce;
use parity_nn::{Across, Exchange, Peers, Place, Rows};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::mesh::Group;

/// A rank whose every group is all the ranks.
struct Everyone<'a> {
    context: RankContext<'a>,
    ranks: usize,
}

impl Peers for Everyone<'_> {
    fn place(&self, _: Across) -> Place {
        Place { index: self.context.rank, size: self.ranks }
    }

    fn run(
        &self,
        _: Across,
        call: Collective,
        label: &'static str,
        x: Tensor,
    ) -> Result<Tensor, Failure> {
        let group = Group { members: (0..self.ranks).collect(), run: self.ranks };
        self.context.transport.run(CallSignature::new(group, label.into(), &call, &x), &call, x)
    }
}

fn on_ranks(
    ranks: usize,
    program: impl Fn(Everyone) -> Result<(), Failure> + Sync,
) -> Result<(), Failure> {
    let program = |context: RankContext| program(Everyone { context, ranks });
    run_threads(ranks, &Device::cpu(), &AtomicBool::new(false), &|_, _, _| Ok(()), &program)
}

fn sum(rank: &Everyone, label: &'static str) -> Result<(), Failure> {
    let x = rank.context.device.from_i64(&[1]);
    rank.run(Across::Tensor, Collective::AllReduce(Reduce::Sum), label, x).map(drop)
}

#[test]
fn the_conformance_suite_passes() {
    for ranks in [2, 3, 4] {
        let task = Task::Conformance { ranks };
        run(&task, &Device::cpu(), &AtomicBool::new(false), &|_, _, _| Ok(())).unwrap();
    }
}

#[test]
fn a_panic_ends_every_rank_and_is_named() {
    let failure = on_ranks(3, |rank| {
        sum(&rank, "first")?;
        assert!(rank.context.rank != 1, "broken");
        sum(&rank, "second")
    });
    let text = failure.unwrap_err().0;
    assert!(
        text.contains("rank 1 failed: it panicked: broken; its last collective was first"),
        "{text}"
    );
}

#[test]
fn ranks_that_disagree_are_named_with_their_calls() {
    let text = on_ranks(2, |rank| sum(&rank, ["this", "that"][rank.context.rank])).unwrap_err().0;
    assert!(text.contains("rank 0 is at this") && text.contains("rank 1 is at that"), "{text}");
}

#[test]
fn a_rank_that_leaves_early_is_no_hang() {
    let text = on_ranks(3, |rank| if rank.context.rank == 2 { Ok(()) } else { sum(&rank, "this") });
    assert!(text.unwrap_err().0.contains("rank 2 finished; rank 0, 1 waiting at this"));
}

#[test]
fn uneven_sizes_that_do_not_match_are_refused() {
    let failure = on_ranks(2, |rank| {
        let call = Collective::AllToAll { sent: vec![0, 1], received: vec![0, 0] };
        rank.run(Across::Expert, call, "dispatch", rank.context.device.from_i64(&[1])).map(drop)
    });
    assert!(failure.unwrap_err().0.contains("sending [0, 1] for [0, 0]"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 100, ..Default::default() })]

    /// `<A x, y> = <x, A' y>`. A tensor that every rank holds alike counts once.
    #[test]
    fn every_exchange_is_the_adjoint_of_its_backward(
        ranks in 2..5usize, total in 1..12usize, granule in 1..4usize, kind in 0..9usize, seed: u64,
    ) {
        let products = Mutex::new([0.0; 2]);
        on_ranks(ranks, |rank| {
            let me = rank.context.rank;
            let rows = Rows { total, granule };
            let part = parity_spec::split(total, ranks, me, granule).len();
            let sent: Vec<usize> = (0..ranks).map(|to| (me + 2 * to + total) % 3).collect();
            let received = (0..ranks).map(|from| (from + 2 * me + total) % 3).collect();
            let (exchange, shape, alike) = match kind {
                0 => (Exchange::Share, [total, 2], [true, false]),
                1 => (Exchange::Sum, [total, 2], [false, true]),
                2 => (Exchange::GatherToShare(rows), [part, 2], [false, false]),
                3 => (Exchange::SumToRows(rows), [total, 2], [false, false]),
                4 => (Exchange::Join(rows), [part, 2], [false, true]),
                5 => (Exchange::Keep(rows), [total, 2], [true, false]),
                6 => (Exchange::JoinColumns(rows), [2, part], [false, true]),
                7 => (Exchange::KeepColumns(rows), [2, total], [true, false]),
                _ => (Exchange::Send { sent: sent.clone(), received }, [sent.iter().sum(), 2], [false, false]),
            };
            let draw = |side: usize, shape: [usize; 2]| {
                let key = seed ^ (100 * (2 * if alike[side] { 0 } else { me } + side)) as u64;
                let values = (0..shape[0] * shape[1]).map(|at| (parity_spec::digest::mix(key.wrapping_add(at as u64)) % 17) as f32);
                rank.context.device.from_f32(&values.collect::<Vec<_>>(), shape)
            };
            let x = draw(0, shape);
            let moved = exchange.apply(&rank, Across::Tensor, "x", x.clone())?;
            let y = draw(1, moved.shape());
            let back = exchange.backward().apply(&rank, Across::Tensor, "y", y.clone())?;
            for (side, [a, b]) in [[x, back], [y, moved]].into_iter().enumerate() {
                assert_eq!(a.shape(), b.shape());
                if me == 0 || !alike[side] {
                    let dot: f64 = a.to_f64()?.iter().zip(b.to_f64()?).map(|(a, b)| a * b).sum();
                    products.lock().unwrap()[side] += dot;
                }
            }
            Ok(())
        })
        .unwrap();
        let [left, right] = products.into_inner().unwrap();
        prop_assert_eq!(left, right);
    }
}
