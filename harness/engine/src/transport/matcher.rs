//! Pairs up ranks' calls. A disagreement or a deadlock becomes an error, and never a hang.

use std::collections::BTreeMap;

use parity_nn::Failure;

use super::CallSignature;

enum Status<T> {
    Running,
    Waiting(CallSignature, T),
    Finished,
}

/// `T` is a rank's contribution to a call.
pub(super) struct Matcher<T> {
    ranks: Vec<Status<T>>,
    last_calls: Vec<Option<String>>,
}

impl<T> Matcher<T> {
    pub(super) fn new(ranks: usize) -> Self {
        Self { ranks: (0..ranks).map(|_| Status::Running).collect(), last_calls: vec![None; ranks] }
    }

    /// Once the whole group has arrived, returns its members' contributions, in their order.
    pub(super) fn arrive(
        &mut self,
        rank: usize,
        signature: CallSignature,
        contribution: T,
    ) -> Result<Option<Vec<T>>, Failure> {
        let waiting = self.count_waiting(rank, &signature)?;
        let members = signature.group.members.clone();
        self.last_calls[rank] = Some(signature.call.clone());
        self.ranks[rank] = Status::Waiting(signature, contribution);
        if waiting + 1 < members.len() {
            self.check_progress()?;
            return Ok(None);
        }
        let mut contributions = Vec::with_capacity(members.len());
        for member in members {
            let status = std::mem::replace(&mut self.ranks[member], Status::Running);
            if let Status::Waiting(_, contribution) = status {
                contributions.push(contribution);
            }
        }
        Ok(Some(contributions))
    }

    /// The members that already wait in the group of `signature`. Fails if one wants another call.
    fn count_waiting(&self, rank: usize, signature: &CallSignature) -> Result<usize, Failure> {
        let own = signature.index(rank);
        let mut waiting = 0;
        for (index, &member) in signature.group.members.iter().enumerate() {
            let Status::Waiting(other, _) = &self.ranks[member] else { continue };
            if other.group != signature.group {
                continue;
            }
            let splits_agree = match (&signature.splits, &other.splits) {
                (Some(ours), Some(theirs)) => {
                    ours.sent[index] == theirs.received[own]
                        && ours.received[index] == theirs.sent[own]
                }
                _ => true,
            };
            if other.call != signature.call || !splits_agree {
                return Err(disagreement(&format!(
                    "rank {member} is at {}, and rank {rank} is at {}",
                    other.describe(),
                    signature.describe()
                )));
            }
            waiting += 1;
        }
        Ok(waiting)
    }

    pub(super) fn finish(&mut self, rank: usize) -> Result<(), Failure> {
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

    fn check_progress(&self) -> Result<(), Failure> {
        if self.running().next().is_some() || self.all_finished() {
            return Ok(());
        }
        let mut ranks_by_state: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (rank, status) in self.ranks.iter().enumerate() {
            let state = match status {
                Status::Waiting(signature, _) => format!("waiting at {}", signature.call),
                _ => "finished".into(),
            };
            ranks_by_state.entry(state).or_default().push(rank.to_string());
        }
        let mut clauses = Vec::new();
        for (state, ranks) in ranks_by_state {
            clauses.push(format!("rank {} {state}", ranks.join(", ")));
        }
        Err(disagreement(&clauses.join("; ")))
    }
}

fn disagreement(details: &str) -> Failure {
    Failure(format!("ranks disagree about their next collective: {details}"))
}
