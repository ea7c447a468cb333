//! What a request needs to know of a pool before it is placed. It changes rarely, and is read without the pool's lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use baton_protocol::Adapter;
use baton_wire::AdapterLedger;
use baton_wire::internal::Role;

use super::edition::Edition;
use super::member::Member;

pub struct Offer {
    pub workers: usize,
    /// Those that are not draining.
    pub accepting: usize,
    pub cordoned: usize,
    pub max_length: u32,
    pub adapters: Vec<Adapter>,
    /// Each worker's names count, so that a rolling restart can add one.
    pub aliases: BTreeSet<String>,
    /// The one that most workers have.
    pub edition: Arc<Edition>,
    /// Every arithmetic seen so far. A profile names one by its position.
    pub arithmetics: Vec<String>,
}

impl Offer {
    /// `last` is the edition that stands while there is no worker.
    pub fn new(members: &[&Member], ledger: &AdapterLedger, arithmetics: &[String], last: &Arc<Edition>) -> Self {
        let accepting = || members.iter().filter(|member| !member.load.draining);
        let lengths = members.iter().map(|m| (!m.load.draining, m.load.role() != Role::Prefill, m.max_length()));
        let mut adapters: Vec<_> = accepting().flat_map(|member| member.load.adapters.iter().cloned()).collect();
        // A worker may still have what a call has since replaced or unloaded.
        adapters.retain(|adapter| ledger.allows(adapter));
        adapters.sort_by(|one, other| (&one.name, &one.digest).cmp(&(&other.name, &other.digest)));
        adapters.dedup_by(|one, other| one.name == other.name);

        let mut votes = BTreeMap::new();
        for member in accepting() {
            votes.entry(member.edition.key).or_insert((0, &member.edition)).0 += 1;
        }
        // The key breaks a tie, so that routers agree in whatever order they met the workers.
        let elected = votes.into_iter().max_by_key(|&(key, (count, _))| (count, key));
        let edition = elected.map_or(last, |(_, (_, edition))| edition).clone();
        let editions = members.iter().map(|member| &member.edition).chain([&edition]);
        let aliases = editions.flat_map(|edition| edition.model.aliases.iter().cloned()).collect();
        Self {
            workers: members.len(),
            accepting: accepting().count(),
            cordoned: members.iter().filter(|member| member.load.cordoned).count(),
            max_length: lengths.max().map_or(edition.model.max_length, |(_, _, length)| length),
            adapters: adapters.into_iter().map(Into::into).collect(),
            aliases,
            edition,
            arithmetics: arithmetics.to_vec(),
        }
    }
}
