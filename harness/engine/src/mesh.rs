//! The ranks as one range, reshaped to `[pp, ddp, fsdp, cp, tp]`. The last three axes, reshaped
//! again, are `[expert_fsdp, ep]`.

use parity_nn::Place;
use parity_schema::collective::Axis;
use parity_schema::layout::Layout;
use serde::{Deserialize, Serialize};

/// One rank's position in a layout.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mesh {
    pub(crate) layout: Layout,
    pub(crate) rank: usize,
}

/// The ranks of one collective.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Group {
    pub(crate) members: Vec<usize>,
    /// A sum in rank order first adds up each run of this many members.
    pub(crate) run: usize,
}

impl Mesh {
    fn stride_and_size(self, axis: Axis) -> (usize, usize) {
        let Layout { ddp, fsdp, tp, cp, pp, ep } = self.layout;
        match axis {
            Axis::Tp => (1, tp),
            Axis::Cp => (tp, cp),
            Axis::Fsdp => (tp * cp, fsdp),
            Axis::Ddp => (tp * cp * fsdp, ddp),
            Axis::Pp => (tp * cp * fsdp * ddp, pp),
            Axis::Ep => (1, ep),
            Axis::ExpertFsdp => (ep, self.layout.expert_fsdp()),
            Axis::World | Axis::Unknown => (1, self.layout.ranks()),
        }
    }

    pub(crate) fn place(self, axis: Axis) -> Place {
        let (stride, size) = self.stride_and_size(axis);
        Place { index: self.rank / stride % size, size }
    }

    /// The rank that is first along `axis`, and level with this one along the others.
    pub(crate) fn first(self, axis: Axis) -> Self {
        let (stride, _) = self.stride_and_size(axis);
        Self { rank: self.rank - self.place(axis).index * stride, ..self }
    }

    pub(crate) fn group(self, axis: Axis) -> Group {
        let (stride, size) = self.stride_and_size(axis);
        let first = self.first(axis).rank;
        // Ranks with the same data are added first, as they are under ddp. So ddpN equals fsdpN.
        let same_data = self.layout.cp * self.layout.tp;
        let run = match axis {
            Axis::ExpertFsdp if same_data.is_multiple_of(self.layout.ep) => same_data / stride,
            _ => size,
        };
        Group { members: (0..size).map(|index| first + index * stride).collect(), run }
    }

    /// Which share of the batch is this rank's.
    pub(crate) fn data_place(self) -> Place {
        let index = self.place(Axis::Ddp).index * self.layout.fsdp + self.place(Axis::Fsdp).index;
        Place { index, size: self.layout.data_parallel() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ep_takes_its_ranks_from_tp_before_fsdp() {
        let mesh = Mesh { layout: "ddp2+fsdp2+tp2+ep2".parse().unwrap(), rank: 7 };
        let members = |axis| mesh.group(axis).members;
        assert_eq!([members(Axis::Tp), members(Axis::Ep)], [[6, 7]; 2]);
        assert_eq!([members(Axis::Fsdp), members(Axis::ExpertFsdp)], [[5, 7]; 2]);
        assert_eq!(members(Axis::Ddp), [3, 7]);
        assert_eq!(mesh.data_place(), Place { index: 3, size: 4 });
    }
}
