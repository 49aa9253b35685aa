//! How far apart two tensors are. They are taken a piece at a time, so their size costs no memory.

use multiversion::multiversion;
use parity_spec::{SpecError, TensorSet};

use super::rows::{RowSums, Rows, row_width};

/// The bits of an fp32 value that bf16 does not have.
const BELOW_BF16: u32 = 0xffff;
/// A sum is kept in this many parts, which a processor adds to side by side.
const LANES: usize = 8;
/// A core takes about so many elements of a tensor at a time, however many cores there are.
pub(super) const BLOCK: usize = 1 << 22;

/// A candidate's tensor against a baseline's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Distance {
    /// In L2, relative to the baseline. 0 for equal values, and infinite from a zero baseline.
    pub(crate) gap: f64,
    /// The factor that best maps the baseline onto the candidate.
    pub(crate) scale: f64,
    /// The gap that is left after that factor.
    pub(crate) residual: f64,
    pub(crate) baseline: Summary,
    pub(crate) candidate: Summary,
    /// The index of the element that differs, if just one does.
    pub(crate) only_difference: Option<usize>,
    pub(crate) elements: usize,
    pub(crate) rows: Rows,
}

/// One tensor alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    pub(crate) norm: f64,
    /// Whether every element is a bf16 value.
    pub(crate) is_bf16: bool,
}

pub(crate) fn is_bf16(values: &[f32]) -> bool {
    values.iter().all(|value| value.to_bits() & BELOW_BF16 == 0)
}

/// Of `term`, over the pairs of elements of two slices of one length.
#[multiversion(targets("x86_64+avx2"))]
fn sum<F: Fn(f64, f64) -> f64>(one: &[f32], other: &[f32], term: F) -> f64 {
    let (one, one_rest) = one.as_chunks::<LANES>();
    let (other, other_rest) = other.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (one, other) in one.iter().zip(other) {
        for lane in 0..LANES {
            lanes[lane] += term(one[lane].into(), other[lane].into());
        }
    }
    let rest = one_rest.iter().zip(other_rest).map(|(&a, &b)| term(a.into(), b.into()));
    lanes.into_iter().chain(rest).sum()
}

pub(crate) fn square_sum(values: &[f32]) -> f64 {
    sum(values, values, |value, _| value * value)
}

pub(super) fn products(one: &[f32], other: &[f32]) -> f64 {
    sum(one, other, |a, b| a * b)
}

/// The sum of the squares of their differences.
pub(crate) fn gap_squares(one: &[f32], other: &[f32]) -> f64 {
    sum(one, other, |a, b| (a - b).powi(2))
}

/// The multiple of a baseline that is nearest to a candidate, by least squares.
#[derive(Clone, Copy, Default)]
struct Fit {
    baseline_squares: f64,
    products: f64,
    residual_squares: f64,
}

impl Fit {
    fn of(baseline: &[f32], candidate: &[f32]) -> Self {
        let baseline_squares = square_sum(baseline);
        let products = products(baseline, candidate);
        let scale = if baseline_squares == 0.0 { 0.0 } else { products / baseline_squares };
        let residual_squares = sum(baseline, candidate, |b, c| (c - scale * b).powi(2));
        Self { baseline_squares, products, residual_squares }
    }

    fn scale(self) -> f64 {
        self.products / self.baseline_squares
    }

    /// One scale for both parts leaves what each left, and what their scales differ by. Nothing is
    /// subtracted, so a residual stays accurate however small it is.
    fn joined(self, other: Self) -> Self {
        let baseline_squares = self.baseline_squares + other.baseline_squares;
        let mut residual_squares = self.residual_squares + other.residual_squares;
        if self.baseline_squares > 0.0 && other.baseline_squares > 0.0 {
            let weight = self.baseline_squares * other.baseline_squares / baseline_squares;
            residual_squares += weight * (self.scale() - other.scale()).powi(2);
        }
        Self { baseline_squares, products: self.products + other.products, residual_squares }
    }
}

/// The sums that a result's figures come from. They take a block's elements one after another, and
/// then the blocks, so that a stored pair is judged again to the last digit.
#[derive(Clone, Copy, Default)]
struct OrderedSums {
    baseline_squares: f64,
    candidate_squares: f64,
    products: f64,
    gap_squares: f64,
}

