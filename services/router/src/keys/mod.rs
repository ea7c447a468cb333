//! Who may call what: the keys of `--api-key`, `--admin-key` and `--keys`.

mod file;
mod headers;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use axum::http::HeaderMap;
use baton_protocol::Tenant;
use baton_request::{Access, Identity, PROBE_NAME, Quota};
use baton_wire::Watched;
use file::KeyEntry;
pub use headers::{RATE_LIMIT_HEADERS, add_rate_limit_headers};
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::api_key::ApiKey;
use crate::cluster::UsageByKey;
use crate::front_args::FrontArgs;

type Identities = HashMap<ApiKey, Arc<Identity>>;

pub struct Keys {
    from_flags: Identities,
    from_file: Option<Watched<Identities>>,
    /// The identity of a caller who shows no valid key.
    stranger: Arc<Identity>,
}

impl Keys {
    /// Follows the key file from now on, and tells `usage` which names it has.
    pub fn new(args: &FrontArgs, usage: Arc<UsageByKey>) -> anyhow::Result<Self> {
        let mut keys = Self::from_flags(args.api_key.clone(), args.admin_key.clone(), args.keys.is_some());
        if let Some(path) = &args.keys {
            ensure!(
                looks_like_file(path),
                "--keys takes a file's path, and its value names none; for one key, use --api-key"
            );
            let mut loader = KeyFileLoader { from_flags: keys.from_flags.clone(), quotas: HashMap::new(), usage };
            let file = format!("--keys {}", path.display());
            let load = move |[bytes]: [&[u8]; 1]| loader.load(bytes).map_err(|cause| format!("{file}: {cause}"));
            keys.from_file = Some(Watched::load([("--keys", path)], load)?);
        }
        Ok(keys)
    }

    fn from_flags(api: Option<ApiKey>, admin: Option<ApiKey>, has_file: bool) -> Self {
        let stranger = match (&api, &admin, has_file) {
            (None, None, false) => Access::Admin,
            (None, Some(_), false) => Access::Client,
            _ => Access::Open,
        };
        // Without an admin key or a key file, the API key is also the admin key.
        let admin = if admin.is_none() && !has_file { api.clone() } else { admin };
        // If the two keys are equal, the admin's comes later and so wins.
        let levels = [(api, Access::Client), (admin, Access::Admin)].into_iter();
        let from_flags = levels.filter_map(|(key, access)| Some((key?, Arc::new(Identity::unnamed(access)))));
        Self { from_flags: from_flags.collect(), from_file: None, stranger: Arc::new(Identity::unnamed(stranger)) }
    }

    pub fn identify(&self, headers: &HeaderMap) -> Arc<Identity> {
        let in_file = |key: &ApiKey| self.from_file.as_ref()?.current().get(key).cloned();
        let known =
            ApiKey::offered(headers).find_map(|key| self.from_flags.get(&key).cloned().or_else(|| in_file(&key)));
        known.unwrap_or_else(|| self.stranger.clone())
    }

    /// Without a key file, all callers are one tenant.
    pub fn has_file(&self) -> bool {
        self.from_file.is_some()
    }

    /// Tells why the key file, as it is now, is not in use.
    pub fn refusal(&self) -> Option<String> {
        self.from_file.as_ref()?.refusal()
    }

    /// Gives the state of the key file, as OpenMetrics text.
    pub fn metrics(&self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("baton"), String::new());
        let refused = ConstGauge::new(i64::from(self.refusal().is_some()));
        registry.register("keys_file_refused", "1 while the key file is wrong, and older keys are in use", refused);
        encode_registry(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}

/// An error may quote the path only if it is not a key that was given by mistake.
fn looks_like_file(path: &Path) -> bool {
    let has_known_ending = path.extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "json");
    path.exists() || has_known_ending
}

/// What stays from one version of the key file to the next.
struct KeyFileLoader {
    from_flags: Identities,
    /// Each key's quota, by the key's name.
    quotas: HashMap<String, Arc<Quota>>,
    usage: Arc<UsageByKey>,
}

