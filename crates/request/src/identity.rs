//! Who is calling, and what their key allows.

use std::sync::Arc;

use baton_protocol::Tenant;

use super::models::Models;
use crate::front::{ApiError, Kind};
use crate::quota::Quota;

/// No key file can give a name with brackets.
pub const PROBE_NAME: &str = "(probe)";

/// Which routes a caller may use. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Open,
    Client,
    Admin,
}

impl Access {
    pub fn require(self, needed: Access) -> Result<(), ApiError> {
        match self {
            _ if self >= needed => Ok(()),
            Access::Open => {
                Err(ApiError::new(Kind::Unauthenticated, "send a valid key as `Authorization: Bearer KEY`"))
            }
            _ => Err(ApiError::new(Kind::Forbidden, "this needs the admin key")),
        }
    }
}

/// A request keeps the one that it arrived with, whatever happens to the key file.
#[derive(Debug)]
pub struct Identity {
    pub access: Access,
    pub tenant: Tenant,
    pub models: Models,
    /// The most urgent priority that it may claim. Lower is more urgent.
    pub min_priority: i32,
    pub may_pin: bool,
    pub private_cache: bool,
    pub quota: Arc<Quota>,
}

impl Identity {
    /// A caller that the key file does not name. Only its `access` bounds it.
    pub(super) fn unnamed(access: Access) -> Self {
        Self {
            access,
            tenant: Tenant::default(),
            models: Models::default(),
            min_priority: i32::MIN,
            may_pin: true,
            private_cache: false,
            quota: Arc::default(),
        }
    }

    /// The router's own health probe: a tenant by itself, so that it waits behind no key's backlog and is billed to none.
    pub fn probe() -> Self {
        Self { tenant: Tenant { name: PROBE_NAME.into(), ..Tenant::default() }, ..Self::unnamed(Access::Client) }
    }

    /// `None` without a valid key.
    pub fn name(&self) -> Option<&str> {
        (self.access > Access::Open).then_some(&self.tenant.name)
    }

    /// The priority of a request that claims this one in `field`, or none.
    pub fn priority(&self, field: &str, claimed: Option<i32>) -> Result<i32, ApiError> {
        match claimed {
            Some(priority) if priority < self.min_priority => Err(too_urgent(field, self.min_priority)),
            _ => Ok(claimed.unwrap_or(self.min_priority.max(0))),
        }
    }

    /// The same for SGLang's `field`, in which higher is more urgent.
    pub fn reversed_priority(&self, field: &str, claimed: Option<i32>) -> Result<i32, ApiError> {
        let priority = self.priority(field, claimed.map(i32::saturating_neg));
        priority.map_err(|_| too_urgent(field, self.min_priority.saturating_neg()))
    }
}

fn too_urgent(field: &str, bound: i32) -> ApiError {
    let reason = format_args!("this key's `min_priority` allows nothing more urgent than {bound} here");
    ApiError::new(Kind::Forbidden, reason).at(field)
}
