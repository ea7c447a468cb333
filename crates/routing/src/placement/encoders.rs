//! Chooses the encoders that a worker should ask for a job's media.
//!
//! Each item ranks the encoders by a hash of itself and their ids. So all routers send equal media to the same cache,
//! other media are spread evenly, and an encoder that comes or goes moves only its own part of them.

use baton_protocol::{Job, Peer};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::fleet::Fleet;
use super::worker::WorkerState;
use crate::ids::WorkerId;

/// After this many encoders have failed it, a worker does the work itself.
const CANDIDATES: usize = 2;

/// Gives a hash of each of the job's media. Jobs with different salts share no cache, so they need not share an encoder.
pub fn media_keys(job: &Job) -> Vec<u64> {
    job.media.iter().map(|item| xxh3_64_with_seed(&item.data, xxh3_64(job.cache_salt.as_bytes()))).collect()
}

/// Gives the encoders to try for each of the [keys](media_keys), or nothing if none would give this worker's bits.
pub fn choose_encoders(fleet: &Fleet, worker: WorkerId, keys: &[u64]) -> Vec<Vec<Peer>> {
    let worker = fleet.member(worker);
    let is_fit = |encoder: &&WorkerState| {
        encoder.is_ready()
            && encoder.profile().arithmetic == worker.profile().arithmetic
            && encoder.weights().digest == worker.weights().digest
    };
    let mut fit: Vec<_> = fleet.encoders().iter().filter(is_fit).collect();
    if fit.is_empty() {
        return Vec::new();
    }
    let choose = |&key: &u64| {
        fit.sort_by_cached_key(|encoder| {
            let is_full = encoder.load().running >= encoder.profile().max_running;
            (is_full, xxh3_64_with_seed(encoder.profile().peer.id.as_bytes(), key))
        });
        fit.iter().take(CANDIDATES).map(|encoder| encoder.profile().peer.clone()).collect()
    };
    keys.iter().map(choose).collect()
}

#[cfg(test)]
mod tests {
    use baton_protocol::{Load, Pause, PauseMode, Role};

    use super::super::tests::{fleet, report, settings};
    use super::super::{Presence, WorkerProfile};
    use super::*;

    const WORKER: WorkerId = WorkerId(0);

    /// The worker has id 0, and each encoder's name is the number of its id.
    fn with_encoders(arithmetics: &[usize]) -> Fleet {
        let mut fleet = fleet(settings(), &[Role::Both]);
        for (number, &arithmetic) in (1..).zip(arithmetics) {
            let peer = Peer { id: u64::to_string(&number), ..Peer::default() };
            let profile = WorkerProfile { peer, arithmetic, max_running: 4, ..WorkerProfile::default() };
            fleet.add(profile, Load { role: Role::Encoder, ..Load::default() });
        }
        fleet
    }

    fn choices(fleet: &Fleet) -> Vec<Vec<String>> {
        let chosen = choose_encoders(fleet, WORKER, &Vec::from_iter(0..1200));
        chosen.into_iter().map(|peers| peers.into_iter().map(|peer| peer.id).collect()).collect()
    }

    #[test]
    fn media_are_spread_and_keep_their_encoder_while_it_has_room() {
        let mut fleet = with_encoders(&[0; 4]);
        let before = choices(&fleet);
        for name in ["1", "2", "3", "4"] {
            let share = before.iter().filter(|names| names[0] == name).count();
            assert!((240..360).contains(&share), "{name} has {share}");
        }
        let expected = Vec::from_iter(before.iter().map(|names| names[usize::from(names[0] == "2")].clone()));
        let firsts = |fleet: &Fleet| Vec::from_iter(choices(fleet).into_iter().map(|names| names[0].clone()));
        report(&mut fleet, 2, |load| load.running = 4);
        assert_eq!(firsts(&fleet), expected);
        fleet.remove(WorkerId(2));
        assert_eq!(firsts(&fleet), expected);
    }

    #[test]
    fn only_encoders_that_serve_and_give_the_workers_bits_are_named() {
        let mut fleet = with_encoders(&[0, 1, 0, 0, 0, 0]);
        report(&mut fleet, 3, |load| load.weights.digest = "other".into());
        report(&mut fleet, 4, |load| load.draining = true);
        report(&mut fleet, 5, |load| load.pause = Some(Pause { mode: PauseMode::Wait, is_quiet: true }));
        fleet.set_presence(WorkerId(6), Presence::Quiet);
        assert_eq!(choices(&fleet), vec![["1"]; 1200]);
        fleet.remove(WorkerId(1));
        assert!(choices(&fleet).is_empty());
    }

    #[test]
    fn an_encoder_gets_no_job_even_if_it_is_pinned() {
        let fleet = with_encoders(&[0]);
        assert_eq!(Vec::from_iter(fleet.workers().iter().map(WorkerState::id)), [WORKER]);
        assert_eq!(fleet.resolve_pins(&["1".into()]), Err("`1` is an encoder, which runs no request".into()));
    }
}
