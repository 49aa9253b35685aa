//! Thinning a long curve to what its pixels can show.

use super::drawing::Point;

/// Keeps each pixel column's first, highest, lowest and last point, so that no spike is lost.
///
/// A point with no height is not finite. The curve breaks at a column that has only such points.
pub(super) fn decimate(points: &[(i32, Option<i32>)]) -> Vec<Vec<Point>> {
    let mut segments: Vec<Vec<Point>> = Vec::new();
    let mut segment: Vec<Point> = Vec::new();
    for column in points.chunk_by(|one, next| one.0 == next.0) {
        let heights = || column.iter().filter_map(|&(x, y)| Some((x, y?)));
        let kept = [heights().next(), heights().min(), heights().max(), heights().next_back()];
        if kept[0].is_none() {
            segments.push(std::mem::take(&mut segment));
        }
        segment.extend(kept.into_iter().flatten());
    }
    segments.push(segment);
    segments.retain(|segment| !segment.is_empty());
    for segment in &mut segments {
        segment.dedup();
    }
    segments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_one_step_spike_survives() {
        let mut points: Vec<(i32, Option<i32>)> =
            (0..100_000).map(|step| (step / 250, Some(100 + step % 3))).collect();
        points[61_803].1 = Some(4);
        let segments = decimate(&points);
        assert_eq!(segments.len(), 1);
        assert!(segments[0].len() <= 4 * 400);
        assert!(segments[0].contains(&(61_803 / 250, 4)));
    }

    #[test]
    fn a_curve_breaks_where_it_is_not_finite() {
        let points = [(0, Some(1)), (1, Some(2)), (2, None), (3, Some(4))];
        assert_eq!(decimate(&points), [vec![(0, 1), (1, 2)], vec![(3, 4)]]);
    }
}
