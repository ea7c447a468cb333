//! Prepares a group's next weights on all of its ranks, or on none.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use baton_model::{Error, Result};
use parking_lot::Mutex;

use super::links::LeaderLinks;
use super::protocol::{LeaderCommand, RankReply};
use crate::engine::WeightUpdater;
use crate::updater::not_prepared;

/// Carries out the leader's [`Prepare`](LeaderCommand::Prepare) commands on a rank, until the leader is gone.
pub fn serve_weights(
    updater: &dyn WeightUpdater,
    folders: &mpsc::Receiver<Option<PathBuf>>,
    reply: impl Fn(&RankReply) -> Result<()>,
) -> Result<()> {
    for folder in folders {
        match folder {
            Some(folder) => reply(&RankReply::Prepared(updater.prepare(&folder).map_err(|error| error.to_string())))?,
            None => updater.discard(),
        }
    }
    Ok(())
}

struct PreparedRanks {
    /// Each rank's answers to `Prepare`.
    answers: Vec<mpsc::Receiver<Result<String, String>>>,
    /// This is set only while every rank has these weights prepared.
    fingerprint: Option<String>,
}

pub struct GroupUpdater {
    links: Arc<LeaderLinks>,
    ranks: Mutex<PreparedRanks>,
}

impl GroupUpdater {
    pub fn new(links: Arc<LeaderLinks>, answers: Vec<mpsc::Receiver<Result<String, String>>>) -> Self {
        Self { links, ranks: Mutex::new(PreparedRanks { answers, fingerprint: None }) }
    }

    /// Calls `commit` if every rank has these weights prepared, and keeps other calls off the ranks until it returns.
    pub fn commit_with(&self, fingerprint: &str, commit: impl FnOnce() -> Result<()>) -> Result<()> {
        let ranks = self.ranks.try_lock().filter(|ranks| ranks.fingerprint.as_deref() == Some(fingerprint));
        let mut ranks = ranks.ok_or_else(|| not_prepared(fingerprint))?;
        ranks.fingerprint = None;
        commit()
    }
}

/// Returns the fingerprint that all ranks found.
fn agreed(answers: Vec<Result<String, String>>) -> Result<String> {
    let named = answers.into_iter().enumerate().map(|(member, it)| it.map_err(|why| format!("rank {member}: {why}")));
    let mut fingerprints = named.collect::<Result<Vec<_>, _>>().map_err(Error::Malformed)?;
    match fingerprints.iter().position(|fingerprint| *fingerprint != fingerprints[0]) {
        Some(member) => Err(Error::Malformed(format!("the checkpoint's files differ between ranks 0 and {member}"))),
        None => Ok(fingerprints.swap_remove(0)),
    }
}

impl WeightUpdater for GroupUpdater {
    fn prepare(&self, folder: &Path) -> Result<String> {
        // Such a path could not be encoded, which would fail the group.
        baton_model::ensure!(folder.to_str().is_some(), Unsupported, "{} is not UTF-8", folder.display());
        let mut ranks = self.ranks.lock();
        ranks.fingerprint = None;
        self.links.broadcast(&LeaderCommand::Prepare(Some(folder.to_owned())))?;
        // Every answer is read even if one is a refusal, so that none is left for the next call.
        let answers = ranks.answers.iter().map(mpsc::Receiver::recv).collect::<Result<Vec<_>, _>>();
        match agreed(answers.map_err(|_| Error::Peer("the group has ended".into()))?) {
            Ok(fingerprint) => Ok(ranks.fingerprint.insert(fingerprint).clone()),
            Err(error) => self.links.broadcast(&LeaderCommand::Prepare(None)).and(Err(error)),
        }
    }

    fn discard(&self) {
        let mut ranks = self.ranks.lock();
        ranks.fingerprint = None;
        // A failure has been reported through `on_failure`.
        let _ = self.links.broadcast(&LeaderCommand::Prepare(None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_read_other_files_are_refused() {
        let of =
            |fingerprints: [&str; 3]| agreed(fingerprints.map(|it| Ok(it.into())).into()).map_err(|it| it.to_string());
        assert_eq!(of(["a", "a", "a"]), Ok("a".into()));
        assert_eq!(of(["a", "a", "b"]), Err("the checkpoint's files differ between ranks 0 and 2".into()));
    }
}