impl KeyFileLoader {
    fn load(&mut self, bytes: &[u8]) -> Result<Identities, String> {
        let entries = file::parse(bytes)?;
        entries.iter().try_for_each(|entry| self.check_against_flags(entry))?;

        // Nothing fails from here on, so a file that is refused changes nothing.
        let names = entries.iter().map(|entry| entry.name.as_str().into());
        self.usage.keep_only(names.chain([Tenant::default().name, PROBE_NAME.into()]).collect());
        let mut earlier = std::mem::take(&mut self.quotas);
        let mut identities = Identities::new();
        for entry in entries {
            let quota = earlier.remove(&entry.name).unwrap_or_default();
            quota.set_limits(entry.limits, Instant::now());
            self.quotas.insert(entry.name.clone(), quota.clone());
            let identity = Arc::new(Identity {
                access: if entry.admin { Access::Admin } else { Access::Client },
                tenant: Tenant { name: entry.name.into(), weight: entry.weight },
                models: entry.models,
                min_priority: entry.min_priority,
                may_pin: entry.admin,
                private_cache: entry.private_cache,
                quota,
            });
            identities.extend(entry.keys.into_iter().map(|key| (key, identity.clone())));
        }
        Ok(identities)
    }

    fn check_against_flags(&self, KeyEntry { name, keys, .. }: &KeyEntry) -> Result<(), String> {
        if !self.from_flags.is_empty() && **name == *Tenant::default().name {
            return Err(format!("the name `{name}` is taken by --api-key and --admin-key"));
        }
        if keys.iter().any(|key| self.from_flags.contains_key(key)) {
            return Err(format!("`{name}` has the same key as --api-key or --admin-key"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use axum::http::header::AUTHORIZATION;

    use super::*;

    fn access_with(has_file: bool, api: Option<&str>, admin: Option<&str>, header: &str) -> Access {
        let key = |secret: Option<&str>| secret.map(|secret| secret.parse().unwrap());
        let headers = HeaderMap::from_iter([(AUTHORIZATION, header.parse().unwrap())]);
        Keys::from_flags(key(api), key(admin), has_file).identify(&headers).access
    }

    #[test]
    fn each_key_opens_its_level() {
        let access = |api, admin, header| access_with(false, api, admin, header);
        assert_eq!(access(None, None, ""), Access::Admin);
        assert_eq!(access(Some("user\n"), None, "bearer user"), Access::Admin);
        assert_eq!(access(Some("user"), Some("root"), "Bearer user"), Access::Client);
        assert_eq!(access(Some("user"), Some("root"), "Bearer root"), Access::Admin);
        assert_eq!(access(None, Some("root"), ""), Access::Client);
        for wrong in ["", "user", "Bearer ", "Bearer use", "Bearer users", "Basic  user"] {
            assert_eq!(access(Some("user"), Some("root"), wrong), Access::Open, "{wrong}");
        }
    }

    #[test]
    fn x_api_key_counts_unless_the_bearer_token_is_a_known_key() {
        let keys = Keys::from_flags("user".parse().ok(), "root".parse().ok(), false);
        let access = |bearer: &str, plain: &str| {
            let mut headers = HeaderMap::from_iter([(AUTHORIZATION, bearer.parse().unwrap())]);
            headers.insert("x-api-key", plain.parse().unwrap());
            keys.identify(&headers).access
        };
        assert_eq!(access("", "user"), Access::Client);
        assert_eq!(access("Bearer other", "root"), Access::Admin);
        assert_eq!(access("Bearer user", "root"), Access::Client);
        assert_eq!(access("", "Bearer user"), Access::Open);
        assert_eq!(access("", ""), Access::Open);
    }

    #[test]
    fn beside_a_key_file_nothing_is_open_by_default() {
        assert_eq!(access_with(true, None, None, ""), Access::Open);
        assert_eq!(access_with(true, None, Some("root"), ""), Access::Open);
        assert_eq!(access_with(true, Some("user"), None, "Bearer user"), Access::Client);
        assert_eq!(access_with(true, Some("user"), Some("root"), "Bearer root"), Access::Admin);
    }
}
