//! The tokens that a job's choices have so far, from which the next attempt resumes.

use baton_protocol::{JobChoice, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ChoiceStatus {
    Unfinished,
    /// A worker gave its last token.
    Finished,
    /// The client ended it, as a stop string does.
    Stopped,
}

/// The choices are kept in order of index.
#[derive(Debug)]
pub struct Choices(Vec<(JobChoice, ChoiceStatus)>);

impl Choices {
    pub fn new(mut choices: Vec<JobChoice>) -> Self {
        choices.sort_unstable_by_key(|choice| choice.index);
        Self(choices.into_iter().map(|choice| (choice, ChoiceStatus::Unfinished)).collect())
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &JobChoice> {
        self.0.iter().filter(|(_, status)| *status == ChoiceStatus::Unfinished).map(|(choice, _)| choice)
    }

    pub fn are_complete(&self) -> bool {
        self.unfinished().next().is_none()
    }

    /// The generated tokens that count as part of the prompt, which they do only if a single choice is left.
    pub fn replayed_tokens(&self) -> u32 {
        let mut unfinished = self.unfinished();
        match (unfinished.next(), unfinished.next()) {
            (Some(only), None) => only.generated.len() as u32,
            _ => 0,
        }
    }

    /// Adds the token to its choice, and says whether that choice still wanted one.
    pub fn push(&mut self, token: &Token) -> bool {
        let Some((choice, status @ ChoiceStatus::Unfinished)) = self.find(token.choice) else { return false };
        choice.generated.push(token.id);
        if token.finish.is_some() {
            *status = ChoiceStatus::Finished;
        }
        true
    }

    /// Ends a choice for good, and says whether it was still unfinished.
    pub fn stop(&mut self, index: u32) -> bool {
        let Some((_, status)) = self.find(index) else { return false };
        std::mem::replace(status, ChoiceStatus::Stopped) == ChoiceStatus::Unfinished
    }

    /// Forgets the tokens of every choice that the client still wants.
    pub fn restart(&mut self) {
        for (choice, status) in &mut self.0 {
            if *status != ChoiceStatus::Stopped {
                choice.generated.clear();
                *status = ChoiceStatus::Unfinished;
            }
        }
    }

    /// Only a planted bug does this.
    pub fn forget_one_token(&mut self) {
        self.0.iter_mut().find_map(|(choice, _)| choice.generated.pop());
    }

    fn find(&mut self, index: u32) -> Option<&mut (JobChoice, ChoiceStatus)> {
        let position = self.0.binary_search_by_key(&index, |(choice, _)| choice.index).ok()?;
        Some(&mut self.0[position])
    }
}
