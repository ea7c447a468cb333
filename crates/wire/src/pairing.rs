//! Checks whether two components may work together.

use baton_protocol::{Mismatch, Pairing};

use crate::internal::{ProtocolRange, WorkerInfo};

/// The versions of the worker protocol that this build speaks.
pub const PROTOCOL: ProtocolRange = ProtocolRange { oldest: 1, newest: 1 };

/// Checks that a peer speaks a protocol version that this build does.
pub fn check_protocol(theirs: Option<ProtocolRange>) -> Result<(), Mismatch> {
    baton_protocol::ProtocolRange::from(PROTOCOL).check(theirs.unwrap_or_default().into())
}

/// Checks that two workers may exchange pages.
pub fn check_pairing(ours: &WorkerInfo, theirs: &WorkerInfo) -> Result<(), Mismatch> {
    Pairing::from(ours).check(&theirs.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::internal::{CacheGroup, Pairing};

    fn info() -> WorkerInfo {
        let pairing = Pairing {
            weights: "w".into(),
            tokenizer: "t".into(),
            kv_type: "bf16".into(),
            page_tokens: 16,
            cache_groups: Vec::new(),
        };
        WorkerInfo { protocol: Some(PROTOCOL), pairing: Some(pairing), page_bytes: 4096, ..WorkerInfo::default() }
    }

    fn refused_for(change: impl FnOnce(&mut WorkerInfo)) -> Option<&'static str> {
        let mut other = info();
        change(&mut other);
        check_pairing(&info(), &other).err().map(|mismatch| mismatch.field)
    }

    #[test]
    fn a_refusal_names_the_field() {
        assert_eq!(refused_for(|info| info.pairing.as_mut().unwrap().weights = "x".into()), Some("weights"));
        assert_eq!(refused_for(|info| info.pairing.as_mut().unwrap().tokenizer = "x".into()), Some("tokenizer"));
        assert_eq!(refused_for(|info| info.pairing.as_mut().unwrap().kv_type = "f16".into()), Some("kv_type"));
        assert_eq!(refused_for(|info| info.pairing.as_mut().unwrap().page_tokens = 32), Some("page_tokens"));
        let window = CacheGroup { window: 40, state_pages: 0 };
        assert_eq!(refused_for(|info| info.pairing.as_mut().unwrap().cache_groups.push(window)), Some("cache_groups"));
        assert_eq!(refused_for(|info| info.pairing.as_mut().unwrap().cache_groups.push(CacheGroup::default())), None);
        assert_eq!(refused_for(|info| info.page_bytes = 1), Some("page_bytes"));
        assert_eq!(
            refused_for(|info| info.protocol = Some(ProtocolRange { oldest: 98, newest: 99 })),
            Some("protocol")
        );
        assert_eq!(refused_for(|info| info.protocol = None), Some("protocol"));
    }

    #[test]
    fn overlapping_protocols_and_other_arithmetic_pair() {
        assert_eq!(refused_for(|info| info.protocol = Some(ProtocolRange { oldest: 1, newest: 99 })), None);
        assert_eq!(refused_for(|info| info.arithmetic = "other".into()), None);
    }
}
