//! Names that differ only in their layer, so that what repeats in every layer is said once.

/// With `*` in the place of each number.
fn pattern(name: &str) -> String {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
    Vec::from_iter(name.split('.').map(|it| if is_number(it) { "*" } else { it })).join(".")
}

/// Items whose names share a pattern, and that are `alike`. Groups keep the order of their first.
pub(crate) fn grouped<T>(
    items: &[T],
    name: impl Fn(&T) -> &str,
    alike: impl Fn(&T, &T) -> bool,
) -> Vec<Vec<&T>> {
    let mut groups: Vec<(String, Vec<&T>)> = Vec::new();
    for item in items {
        let own = pattern(name(item));
        match groups.iter_mut().find(|(theirs, group)| *theirs == own && alike(group[0], item)) {
            Some((_, group)) => group.push(item),
            None => groups.push((own, vec![item])),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

/// Such as `; the same holds for 3 more of layers.*.norm.weight`. Nothing for a group of one.
pub(crate) fn and_the_rest(first: &str, count: usize) -> String {
    match count {
        ..=1 => String::new(),
        _ => format!("; the same holds for {} more of {}", count - 1, pattern(first)),
    }
}

/// Each name, or its pattern with a count where several share that.
pub(crate) fn merged(names: &[String]) -> Vec<String> {
    let words = |group: Vec<&String>| match group[..] {
        [name] => name.clone(),
        _ => format!("{} ({} of them)", pattern(group[0]), group.len()),
    };
    grouped(names, |name| name, |_, _| true).into_iter().map(words).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_numbers_are_layers() {
        let names = ["h.1.ln_1.w", "h.0.ln_2.w", "h.10.ln_1.w"].map(String::from);
        assert_eq!(merged(&names), ["h.*.ln_1.w (2 of them)", "h.0.ln_2.w"]);
    }
}
