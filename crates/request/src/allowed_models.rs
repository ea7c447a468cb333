//! The models that a key may use. To that key the others do not exist.

use baton_routing::Refusal;

use crate::cluster::ClusterApi;
use crate::error::ApiError;
use crate::model::ResolvedModel;

/// Holds names of models and adapters, and `MODEL:*` for all of a model's adapters. `None` allows every model.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct AllowedModels(pub Option<Vec<String>>);

impl AllowedModels {
    pub fn lists(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|names| names.iter().any(|listed| listed == name))
    }

    fn allows(&self, model: &ResolvedModel) -> bool {
        let mut base_names = [&model.info.served_name].into_iter().chain(&model.base_aliases);
        if model.is_adapter {
            return self.allows_adapter(&model.name, base_names);
        }
        base_names.any(|base| self.lists(base))
    }

    /// `base_names` are the served name and the aliases of the model that the adapter is for.
    pub fn allows_adapter<'a>(&self, name: &str, mut base_names: impl Iterator<Item = &'a String>) -> bool {
        self.lists(name)
            || base_names.any(|base| self.lists(&format!("{base}:{name}")) || self.lists(&format!("{base}:*")))
    }

    /// Lists the allowed models that have a worker.
    pub fn served(&self, cluster: &dyn ClusterApi) -> Vec<ResolvedModel> {
        cluster.models().into_iter().filter(|model| self.allows(model)).collect()
    }

    /// Names the base model that `name` means to this key, even while that model has no worker.
    pub fn base_of(&self, cluster: &dyn ClusterApi, name: Option<&str>) -> Option<String> {
        let name = self.choose(cluster, name).ok()?.filter(|name| !name.is_empty());
        let served = cluster.resolve(name.as_deref()).map(|model| model.info.served_name);
        served.ok().or_else(|| cluster.base_of(name.as_deref()))
    }

    /// Picks the name to ask the cluster for. A request for a hidden model is refused here, so that it neither waits
    /// for that model's workers nor counts as demand for them.
    pub fn choose(&self, cluster: &dyn ClusterApi, name: Option<&str>) -> Result<Option<String>, ApiError> {
        let Some(listed) = &self.0 else { return Ok(name.map(String::from)) };
        let name = match name.filter(|name| !name.is_empty()) {
            Some(name) => name.to_owned(),
            None => self.only_one(cluster, listed)?,
        };
        let is_allowed = match cluster.resolve(Some(&name)) {
            Ok(model) => self.allows(&model),
            // Without a worker an alias looks like an adapter, so `confirm` decides once one has come.
            Err(Refusal::Unavailable(_)) => {
                let is_listed = |base: String| self.lists(&base) || self.lists(&format!("{base}:*"));
                self.lists(&name) || cluster.base_of(Some(&name)).is_some_and(is_listed)
            }
            Err(_) => false,
        };
        if is_allowed { Ok(Some(name)) } else { Err(self.not_found(cluster, Some(&name))) }
    }

    /// Checks that the model which the chosen `name` turned out to mean is allowed.
    pub fn check_allowed(
        &self,
        cluster: &dyn ClusterApi,
        name: Option<&str>,
        model: &ResolvedModel,
    ) -> Result<(), ApiError> {
        if self.allows(model) { Ok(()) } else { Err(self.not_found(cluster, name)) }
    }

    /// Rewords the cluster's refusal of an unknown model, which would list the models that this key must not see.
    pub(crate) fn hide_other_models(
        &self,
        cluster: &dyn ClusterApi,
        name: Option<&str>,
        resolved: Result<ResolvedModel, Refusal>,
    ) -> Result<ResolvedModel, ApiError> {
        match resolved {
            Err(Refusal::NotFound(_)) => Err(self.not_found(cluster, name)),
            resolved => resolved.map_err(ApiError::of_model),
        }
    }

    /// Uses the same words for a hidden model as for one that does not exist.
    pub fn not_found(&self, cluster: &dyn ClusterApi, name: Option<&str>) -> ApiError {
        let served: Vec<_> = self.served(cluster).into_iter().map(|model| model.name).collect();
        let (name, served) = (name.unwrap_or_default(), served.join(", "));
        let message = format!("the model `{name:.200}` does not exist; this cluster serves: {served}");
        ApiError::of_model(Refusal::NotFound(message))
    }

    /// Picks the model for a request that names none: the key's one base model, or else its one adapter.
    fn only_one(&self, cluster: &dyn ClusterApi, listed: &[String]) -> Result<String, ApiError> {
        let served = self.served(cluster);
        let bases: Vec<_> = served.iter().filter(|model| !model.is_adapter).collect();
        match (&bases[..], &served[..], listed) {
            (&[model], ..) | ([], [model], _) => Ok(model.name.clone()),
            (_, [], [name]) => Ok(name.clone()),
            (.., []) => Err(ApiError::of_model(Refusal::NotFound("this key may use no model".into()))),
            _ => Err(ApiError::invalid("model", format_args!("name one of this key's models: {}", listed.join(", ")))),
        }
    }
}
