//! Whose work a job is.

use std::sync::Arc;

/// The holders of one named key, or everyone who has none.
#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    /// The key's name, never its secret.
    pub name: Arc<str>,
    /// Its share of a busy cluster, relative to the other tenants.
    pub weight: f32,
}

impl Tenant {
    pub fn weighted(&self) -> TenantWeight {
        TenantWeight::named(&self.name, self.weight)
    }
}

impl Default for Tenant {
    fn default() -> Self {
        "default".into()
    }
}

impl From<&str> for Tenant {
    fn from(name: &str) -> Self {
        Self { name: name.into(), weight: 1.0 }
    }
}

/// A hash of the tenant's name. It is the same in every process, since workers report their load by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TenantId(pub u64);

/// A tenant as schedulers know it. Tenants that wait for a worker share its tokens in proportion to their weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TenantWeight {
    pub id: TenantId,
    weight: f64,
}

impl TenantWeight {
    /// A weight that is not a positive number counts as 1, and an extreme one is brought within what sums can carry.
    pub const fn new(id: TenantId, weight: f64) -> Self {
        Self { id, weight: if weight > 0.0 { weight.clamp(1e-6, 1e6) } else { 1.0 } }
    }

    pub fn named(name: &str, weight: f32) -> Self {
        // This is FNV-1a, because the standard library's hash may differ between two releases that meet in an upgrade.
        let hash = name
            .bytes()
            .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        Self::new(TenantId(hash), weight.into())
    }

    pub fn weight(&self) -> f64 {
        self.weight
    }
}

/// One tenant's part of a worker's load.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TenantLoad {
    pub tenant: TenantWeight,
    pub jobs: u32,
    pub prefill_backlog: u64,
}

/// The default tenant is everyone who has no named key.
impl Default for TenantWeight {
    fn default() -> Self {
        Self::named("default", 1.0)
    }
}
