//! Gives typed access to a JSON configuration, with errors that name the file and the key.

use std::io::ErrorKind;
use std::path::Path;

use baton_kernels::Activation;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::ensure;
use crate::{Error, Result};

/// This is far above any real dimension, and small enough that products of sizes cannot overflow.
const LARGEST_SIZE: usize = 1 << 24;

#[derive(Clone, Debug)]
pub struct ConfigFields {
    /// Messages put this before a key, for example `config.json: text_config.`.
    place: String,
    values: Map<String, Value>,
}

impl ConfigFields {
    /// `source` is what messages call the place that the values came from.
    pub fn new(source: &str, values: Map<String, Value>) -> Self {
        Self { place: format!("{source}: "), values }
    }

    pub fn read(folder: &Path, name: &str) -> Result<Self> {
        Ok(Self::new(name, read_json(&folder.join(name), "a JSON object")?))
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

    /// Overwrites a setting. A null unsets it, and no default then fills it in.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.values.insert(key.to_owned(), value.into());
        self
    }

    /// Adds sizes under other keys. Each pair has the new key, and the key in `source`.
    pub fn with_sizes(&self, source: &Self, keys: &[(&str, &str)]) -> Result<Self> {
        keys.iter().try_fold(self.clone(), |fields, (new, own)| Ok(fields.with(new, source.size(own)?)))
    }

    pub fn without(mut self, key: &str) -> Self {
        self.values.remove(key);
        self
    }

    /// Tells whether the key is present, even if its value is null.
    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// Returns `None` for an absent key and for null.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        serde_json::from_value(with_integers(value))
            .map_err(|error| Error::Malformed(format!("{}{key}: {error}", self.place)))
    }

    /// Reads a list, or a single item in place of one.
    pub fn one_or_many<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        match self.values.get(key) {
            Some(Value::Array(_)) => self.required(key),
            _ => Ok(self.optional(key)?.into_iter().collect()),
        }
    }

    /// Leaves out the negative ids with which some checkpoints say that there is none.
    pub fn token_ids(&self, key: &str) -> Result<Vec<u32>> {
        Ok(self.one_or_many::<i64>(key)?.into_iter().filter_map(|id| id.try_into().ok()).collect())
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

    pub fn activation(&self, key: &str) -> Result<Activation> {
        match self.required::<String>(key)?.as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu" => Ok(Activation::Gelu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
            "swigluoai" => self.clamped_swiglu(),
            "quick_gelu" => Ok(Activation::QuickGelu),
            "relu2" => Ok(Activation::ReluSquared),
            _ => Err(self.unsupported(key)),
        }
    }

    pub fn clamped_swiglu(&self) -> Result<Activation> {
        Ok(Activation::ClampedSwiglu { slope: self.positive("swiglu_alpha")?, limit: self.positive("swiglu_limit")? })
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.optional(key)?.map(|values| Self { place: format!("{}{key}.", self.place), values }))
    }

    pub fn required_section(&self, key: &str) -> Result<Self> {
        self.section(key)?.ok_or_else(|| self.invalid(key, "is missing"))
    }

    /// Names the files with the settings of Yi-VL's encoder and image processor, if this is its `config.json`.
    pub fn vision_tower_files(&self) -> Option<[String; 2]> {
        baton_json::vision_tower_files(&self.values)
    }

    /// Returns the first of a setting's spellings that is present, or else the first.
    pub fn spelling<'a>(&self, keys: [&'a str; 2]) -> &'a str {
        keys.into_iter().find(|key| self.values.get(*key).is_some_and(|value| !value.is_null())).unwrap_or(keys[0])
    }

    /// Refuses a setting unless it is absent, null or the one value that is implemented.
    pub fn only(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        match self.values.get(key) {
            Some(value) if !value.is_null() && with_integers(value) != implemented.into() => Err(self.unsupported(key)),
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

    /// Applies [`unset`](Self::unset) to every setting but the known ones.
    pub fn unset_except(&self, is_known: impl Fn(&str) -> bool) -> Result<()> {
        self.unset(&self.values.keys().map(String::as_str).filter(|key| !is_known(key)).collect::<Vec<_>>())
    }

    pub fn unsupported(&self, key: &str) -> Error {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        Error::Unsupported(format!("{}{key} = {value} is not supported", self.place))
    }

    pub fn invalid(&self, key: &str, problem: &str) -> Error {
        Error::Malformed(format!("{}{key} {problem}", self.place))
    }

    /// Returns the settings as text, whatever their order and wherever and by whichever version they were saved.
    pub fn canonical(&self) -> String {
        let mut values = self.values.clone();
        values.retain(|key, _| !matches!(key.as_str(), "_name_or_path" | "transformers_version"));
        let mut object = Value::Object(values);
        object.sort_all_objects();
        object.to_string()
    }

    /// Says how these settings differ from `others`, for a message. Settings that both have come first, since the rest
    /// are mostly other spellings.
    pub fn differences(&self, others: &Self) -> Vec<String> {
        let mut found = Vec::new();
        list_differences("", &self.values, &others.values, &mut found);
        found.sort_by_key(|&(is_in_both, _)| !is_in_both);
        found.into_iter().map(|(_, text)| text).collect()
    }
}

fn list_differences(
    place: &str,
    ours: &Map<String, Value>,
    theirs: &Map<String, Value>,
    found: &mut Vec<(bool, String)>,
) {
    const UNREAD: [&str; 5] = ["_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"];
    let keys = ours.keys().chain(theirs.keys().filter(|key| !ours.contains_key(*key)));
    for key in keys.filter(|key| !UNREAD.contains(&key.as_str())) {
        match (ours.get(key), theirs.get(key)) {
            (Some(Value::Object(ours)), Some(Value::Object(theirs))) => {
                list_differences(&format!("{place}{key}."), ours, theirs, found);
            }
            (Some(ours), Some(theirs)) if with_integers(ours) == with_integers(theirs) => {}
            (Some(Value::Array(_)), Some(_)) => found.push((true, format!("{place}{key} differs"))),
            (Some(ours), Some(theirs)) => found.push((true, format!("{place}{key} is {ours} and not {theirs}"))),
            (Some(_), None) => found.push((false, format!("{place}{key} is new"))),
            (None, _) => found.push((false, format!("{place}{key} is missing"))),
        }
    }
}

/// `shape` says in words what the file should hold.
pub fn read_json<T: DeserializeOwned>(path: &Path, shape: &str) -> Result<T> {
    let bytes = std::fs::read(path).map_err(Error::file(path))?;
    baton_json::parse(&bytes).map_err(|error| Error::Malformed(format!("{} is not {shape}: {error}", path.display())))
}

/// Python takes `8.0` for 8, so scripts leave such floats in files. An integer can still be read as a float.
fn with_integers(value: &Value) -> Value {
    match (value, value.as_f64()) {
        (Value::Array(items), _) => items.iter().map(with_integers).collect(),
        (_, Some(number)) if number.fract() == 0.0 && number.abs() <= f64::from(u32::MAX) => (number as i64).into(),
        _ => value.clone(),
    }
}
