//! Typed access to a JSON configuration, with errors that name the file and the key.

use std::io::ErrorKind;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::ensure;
use crate::{Error, Result};

/// Far above any real dimension, and small enough that products of sizes cannot overflow.
const LARGEST_SIZE: usize = 1 << 24;

#[derive(Clone, Debug)]
pub struct Fields {
    /// What precedes a key in messages, such as `config.json: text_config.`.
    place: String,
    values: Map<String, Value>,
}

impl Fields {
    pub fn read(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(name);
        let bytes = std::fs::read(&path).map_err(Error::file(&path))?;
        let values = serde_json::from_slice(&bytes)
            .map_err(|error| Error::Malformed(format!("{} is not a JSON object: {error}", path.display())))?;
        Ok(Self { place: format!("{name}: "), values })
    }

    pub fn read_optional(folder: &Path, name: &str) -> Result<Option<Self>> {
        match Self::read(folder, name) {
            Err(Error::File { reason, .. }) if reason.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    /// Fills in absent keys from a JSON object. An explicit null stays.
    pub fn with_defaults(mut self, defaults: &str) -> Self {
        let defaults: Map<String, Value> = serde_json::from_str(defaults).expect("defaults are JSON literals");
        for (key, value) in defaults {
            self.values.entry(key).or_insert(value);
        }
        self
    }

    /// `None` for an absent key and for null.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        serde::Deserialize::deserialize(value)
            .map_err(|error| Error::Malformed(format!("{}{key}: {error}", self.place)))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.invalid(key, "is missing"))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        match self.optional(key)? {
            Some(size) if !(1..=LARGEST_SIZE).contains(&size) => Err(self.invalid(key, &format!("cannot be {size}"))),
            size => Ok(size),
        }
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| self.invalid(key, "is missing"))
    }

    pub fn optional_positive(&self, key: &str) -> Result<Option<f32>> {
        match self.optional::<f32>(key)? {
            Some(value) if value <= 0.0 || value.is_infinite() => Err(self.invalid(key, &format!("cannot be {value}"))),
            value => Ok(value),
        }
    }

    pub fn positive(&self, key: &str) -> Result<f32> {
        self.optional_positive(key)?.ok_or_else(|| self.invalid(key, "is missing"))
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.optional(key)?.map(|values| Self { place: format!("{}{key}.", self.place), values }))
    }

    pub fn required_section(&self, key: &str) -> Result<Self> {
        self.section(key)?.ok_or_else(|| self.invalid(key, "is missing"))
    }

    /// The first of a setting's spellings that is present, or else the first.
    pub fn spelling<'a>(&self, keys: [&'a str; 2]) -> &'a str {
        keys.into_iter().find(|key| self.values.get(*key).is_some_and(|value| !value.is_null())).unwrap_or(keys[0])
    }

    /// Refuses a setting unless it is absent, null or the one value that is implemented.
    pub fn only(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        match self.values.get(key) {
            Some(value) if !value.is_null() && *value != implemented.into() => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    /// Refuses each of these settings unless it is absent, null, false or empty.
    pub fn unset(&self, keys: &[&str]) -> Result<()> {
        for key in keys {
            let is_unset = match self.values.get(*key) {
                None | Some(Value::Null | Value::Bool(false)) => true,
                Some(Value::Array(items)) => items.is_empty(),
                Some(Value::Object(entries)) => entries.is_empty(),
                Some(_) => false,
            };
            ensure!(is_unset, Unsupported, "{}", self.unsupported(key));
        }
        Ok(())
    }

    /// [`unset`](Self::unset) for every setting but the known ones.
    pub fn unset_except<'a>(&self, known: impl Iterator<Item = &'a str>) -> Result<()> {
        let known: Vec<_> = known.collect();
        self.unset(&self.values.keys().map(String::as_str).filter(|key| !known.contains(key)).collect::<Vec<_>>())
    }

    pub fn unsupported(&self, key: &str) -> Error {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        Error::Unsupported(format!("{}{key} = {value} is not supported", self.place))
    }

    pub fn invalid(&self, key: &str, problem: &str) -> Error {
        Error::Malformed(format!("{}{key} {problem}", self.place))
    }

    /// The settings as text, whatever their order and wherever and by whichever version they were saved.
    pub fn canonical(&self) -> String {
        let mut values = self.values.clone();
        values.retain(|key, _| !matches!(key.as_str(), "_name_or_path" | "transformers_version"));
        let mut object = Value::Object(values);
        object.sort_all_objects();
        object.to_string()
    }
}