impl OrderedSums {
    fn with(mut self, baseline: &[f32], candidate: &[f32]) -> Self {
        for (&due, &seen) in baseline.iter().zip(candidate) {
            let (due, seen) = (f64::from(due), f64::from(seen));
            self.baseline_squares += due * due;
            self.candidate_squares += seen * seen;
            self.products += due * seen;
            self.gap_squares += (seen - due).powi(2);
        }
        self
    }

    fn joined(self, other: Self) -> Self {
        Self {
            baseline_squares: self.baseline_squares + other.baseline_squares,
            candidate_squares: self.candidate_squares + other.candidate_squares,
            products: self.products + other.products,
            gap_squares: self.gap_squares + other.gap_squares,
        }
    }
}

/// What a [`Distance`] is made of, for the pieces so far.
#[derive(Default)]
pub(crate) struct DistanceSums {
    ordered: OrderedSums,
    fit: Fit,
    is_baseline_finer: bool,
    is_candidate_finer: bool,
    elements: usize,
    /// The indices of the first two elements that differ.
    differences: Vec<usize>,
    rows: Option<RowSums>,
}

impl DistanceSums {
    /// With each run of `width` elements as a row.
    pub(crate) fn by_rows(width: usize) -> Self {
        Self { rows: Some(RowSums::new(width)), ..Self::default() }
    }

    pub(crate) fn add(&mut self, baseline: &[f32], candidate: &[f32]) {
        if let Some(rows) = &mut self.rows {
            rows.add(self.elements, baseline, candidate);
        }
        self.fit = self.fit.joined(Fit::of(baseline, candidate));
        self.ordered = self.ordered.with(baseline, candidate);
        self.is_baseline_finer = self.is_baseline_finer || !is_bf16(baseline);
        self.is_candidate_finer = self.is_candidate_finer || !is_bf16(candidate);
        if self.ordered.gap_squares != 0.0 {
            let pairs = (self.elements..).zip(baseline.iter().zip(candidate));
            let unequal = pairs.filter(|(_, (b, c))| b != c).map(|(index, _)| index);
            let wanted = 2 - self.differences.len();
            self.differences.extend(unequal.take(wanted));
        }
        self.elements += baseline.len();
    }

    /// With the sums of the elements that follow. These must end with a whole row.
    fn joined(mut self, next: Self) -> Self {
        self.ordered = self.ordered.joined(next.ordered);
        self.fit = self.fit.joined(next.fit);
        self.is_baseline_finer |= next.is_baseline_finer;
        self.is_candidate_finer |= next.is_candidate_finer;
        self.differences.extend(next.differences.iter().map(|index| self.elements + index));
        self.differences.truncate(2);
        self.elements += next.elements;
        if let Some((rows, next)) = self.rows.as_mut().zip(next.rows) {
            rows.append(next);
        }
        self
    }

    pub(crate) fn distance(&self) -> Distance {
        let OrderedSums { baseline_squares, candidate_squares, products, gap_squares } =
            self.ordered;
        let relative =
            |squares: f64| if squares == 0.0 { 0.0 } else { (squares / baseline_squares).sqrt() };
        let summary =
            |squares: f64, is_finer: bool| Summary { norm: squares.sqrt(), is_bf16: !is_finer };
        let are_zero = baseline_squares == 0.0 && candidate_squares == 0.0;
        Distance {
            gap: relative(gap_squares),
            scale: if are_zero { 1.0 } else { products / baseline_squares },
            residual: relative(self.fit.residual_squares),
            baseline: summary(baseline_squares, self.is_baseline_finer),
            candidate: summary(candidate_squares, self.is_candidate_finer),
            only_difference: match self.differences[..] {
                [index] => Some(index),
                _ => None,
            },
            elements: self.elements,
            rows: self.rows.as_ref().map(|rows| rows.finish(self.elements)).unwrap_or_default(),
        }
    }
}

impl Distance {
    pub(crate) fn between(baseline: &[f32], candidate: &[f32]) -> Self {
        let mut sums = DistanceSums::default();
        sums.add(baseline, candidate);
        sums.distance()
    }

