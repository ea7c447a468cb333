//! Who is calling, and what their key allows.

use std::sync::Arc;

use baton_protocol::Tenant;

use crate::allowed_models::AllowedModels;
use crate::error::{ApiError, ErrorKind};
use crate::quota::Quota;

/// The health probe's tenant. A key file cannot give a name with brackets, so no key can share it.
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
            Access::Open => Err(ApiError::new(
                ErrorKind::Unauthenticated,
                "send a valid key as `Authorization: Bearer KEY` or in `x-api-key`",
            )),
            _ => Err(ApiError::new(ErrorKind::Forbidden, "this needs the admin key")),
        }
    }
}

/// A request keeps the identity that it arrived with, whatever happens to the key file meanwhile.
#[derive(Debug)]
pub struct Identity {
    pub access: Access,
    pub tenant: Tenant,
    pub models: AllowedModels,
    /// The most urgent priority that the caller may claim. A lower number is more urgent.
    pub min_priority: i32,
    pub may_pin: bool,
    pub private_cache: bool,
    pub quota: Arc<Quota>,
}

impl Identity {
    /// Makes the identity of a caller that the key file does not name. Only `access` limits such a caller.
    pub fn unnamed(access: Access) -> Self {
        Self {
            access,
            tenant: Tenant::default(),
            models: AllowedModels::default(),
            min_priority: i32::MIN,
            may_pin: true,
            private_cache: false,
            quota: Arc::default(),
        }
    }

    /// Makes the identity of the router's health probe. It is a tenant by itself, so that it waits behind no key's
    /// backlog and is billed to none.
    pub fn probe() -> Self {
        Self { tenant: Tenant { name: PROBE_NAME.into(), ..Tenant::default() }, ..Self::unnamed(Access::Client) }
    }

    /// Gives the key's name, or `None` if the caller showed no valid key.
    pub fn name(&self) -> Option<&str> {
        (self.access > Access::Open).then_some(&self.tenant.name)
    }

    /// Changes a request's cache salt so that a key with a private cache shares no pages with another.
    pub fn confine_salt(&self, salt: &mut String) {
        if self.private_cache {
            // A caller's own salt is empty or starts with a digit, so it cannot equal this. No key's name has a bracket.
            *salt = format!("key({}){salt}", self.tenant.name);
        }
    }

    /// Checks the priority that a request claims in `field`, or picks the default if it claims none.
    pub fn priority(&self, field: &str, claimed: Option<i32>) -> Result<i32, ApiError> {
        match claimed {
            Some(priority) if priority < self.min_priority => Err(too_urgent(field, self.min_priority)),
            _ => Ok(claimed.unwrap_or(self.min_priority.max(0))),
        }
    }

    /// Does the same as `priority` for a field of SGLang's, in which a higher number is more urgent.
    pub fn reversed_priority(&self, field: &str, claimed: Option<i32>) -> Result<i32, ApiError> {
        let priority = self.priority(field, claimed.map(i32::saturating_neg));
        priority.map_err(|_| too_urgent(field, self.min_priority.saturating_neg()))
    }
}

fn too_urgent(field: &str, bound: i32) -> ApiError {
    let reason = format_args!("this key's `min_priority` allows nothing more urgent than {bound} here");
    ApiError::new(ErrorKind::Forbidden, reason).at(field)
}
