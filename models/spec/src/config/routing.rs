//! The rule by which a token's scores choose its experts.

use super::error::ConfigError;

const MAX_EXPERTS: usize = 1024;

/// Group-limited top-k routing: a token takes its best groups, then the best experts in them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// The number of routed experts in a block: `n_routed_experts`.
    pub experts: usize,
    /// How many experts each token is sent to: `num_experts_per_tok`.
    pub per_token: usize,
    /// How many equal groups of consecutive experts there are: `n_group`.
    pub groups: usize,
    /// How many groups a token's experts may come from: `topk_group`.
    pub groups_per_token: usize,
    /// Whether the chosen experts' weights are divided by their sum: `norm_topk_prob`.
    pub normalise: bool,
    /// Multiplies the chosen experts' weights: `routed_scaling_factor`.
    pub scale: f64,
}

impl Routing {
    /// Refuses a rule that no token could follow. `key` is what the config calls its experts.
    pub(crate) fn checked(self, key: &'static str) -> Result<Self, ConfigError> {
        let Self { experts, per_token, groups, groups_per_token, .. } = self;
        if experts > MAX_EXPERTS {
            return Err(ConfigError::OverLimit { key, value: experts, limit: MAX_EXPERTS });
        }
        if groups_per_token > groups {
            return Err(ConfigError::GroupsPerToken { groups_per_token, groups });
        }
        let reachable = groups_per_token * (experts / groups);
        if per_token > reachable {
            return Err(ConfigError::ExpertsPerToken { per_token, reachable });
        }
        Ok(self)
    }

    /// The experts, in rising order, for one token's biased scores. Ties go to the lower index.
    pub fn choose(&self, scores: &[f32]) -> Vec<usize> {
        let size = self.experts / self.groups;
        let members = |group: usize| group * size..(group + 1) * size;
        let group_scores: Vec<f32> = (0..self.groups)
            .map(|group| best(members(group), scores, 2).iter().map(|&expert| scores[expert]).sum())
            .collect();
        let groups = best(0..self.groups, &group_scores, self.groups_per_token);
        best(groups.into_iter().flat_map(members), scores, self.per_token)
    }
}

fn best(among: impl Iterator<Item = usize>, scores: &[f32], count: usize) -> Vec<usize> {
    let mut ranked: Vec<usize> = among.collect();
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    ranked.truncate(count);
    ranked.sort_unstable();
    ranked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_expert_loses_when_its_group_does() {
        let routing = Routing {
            experts: 6,
            per_token: 2,
            groups: 2,
            groups_per_token: 1,
            normalise: true,
            scale: 1.0,
        };
        assert_eq!(routing.choose(&[0.9, 0.1, 0.1, 0.6, 0.2, 0.7]), [3, 5]);
    }
}
