//! Thinning a long curve to what its pixels can show.

use super::drawing::Point;

/// Keeps each pixel column's first, highest, lowest and last point, so that no spike is lost.
///
/// A point with no height is not finite. The curve breaks at a column that has only such points.
pub(super) fn decimate(points: &[(i32, Option<i32>)]) -> Vec<Vec<Point>> {
    let mut pieces: Vec<Vec<Point>> = Vec::new();
    let mut piece: Vec<Point> = Vec::new();
    for column in points.chunk_by(|one, next| one.0 == next.0) {
        let heights = || column.iter().filter_map(|&(x, y)| Some((x, y?)));
        let kept = [heights().next(), heights().min(), heights().max(), heights().next_back()];
        if kept[0].is_none() {
            pieces.push(std::mem::take(&mut piece));
        }
        piece.extend(kept.into_iter().flatten());
    }
    pieces.push(piece);
    pieces.retain(|piece| !piece.is_empty());
    for piece in &mut pieces {
        piece.dedup();
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_one_step_spike_survives() {
        let mut points: Vec<(i32, Option<i32>)> =
            (0..100_000).map(|step| (step / 250, Some(100 + step % 3))).collect();
        points[61_803].1 = Some(4);
        let pieces = decimate(&points);
        assert_eq!(pieces.len(), 1);
        assert!(pieces[0].len() <= 4 * 400);
        assert!(pieces[0].contains(&(61_803 / 250, 4)));
    }

    #[test]
    fn a_curve_breaks_where_it_is_not_finite() {
        let points = [(0, Some(1)), (1, Some(2)), (2, None), (3, Some(4))];
        assert_eq!(decimate(&points), [vec![(0, 1), (1, 2)], vec![(3, 4)]]);
    }
}
