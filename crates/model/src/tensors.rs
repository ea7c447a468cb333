//! The tensors in a folder's safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use baton_kernels::{FloatType, Floats, MappedFile};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use xxhash_rust::xxh3::xxh3_128;

use crate::config::Fields;
use crate::error::ensure;
use crate::{Error, Result};

/// Contents are hashed, and their pages dropped, in pieces of this size.
const HASHED_PIECE: usize = 4 << 20;

#[derive(Debug, Default)]
pub struct Tensors {
    files: Vec<MappedFile>,
    entries: BTreeMap<String, Entry>,
}

#[derive(Debug)]
struct Entry {
    file: usize,
    range: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub name: &'a str,
    file: &'a MappedFile,
    entry: &'a Entry,
}

impl Tensors {
    /// Opens `{stem}.safetensors`, or the shards that `{stem}.safetensors.index.json` lists.
    pub fn open(folder: &Path, stem: &str) -> Result<Self> {
        let (single, index_name) = (format!("{stem}.safetensors"), format!("{stem}.safetensors.index.json"));
        let names: BTreeSet<String> = if folder.join(&single).exists() {
            [single].into()
        } else if let Some(index) = Fields::read_optional(folder, &index_name)? {
            index.required::<BTreeMap<String, String>>("weight_map")?.into_values().collect()
        } else {
            let folder = folder.display();
            return Err(Error::Unsupported(format!("{folder} has neither {single} nor {index_name}")));
        };
        let mut tensors = Self::default();
        for name in names {
            ensure!(!name.contains('/'), Malformed, "{index_name} names {name:?}, which is outside its folder");
            tensors.add_file(&folder.join(name))?;
        }
        Ok(tensors)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let file = MappedFile::open(path).map_err(Error::file(path))?;
        let damaged = |problem: &str| Error::Malformed(format!("{} {problem}", path.display()));
        let header = file
            .split_first_chunk()
            .and_then(|(length, rest)| rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?))
            .ok_or_else(|| damaged("is truncated, or is not a safetensors file"))?;
        let metadata: Metadata =
            serde_json::from_slice(header).map_err(|error| damaged(&format!("has a damaged header: {error}")))?;
        let data_start = size_of::<u64>() + header.len();
        let needed = data_start.saturating_add(metadata.data_len());
        if file.len() < needed {
            return Err(damaged(&format!("is truncated: it has {} of {needed} bytes", file.len())));
        }
        for (name, info) in metadata.tensors() {
            if self.entries.contains_key(&name) {
                return Err(damaged(&format!("repeats tensor {name} of another shard")));
            }
            let range = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
            self.entries
                .insert(name, Entry { file: self.files.len(), range, dtype: info.dtype, shape: info.shape.clone() });
        }
        self.files.push(file);
        Ok(())
    }

    fn tensor<'a>(&'a self, (name, entry): (&'a String, &'a Entry)) -> Tensor<'a> {
        Tensor { name, file: &self.files[entry.file], entry }
    }

    /// By name.
    pub fn iter(&self) -> impl Iterator<Item = Tensor<'_>> {
        self.entries.iter().map(|entry| self.tensor(entry))
    }

    pub fn find(&self, name: &str) -> Option<Tensor<'_>> {
        self.entries.get_key_value(name).map(|entry| self.tensor(entry))
    }

    pub fn get(&self, name: &str) -> Result<Tensor<'_>> {
        self.find(name).ok_or_else(|| Error::Malformed(format!("tensor {name} is missing")))
    }

    /// A hash of `settings` and of every tensor's name, type, shape and contents, however they are sharded.
    ///
    /// Contents go through XXH3, which runs at memory speed: it guards against mix-ups, not against forgery.
    pub fn digest(&self, settings: &str) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_derive_key("baton weights v1");
        hasher.update(blake3::hash(settings.as_bytes()).as_bytes());
        for Tensor { name, file, entry } in self.iter() {
            hasher.update(blake3::hash(name.as_bytes()).as_bytes());
            hasher.update(format!("{}{:?}", entry.dtype, entry.shape).as_bytes());
            for start in entry.range.clone().step_by(HASHED_PIECE) {
                let piece = start..entry.range.end.min(start + HASHED_PIECE);
                hasher.update(&xxh3_128(&file[piece.clone()]).to_le_bytes());
                file.release(piece);
            }
        }
        self.release();
        hasher.finalize()
    }

    /// Drops every mapped page, including the neighbours that the kernel mapped along with those that were read.
    pub fn release(&self) {
        for file in &self.files {
            file.release(0..file.len());
        }
    }
}

impl<'a> Tensor<'a> {
    pub fn dtype(&self) -> Dtype {
        self.entry.dtype
    }

    pub fn shape(&self) -> &'a [usize] {
        &self.entry.shape
    }

    pub fn bytes(&self) -> &'a [u8] {
        &self.file[self.entry.range.clone()]
    }

    pub fn shaped(self, shape: &[usize]) -> Result<Self> {
        let (name, found) = (self.name, self.shape());
        ensure!(found == shape, Malformed, "tensor {name} has shape {found:?}, and the configuration needs {shape:?}");
        Ok(self)
    }

    pub fn floats(&self) -> Result<Floats<'a>> {
        let kind = match self.dtype() {
            Dtype::BF16 => FloatType::Bf16,
            Dtype::F16 => FloatType::F16,
            Dtype::F32 => FloatType::F32,
            _ => return Err(self.wrong_type()),
        };
        Ok(Floats { kind, bytes: self.bytes() })
    }

    pub fn words(&self) -> Result<&'a [u8]> {
        if self.dtype() == Dtype::I32 { Ok(self.bytes()) } else { Err(self.wrong_type()) }
    }

    fn wrong_type(&self) -> Error {
        Error::Unsupported(format!("tensor {} has type {}, which is not supported there", self.name, self.dtype()))
    }

    /// Stops counting the tensor's file pages against this process.
    pub fn release(&self) {
        self.file.release(self.entry.range.clone());
    }
}
