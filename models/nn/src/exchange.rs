//! Every way that an activation moves between ranks, each beside its backward.

use std::ops::Range;

use parity_kernels::{Reduce, Tensor};
use parity_spec::split;

use crate::{Across, Collective, Failure, Peers};

/// A split of `total` rows among a group, at multiples of `granule`. Parts may be uneven or empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// The rows of all members together.
    pub total: usize,
    /// Every part starts at a multiple of this.
    pub granule: usize,
}

impl Rows {
    pub(crate) fn part(self, size: usize, index: usize) -> Range<usize> {
        split(self.total, size, index, self.granule)
    }
}

/// A change in how a group of ranks holds an activation. Each takes at most one collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exchange {
    /// Nothing moves.
    Stay,
    /// The input of colwise layers, which every rank has whole: Megatron's `f`. Nothing moves in
    /// forward, and backward all-reduces its gradient.
    Share,
    /// An all-reduce of ranks' partial sums: Megatron's `g`.
    Sum,
    /// An all-gather of rows for colwise layers. Its backward is a reduce-scatter.
    GatherToShare(Rows),
    /// A reduce-scatter of ranks' partial sums, by rows.
    SumToRows(Rows),
    /// An all-gather of rows that every rank then does the same with. Its backward is a slice.
    Join(Rows),
    /// Each rank keeps its own rows of an input that all hold.
    Keep(Rows),
    /// As `Join`, for columns.
    JoinColumns(Rows),
    /// As `Keep`, for columns.
    KeepColumns(Rows),
    /// An all-to-all, which takes rows to the ranks that work on them.
    Send {
        /// How many rows go to each member, in order.
        sent: Vec<usize>,
        /// How many rows come from each member.
        received: Vec<usize>,
    },
}

impl Exchange {
    /// The exchange that takes this one's output gradient to its input gradient.
    pub fn backward(&self) -> Self {
        match self.clone() {
            Self::Stay => Self::Stay,
            Self::Share => Self::Sum,
            Self::Sum => Self::Share,
            Self::GatherToShare(rows) => Self::SumToRows(rows),
            Self::SumToRows(rows) => Self::GatherToShare(rows),
            Self::Join(rows) => Self::Keep(rows),
            Self::Keep(rows) => Self::Join(rows),
            Self::JoinColumns(columns) => Self::KeepColumns(columns),
            Self::KeepColumns(columns) => Self::JoinColumns(columns),
            Self::Send { sent, received } => Self::Send { sent: received, received: sent },
        }
    }

    /// What this rank holds afterwards. Every member of the group must make the same call.
    pub fn apply(
        &self,
        peers: &dyn Peers,
        across: Across,
        label: &'static str,
        x: Tensor,
    ) -> Result<Tensor, Failure> {
        let place = peers.place(across);
        let run = |collective, x| peers.run(across, collective, label, x);
        let parts = |rows: Rows| (0..place.size).map(move |index| rows.part(place.size, index));
        // Collectives move equal shares, so uneven parts are padded to the first, the largest.
        let widest = |rows: Rows| rows.part(place.size, 0).len();
        let pad = |x: &Tensor, rows: usize| match rows - x.rows() {
            0 => x.clone(),
            missing => {
                Tensor::join_rows(&[x.clone(), x.device().zeros([missing, x.cols()], x.dtype())])
            }
        };
        Ok(match *self {
            Self::Stay | Self::Share => x,
            Self::Sum => run(Collective::AllReduce(Reduce::Sum), x)?,
            Self::GatherToShare(rows) | Self::Join(rows) => {
                let gathered = run(Collective::AllGather, pad(&x, widest(rows)))?;
                if gathered.rows() == rows.total {
                    return Ok(gathered);
                }
                let filled = parts(rows).enumerate().map(|(index, part)| {
                    gathered.row_range(index * widest(rows)..index * widest(rows) + part.len())
                });
                Tensor::join_rows(&filled.collect::<Vec<_>>())
            }
            Self::SumToRows(rows) => {
                let width = widest(rows);
                let padded = if width * place.size == rows.total {
                    x
                } else {
                    let padded_parts = parts(rows).map(|part| pad(&x.row_range(part), width));
                    Tensor::join_rows(&padded_parts.collect::<Vec<_>>())
                };
                let own = rows.part(place.size, place.index);
                run(Collective::ReduceScatter, padded)?.row_range(0..own.len())
            }
            Self::Keep(rows) => x.row_range(rows.part(place.size, place.index)),
            Self::JoinColumns(columns) => {
                let rows = x.rows();
                let width = widest(columns);
                let gathered =
                    run(Collective::AllGather, pad(&x.reshape([x.cols(), rows]), width))?;
                let filled = parts(columns)
                    .enumerate()
                    .map(|(index, part)| gathered.window(index * width * rows, [rows, part.len()]));
                Tensor::join_columns(&filled.collect::<Vec<_>>())
            }
            Self::KeepColumns(columns) => x.columns(columns.part(place.size, place.index)),
            Self::Send { ref sent, ref received } => {
                run(Collective::AllToAll { sent: sent.clone(), received: received.clone() }, x)?
            }
        })
    }
}
