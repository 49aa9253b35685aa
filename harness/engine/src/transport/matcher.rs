//! Pairs up ranks' calls. A disagreement or a deadlock becomes an error, and never a hang.

use std::collections::BTreeMap;

use super::CallSignature;

enum Status<T> {
    Running,
    Waiting(CallSignature, T),
    Finished,
}

/// `T` is what each rank brings to a call.
pub(super) struct Matcher<T> {
    ranks: Vec<Status<T>>,
    last_calls: Vec<Option<String>>,
}

impl<T> Matcher<T> {
    pub(super) fn new(ranks: usize) -> Self {
        Self { ranks: (0..ranks).map(|_| Status::Running).collect(), last_calls: vec![None; ranks] }
    }

    /// Once the whole group has come, returns what its members brought, in their order.
    pub(super) fn arrive(
        &mut self,
        rank: usize,
        signature: CallSignature,
        item: T,
    ) -> Result<Option<Vec<T>>, String> {
        let own = signature.index(rank);
        let mut present = 1;
        for (index, &member) in signature.group.members.iter().enumerate() {
            let Status::Waiting(other, _) = &self.ranks[member] else { continue };
            if other.group != signature.group {
                continue;
            }
            let sizes_agree = (signature.rows.iter().zip(&other.rows))
                .all(|(a, b)| a[0][index] == b[1][own] && a[1][index] == b[0][own]);
            if other.call != signature.call || !sizes_agree {
                let describe = |it: &CallSignature| match &it.rows {
                    Some([sent, due]) => format!("{}, sending {sent:?} for {due:?}", it.call),
                    None => it.call.clone(),
                };
                return Err(format!(
                    "ranks disagree about their next collective: rank {member} is at {}, and rank \
                     {rank} is at {}",
                    describe(other),
                    describe(&signature)
                ));
            }
            present += 1;
        }
        let members = signature.group.members.clone();
        self.last_calls[rank] = Some(signature.call.clone());
        self.ranks[rank] = Status::Waiting(signature, item);
        if present < members.len() {
            return self.check_progress().map(|()| None);
        }
        let take = |member: usize| match std::mem::replace(&mut self.ranks[member], Status::Running)
        {
            Status::Waiting(_, item) => Some(item),
            _ => None,
        };
        Ok(Some(members.into_iter().filter_map(take).collect()))
    }

    pub(super) fn finish(&mut self, rank: usize) -> Result<(), String> {
        self.ranks[rank] = Status::Finished;
        self.check_progress()
    }

    pub(super) fn all_finished(&self) -> bool {
        self.ranks.iter().all(|status| matches!(status, Status::Finished))
    }

    /// The ranks that the others are waiting for.
    pub(super) fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks.len()).filter(|&rank| matches!(self.ranks[rank], Status::Running))
    }

    pub(super) fn last_call(&self, rank: usize) -> String {
        match &self.last_calls[rank] {
            Some(call) => format!("its last collective was {call}"),
            None => "it had issued no collective".into(),
        }
    }

    fn check_progress(&self) -> Result<(), String> {
        if self.running().next().is_some() || self.all_finished() {
            return Ok(());
        }
        let mut places: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (rank, status) in self.ranks.iter().enumerate() {
            let place = match status {
                Status::Waiting(signature, _) => format!("waiting at {}", signature.call),
                _ => "finished".into(),
            };
            places.entry(place).or_default().push(rank.to_string());
        }
        let places: Vec<_> = places
            .iter()
            .map(|(place, ranks)| format!("rank {} {place}", ranks.join(", ")))
            .collect();
        Err(format!("ranks disagree about their next collective: {}", places.join("; ")))
    }
}
