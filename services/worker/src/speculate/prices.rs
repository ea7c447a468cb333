//! Whether draft tokens are worth the time that they add to a step.

/// What one sequence of the coming step costs, in seconds.
#[derive(Clone, Copy)]
pub struct DraftPrices {
    /// Its share of a step with no draft.
    pub token: f64,
    /// What each draft token adds.
    pub draft_token: f64,
    /// The length of draft that the operator asked for, whatever it costs.
    pub fixed: Option<usize>,
}

impl DraftPrices {
    /// A draft must raise the expected rate by this factor to be made at all.
    const MARGIN: f64 = 1.03;

    /// The length of draft that gives the most tokens a second, and the factor by which it beats none. `chances` has,
    /// for each draft token, the chance that it is right if those before it are.
    pub fn best(self, chances: impl Iterator<Item = f64>) -> (usize, f64) {
        if let Some(count) = self.fixed {
            return (chances.take(count).count(), f64::INFINITY);
        }
        let (mut all_right, mut tokens, mut best) = (1.0, 1.0, (0, Self::MARGIN));
        for (count, chance) in (1..).zip(chances) {
            all_right *= chance;
            tokens += all_right;
            let gain = tokens * self.token / (self.token + count as f64 * self.draft_token);
            if gain > best.1 {
                best = (count, gain);
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_are_made_only_while_they_pay() {
        let count = |draft_token, chance| {
            DraftPrices { token: 1.0, draft_token, fixed: None }.best(std::iter::repeat_n(chance, 16)).0
        };
        assert_eq!(count(0.1, 1.0), 16);
        assert_eq!(count(0.1, 0.5), 2);
        assert_eq!(count(0.1, 0.1), 0);
        assert_eq!(count(1.0, 1.0), 0, "in a full batch a draft token costs as much as any other");
    }
}