    /// `None` unless both sets hold `name`, in one shape.
    pub(crate) fn of(
        name: &str,
        baseline: &TensorSet,
        candidate: &TensorSet,
    ) -> Result<Option<Self>, SpecError> {
        let shape = baseline.shape(name).filter(|&shape| Some(shape) == candidate.shape(name));
        let Some(shape) = shape else { return Ok(None) };
        let width = row_width(shape);
        let blocks = TensorSet::read_blocks(
            [baseline, candidate],
            name,
            BLOCK.next_multiple_of(width),
            |_| DistanceSums::by_rows(width),
            |sums, [due, seen]| sums.add(due, seen),
        )?;
        let mut distance =
            blocks.into_iter().reduce(DistanceSums::joined).unwrap_or_default().distance();
        // Reading rounds to f32, which must not make unequal f64 values equal.
        if distance.gap == 0.0
            && let Some(due) = baseline.read_f64(name)?
            && let Some(seen) = candidate.read_f64(name)?
        {
            let gap = due.iter().zip(&seen).map(|(b, c)| (c - b).powi(2)).sum::<f64>().sqrt();
            if gap > 0.0 {
                distance.gap = gap / distance.baseline.norm;
                distance.residual = distance.gap;
            }
        }
        Ok(Some(distance))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_pieces(baseline: &[f32], candidate: &[f32], length: usize) -> Distance {
        let mut sums = DistanceSums::default();
        for (due, seen) in baseline.chunks(length).zip(candidate.chunks(length)) {
            sums.add(due, seen);
        }
        sums.distance()
    }

    #[test]
    fn the_length_of_the_pieces_changes_no_distance() {
        // Nine each of: 0 against 2, 1 against 1, and 1 against 3.
        let baseline = [[0.0; 9], [1.0; 9], [1.0; 9]].concat();
        let candidate = [[2.0; 9], [1.0; 9], [3.0; 9]].concat();
        for length in 1..=baseline.len() {
            let distance = in_pieces(&baseline, &candidate, length);
            assert_eq!((distance.gap, distance.scale), (2.0, 2.0));
            assert!((distance.residual - 3.0_f64.sqrt()).abs() < 1e-14);
            assert_eq!(distance.only_difference, None);
        }
    }

    #[test]
    fn blocks_give_the_distance_of_one_pass() {
        let width = 48;
        let count = 2 * BLOCK.next_multiple_of(width) + 5 * width;
        let baseline: Vec<f32> = (0..count).map(|index| (index % 7 + 1) as f32).collect();
        let room = parity_spec::Room::new(usize::MAX);
        let held = |name: &str, values: &[f32]| {
            let path = std::path::PathBuf::from("/no such folder/blocks").join(name);
            let file = room.hold(&path, &[("w".into(), vec![count / width, width])]).unwrap();
            file.write("w", 0, values).unwrap();
            TensorSet::open(&[path]).unwrap()
        };
        let due = held("baseline", &baseline);
        for changed in [vec![count - 2], vec![3, count - 2], vec![BLOCK + 90, BLOCK + 91]] {
            let mut candidate = baseline.clone();
            changed.iter().for_each(|&index| candidate[index] *= 1.001);
            let mut sums = DistanceSums::by_rows(width);
            sums.add(&baseline, &candidate);
            let whole = sums.distance();
            let seen = Distance::of("w", &due, &held("candidate", &candidate)).unwrap().unwrap();
            assert_eq!(seen.only_difference, whole.only_difference);
            assert_eq!(seen.only_difference.is_some(), changed.len() == 1);
            assert_eq!(seen.rows.off.unwrap().ends, whole.rows.off.unwrap().ends);
            assert!(seen.baseline.is_bf16 && !seen.candidate.is_bf16 && seen.elements == count);
            for (seen, due) in [(seen.gap, whole.gap), (seen.residual, whole.residual)] {
                assert!((seen / due - 1.0).abs() < 1e-9, "{seen} and {due}");
            }
        }
    }

    #[test]
    fn an_extreme_scale_leaves_no_residual() {
        let baseline: Vec<f32> = (1..100).map(|index| (index as f32).sin()).collect();
        for scale in [2.0_f32.powi(-40), 2.0_f32.powi(40)] {
            let candidate: Vec<f32> = baseline.iter().map(|value| value * scale).collect();
            let distance = in_pieces(&baseline, &candidate, 7);
            assert_eq!((distance.scale, distance.residual), (scale.into(), 0.0));
        }
    }

    #[test]
    fn one_element_in_a_later_piece_shows() {
        let mut candidate = [1.0_f32; 20];
        candidate[17] = 1.0_f32.next_up();
        let distance = in_pieces(&[1.0; 20], &candidate, 6);
        assert_eq!(distance.only_difference, Some(17));
        assert!(distance.baseline.is_bf16 && !distance.candidate.is_bf16);
        candidate[17] = f32::NAN;
        assert!(in_pieces(&[1.0; 20], &candidate, 6).gap.is_nan());
    }
}
