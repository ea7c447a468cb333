//! Reads settings from the JSON files that transformers saves, with errors that name the file and the key.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result};

/// The files that [`Processor::from_files`] may ask for, besides [Yi-VL's](baton_json::vision_tower_files).
pub const CONFIG_FILES: [&str; 3] = ["config.json", "preprocessor_config.json", "processor_config.json"];

/// transformers scales no image past this.
const LONGEST_SIDE: u32 = 4096;

pub struct ConfigFile {
    file: String,
    values: Value,
}

impl ConfigFile {
    pub fn parse(file: &str, bytes: Option<&[u8]>) -> Result<Self> {
        let values = bytes.map(baton_json::parse).transpose();
        let values = values.map_err(|error| Error::Config(format!("{file} is not JSON: {error}")))?;
        Ok(Self { file: file.into(), values: values.unwrap_or_default() })
    }

    /// A part of this file, whose errors name the same file.
    pub fn part(&self, values: &Value) -> Self {
        Self { file: self.file.clone(), values: values.clone() }
    }

    /// Fills in the keys that the file leaves out.
    pub fn with_defaults(&self, mut defaults: Value) -> Self {
        for (key, value) in self.values.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            defaults[key] = value.clone();
        }
        Self { file: self.file.clone(), values: defaults }
    }

    /// Names the further files that a model with these settings needs.
    pub fn vision_tower_files(&self) -> Option<[String; 2]> {
        baton_json::vision_tower_files(self.values.as_object()?)
    }

    pub fn is_absent(&self) -> bool {
        self.values.is_null()
    }

    /// Looks up `key`, which may be a path with dots.
    pub fn value(&self, key: &str) -> &Value {
        key.split('.').fold(&self.values, |value, part| &value[part])
    }

    pub fn refuse(&self, key: &str) -> Error {
        Error::Config(format!("{}: {key} = {} is not supported", self.file, self.value(key)))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str, default: Option<T>) -> Result<T> {
        match self.value(key) {
            Value::Null => default.ok_or_else(|| Error::Config(format!("{}: {key} is missing", self.file))),
            value => T::deserialize(value).map_err(|_| self.refuse(key)),
        }
    }

    /// Refuses a setting whose value is not the `implemented` one.
    pub fn expect<T: DeserializeOwned + PartialEq + Copy>(&self, key: &str, implemented: T) -> Result<()> {
        if self.get(key, Some(implemented))? == implemented { Ok(()) } else { Err(self.refuse(key)) }
    }

    pub fn side(&self, key: &str, default: Option<u32>) -> Result<u32> {
        let side = self.get(key, default)?;
        if (1..=LONGEST_SIDE).contains(&side) { Ok(side) } else { Err(self.refuse(key)) }
    }

    /// Reads a side in pixels. Older files give a bare number where newer ones give an object with `member` in it.
    pub fn edge(&self, key: &str, member: &str) -> Result<u32> {
        if self.value(key).is_number() { self.side(key, None) } else { self.side(&format!("{key}.{member}"), None) }
    }
}
