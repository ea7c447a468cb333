//! The models that a key may use. To that key the others do not exist.

use baton_routing::Refusal;

use crate::cluster::{Cluster, ServedModel};
use crate::front::ApiError;

/// Names of models and adapters, and `MODEL:*` for all of a model's adapters. `None` is every model.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Models(pub Option<Vec<String>>);

impl Models {
    pub fn lists(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|names| names.iter().any(|listed| listed == name))
    }

    fn allows(&self, model: &ServedModel) -> bool {
        let by_base = |base: &String| match model.adapter() {
            None => self.lists(base),
            Some(adapter) => self.lists(&format!("{base}:{}", adapter.name)) || self.lists(&format!("{base}:*")),
        };
        self.lists(model.name()) || model.base_names().any(by_base)
    }

    /// Those that have a worker.
    pub fn served(&self, cluster: &Cluster) -> Vec<ServedModel> {
        cluster.models().into_iter().filter(|model| self.allows(model)).collect()
    }

    pub fn resolve(&self, cluster: &Cluster, name: Option<&str>) -> Result<ServedModel, ApiError> {
        let name = self.choose(cluster, name)?;
        cluster.resolve(name.as_deref()).map_err(ApiError::of_model).and_then(|model| {
            self.confirm(cluster, name.as_deref(), &model)?;
            Ok(model)
        })
    }

    /// The base model that `name` means to this key, also while it has no worker.
    pub fn base_of(&self, cluster: &Cluster, name: Option<&str>) -> Option<String> {
        let name = self.choose(cluster, name).ok()?.filter(|name| !name.is_empty());
        let served = cluster.resolve(name.as_deref()).map(|model| model.info().served_name.clone());
        served.ok().or_else(|| cluster.base_of(name.as_deref()))
    }

    /// The name to ask the cluster for. A request for a hidden model must neither wait for its workers nor wake them.
    pub fn choose(&self, cluster: &Cluster, name: Option<&str>) -> Result<Option<String>, ApiError> {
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

    /// Checks what the chosen `name` turned out to mean.
    pub fn confirm(&self, cluster: &Cluster, name: Option<&str>, model: &ServedModel) -> Result<(), ApiError> {
        if self.allows(model) { Ok(()) } else { Err(self.not_found(cluster, name)) }
    }

    /// The same words for a hidden model as for one that does not exist.
    pub fn not_found(&self, cluster: &Cluster, name: Option<&str>) -> ApiError {
        let (name, served) = (name.unwrap_or_default(), names(&self.served(cluster)));
        let message = format!("the model `{name:.200}` does not exist; this cluster serves: {served}");
        ApiError::of_model(Refusal::NotFound(message))
    }

    /// What a request that names no model means: the key's one base model, or else its one adapter.
    fn only_one(&self, cluster: &Cluster, listed: &[String]) -> Result<String, ApiError> {
        let served = self.served(cluster);
        let bases: Vec<_> = served.iter().filter(|model| model.adapter().is_none()).collect();
        match (&bases[..], &served[..], listed) {
            (&[model], ..) | ([], [model], _) => Ok(model.name().to_owned()),
            (_, [], [name]) => Ok(name.clone()),
            (.., []) => Err(ApiError::of_model(Refusal::NotFound("this key may use no model".into()))),
            _ => Err(ApiError::invalid("model", format_args!("name one of this key's models: {}", listed.join(", ")))),
        }
    }
}

fn names(models: &[ServedModel]) -> String {
    models.iter().map(ServedModel::name).collect::<Vec<_>>().join(", ")
}
