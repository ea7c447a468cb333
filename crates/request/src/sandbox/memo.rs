//! Remembers the results of sandbox tasks, so that equal tasks run once.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::error::{ApiError, ErrorKind};

/// An entry takes this much besides its value, for its key, its cell and the reason of a refusal.
const ENTRY_BYTES: usize = 1536;

/// A tenant's name and a task's digest. Tenants share nothing, or timing would tell one what another has sent.
pub type MemoKey = (Arc<str>, blake3::Hash);
type MemoEntry<T> = Arc<OnceCell<Result<T, ApiError>>>;

pub struct Memo<T> {
    entries: Mutex<MemoEntries<T>>,
    max_bytes: usize,
    bytes_of: fn(&T) -> usize,
}

/// When the young entries fill half of `max_bytes` they become the old ones, and the old ones that were not used
/// meanwhile are dropped.
struct MemoEntries<T> {
    young: HashMap<MemoKey, MemoEntry<T>>,
    young_bytes: usize,
    old: HashMap<MemoKey, MemoEntry<T>>,
}

impl<T: Clone> Memo<T> {
    pub fn new(max_bytes: usize, bytes_of: fn(&T) -> usize) -> Self {
        let entries = MemoEntries { young: HashMap::new(), young_bytes: 0, old: HashMap::new() };
        Self { entries: Mutex::new(entries), max_bytes, bytes_of }
    }

    /// Only one caller at a time runs `make` for a key; if it hangs up, the next takes over. An error is remembered if
    /// it is the request's own fault.
    pub async fn get(&self, key: MemoKey, make: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        let entry = self.entry(key);
        let make = async || match make.await {
            Err(error) if error.kind != ErrorKind::Invalid => Err(error),
            made => Ok(made.inspect(|value| self.charge(&mut self.entries.lock(), (self.bytes_of)(value)))),
        };
        entry.get_or_try_init(make).await?.clone()
    }

    fn entry(&self, key: MemoKey) -> MemoEntry<T> {
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.young.get(&key) {
            return entry.clone();
        }
        let entry = entries.old.remove(&key).unwrap_or_default();
        let value = entry.get().and_then(|made| made.as_ref().ok());
        entries.young.insert(key, entry.clone());
        self.charge(&mut entries, ENTRY_BYTES + value.map_or(0, self.bytes_of));
        entry
    }

    fn charge(&self, entries: &mut MemoEntries<T>, bytes: usize) {
        entries.young_bytes += bytes;
        if entries.young_bytes > self.max_bytes / 2 {
            (entries.old, entries.young_bytes) = (std::mem::take(&mut entries.young), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures::FutureExt;

    use super::*;

    fn key(number: usize) -> MemoKey {
        ("tenant".into(), blake3::hash(&number.to_le_bytes()))
    }

    fn get(memo: &Memo<usize>, number: usize, made: Result<usize, ErrorKind>) -> Result<usize, ErrorKind> {
        let make = ready(made.map_err(|kind| ApiError::new(kind, "")));
        memo.get(key(number), make).now_or_never().unwrap().map_err(|error| error.kind)
    }

    #[test]
    fn refusals_are_remembered_and_passing_troubles_are_not() {
        let memo = Memo::new(1 << 20, |_| 0);
        for (number, kind, later) in
            [(1, ErrorKind::Invalid, Err(ErrorKind::Invalid)), (2, ErrorKind::Overloaded, Ok(7))]
        {
            assert_eq!((get(&memo, number, Err(kind)), get(&memo, number, Ok(7))), (Err(kind), later));
        }
    }

    #[test]
    fn what_is_in_use_stays_and_the_rest_is_bounded() {
        let memo = Memo::new(1 << 20, |bytes| *bytes);
        assert_eq!(get(&memo, 0, Ok(5)), Ok(5));
        for number in 1..200 {
            assert_eq!((get(&memo, number, Ok(64 << 10)), get(&memo, 0, Ok(6))), (Ok(64 << 10), Ok(5)));
            let entries = memo.entries.lock();
            assert!(entries.young.len() + entries.old.len() <= 17);
        }
    }

    #[test]
    fn a_second_caller_waits_for_the_first_and_takes_over_when_it_hangs_up() {
        let memo = Memo::new(1 << 20, |_| 0);
        let (mut first, mut second) = (memo.get(key(1), pending()).boxed(), memo.get(key(1), ready(Ok(2))).boxed());
        assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
        drop(first);
        assert_eq!(second.now_or_never().unwrap().unwrap(), 2);
    }
}
