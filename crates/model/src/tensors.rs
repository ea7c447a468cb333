//! Finds, checks and hashes the tensors in a folder's safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use baton_kernels::{FileVersion, FloatType, Floats, MappedFile};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use xxhash_rust::xxh3::xxh3_128;

use crate::config::ConfigFields;
use crate::ensure;
use crate::{Error, Result};

/// Contents are hashed, and their pages dropped, in pieces of this size.
const HASHED_PIECE: usize = 4 << 20;
const PIECES_WORTH_A_THREAD: usize = 2;

#[derive(Debug, Default)]
pub struct Tensors {
    files: Vec<MappedFile>,
    paths: Vec<PathBuf>,
    entries: BTreeMap<String, TensorEntry>,
}

#[derive(Debug)]
struct TensorEntry {
    file: usize,
    range: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
    /// Each piece of the contents has a hash.
    hashes: OnceLock<Vec<u128>>,
    /// If this is set, hashing also looks for floats that are not finite, while they are in the cache.
    checked_as: Option<FloatType>,
    is_damaged: AtomicBool,
}

#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub name: &'a str,
    file: &'a MappedFile,
    entry: &'a TensorEntry,
    /// These two are the entry's, unless this is a part or a rearranged copy of it.
    shape: &'a [usize],
    bytes: &'a [u8],
}

impl Tensors {
    /// Opens `{stem}.safetensors`, or the shards that `{stem}.safetensors.index.json` lists, or else the files of
    /// a checkpoint that is [cut into slices](Self::slice_of_file).
    pub fn open(folder: &Path, stem: &str) -> Result<Self> {
        let (single, index_name) = (format!("{stem}.safetensors"), format!("{stem}.safetensors.index.json"));
        let names: BTreeSet<String> = if folder.join(&single).exists() {
            [single].into()
        } else if let Some(index) = ConfigFields::read_optional(folder, &index_name)? {
            index.required::<BTreeMap<String, String>>("weight_map")?.into_values().collect()
        } else {
            let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
            let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
            let names: BTreeSet<_> = names.filter(|name| Self::slice_of_file(name).is_some()).collect();
            ensure!(!names.is_empty(), Unsupported, "{} has neither {single} nor {index_name}", folder.display());
            names
        };
        let mut tensors = Self::default();
        for name in names {
            ensure!(!name.contains('/'), Malformed, "{index_name} names {name:?}, which is outside its folder");
            tensors.add_file(&folder.join(&name), Self::slice_of_file(&name).flatten())?;
        }
        Ok(tensors)
    }

    /// Grok is published without an index, in files that end in `-TP-common.safetensors`, or in `-TP-003.safetensors` for
    /// slice 3 of each expert. Returns `None` for any other file, and `Some(None)` for the first kind.
    pub fn slice_of_file(name: &str) -> Option<Option<usize>> {
        match name.strip_suffix(".safetensors").filter(|_| !name.starts_with('.'))?.rsplit_once("-TP-")?.1 {
            "common" => Some(None),
            number => number.parse().ok().map(Some),
        }
    }

    /// Returns the slices of a tensor, in order.
    pub fn slices(&self, name: &str) -> Vec<Tensor<'_>> {
        (0..).map_while(|slice: usize| self.find(&format!("{name}.slice{slice}"))).collect()
    }

    fn add_file(&mut self, path: &Path, slice: Option<usize>) -> Result<()> {
        let file = MappedFile::open(path).map_err(Error::file(path))?;
        let damaged = |problem: &str| Error::Malformed(format!("{} {problem}", path.display()));
        let header = file
            .split_first_chunk()
            .and_then(|(length, rest)| rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?))
            .ok_or_else(|| damaged("is truncated, or is not a safetensors file"))?;
        // The parser trusts text that it has checked once, so it gets a copy, which no other process can change.
        let header = header.to_vec();
        let metadata: Metadata =
            serde_json::from_slice(&header).map_err(|error| damaged(&format!("has a damaged header: {error}")))?;
        let data_start = size_of::<u64>() + header.len();
        let needed = data_start.saturating_add(metadata.data_len());
        if file.len() < needed {
            return Err(damaged(&format!("is truncated: it has {} of {needed} bytes", file.len())));
        }
        for (name, info) in metadata.tensors() {
            let name = match slice {
                Some(slice) if name.contains(".experts.") => format!("{name}.slice{slice}"),
                // Grok 1 repeats all other tensors in each slice.
                Some(1..) if self.entries.contains_key(&name) => continue,
                _ => name,
            };
            if self.entries.contains_key(&name) {
                return Err(damaged(&format!("repeats tensor {name} of another shard")));
            }
            let range = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
            let (file, shape) = (self.files.len(), info.shape.clone());
            let (hashes, checked_as, is_damaged) = Default::default();
            self.entries
                .insert(name, TensorEntry { file, range, dtype: info.dtype, shape, hashes, checked_as, is_damaged });
        }
        self.files.push(file);
        self.paths.push(path.to_owned());
        Ok(())
    }

    /// Replaces the start of the names that begin with `from`.
    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        for (name, entry) in std::mem::take(&mut self.entries) {
            let name = name.strip_prefix(from).map_or_else(|| name.clone(), |rest| format!("{to}{rest}"));
            ensure!(!self.entries.contains_key(&name), Malformed, "tensor {name} is also stored under {from}");
            self.entries.insert(name, entry);
        }
        Ok(())
    }

    /// Has [`check_read`](Self::check_read) refuse floats that are not finite. Call it before anything is hashed.
    pub fn watch_values(&mut self) {
        // Gemma 4's bounds for clipping are infinite where nothing is clipped.
        let is_bound = |name: &str| name.ends_with("_min") || name.ends_with("_max");
        for (_, entry) in self.entries.iter_mut().filter(|(name, _)| !is_bound(name)) {
            entry.checked_as = float_type(entry.dtype);
        }
    }

    /// Refuses what has been read and hashed so far, if a file changed meanwhile or a watched tensor is damaged.
    pub fn check_read(&self) -> Result<()> {
        for (file, path) in self.files.iter().zip(&self.paths) {
            ensure!(file.is_intact(), Malformed, "{} changed or became unreadable while it was read", path.display());
        }
        for (name, entry) in &self.entries {
            ensure!(!entry.is_damaged.load(Ordering::Relaxed), Malformed, "tensor {name} has a NaN or an infinity");
        }
        Ok(())
    }

    fn tensor<'a>(&'a self, (name, entry): (&'a String, &'a TensorEntry)) -> Tensor<'a> {
        let file = &self.files[entry.file];
        Tensor { name, file, entry, shape: &entry.shape, bytes: &file[entry.range.clone()] }
    }

    /// Lists the tensors in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = Tensor<'_>> {
        self.entries.iter().map(|entry| self.tensor(entry))
    }

    pub fn find(&self, name: &str) -> Option<Tensor<'_>> {
        self.entries.get_key_value(name).map(|entry| self.tensor(entry))
    }

    pub fn get(&self, name: &str) -> Result<Tensor<'_>> {
        self.find(name).ok_or_else(|| Error::Malformed(format!("tensor {name} is missing")))
    }

    /// Returns a hash of `settings` and of every tensor's name, type, shape and contents, however they are sharded.
    ///
    /// Contents go through XXH3, which runs at memory speed: it guards against mix-ups, not against forgery.
    pub fn digest(&self, settings: &str) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_derive_key("baton weights v1");
        hasher.update(blake3::hash(settings.as_bytes()).as_bytes());
        for tensor in self.iter() {
            hasher.update(blake3::hash(tensor.name.as_bytes()).as_bytes());
            hasher.update(format!("{}{:?}", tensor.dtype(), tensor.shape()).as_bytes());
            for hash in tensor.hash_and_release() {
                hasher.update(&hash.to_le_bytes());
            }
        }
        self.release();
        hasher.finalize()
    }

    pub fn file_versions(&self) -> Vec<FileVersion> {
        self.files.iter().map(MappedFile::version).collect()
    }

    /// Drops every mapped page, including the neighbours that the kernel mapped along with those that were read.
    pub fn release(&self) {
        for file in &self.files {
            file.release(0..file.len());
        }
    }
}

fn float_type(dtype: Dtype) -> Option<FloatType> {
    match dtype {
        Dtype::BF16 => Some(FloatType::Bf16),
        Dtype::F16 => Some(FloatType::F16),
        Dtype::F32 => Some(FloatType::F32),
        Dtype::F8_E4M3 => Some(FloatType::E4m3),
        Dtype::F8_E8M0 => Some(FloatType::E8m0),
        _ => None,
    }
}

impl<'a> Tensor<'a> {
    pub fn dtype(&self) -> Dtype {
        self.entry.dtype
    }

    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Returns one item along the first axis.
    pub fn item(self, index: usize) -> Self {
        let length = self.bytes.len() / self.shape[0];
        Self { shape: &self.shape[1..], bytes: &self.bytes[index * length..][..length], ..self }
    }

    /// Returns a tensor of the same name and type, with other contents.
    pub fn with_contents(self, shape: &'a [usize], bytes: &'a [u8]) -> Self {
        Self { shape, bytes, ..self }
    }

    pub fn shaped(self, shape: &[usize]) -> Result<Self> {
        let (name, found) = (self.name, self.shape());
        ensure!(found == shape, Malformed, "tensor {name} has shape {found:?}, and the configuration needs {shape:?}");
        Ok(self)
    }

    pub fn floats(&self) -> Result<Floats<'a>> {
        let kind = float_type(self.dtype()).filter(|kind| kind.bytes() > 1).ok_or_else(|| self.wrong_type())?;
        Ok(Floats { kind, bytes: self.bytes() })
    }

    /// Reads the floats that a table may be, which include FP8.
    pub fn table_floats(&self) -> Result<Floats<'a>> {
        if self.dtype() == Dtype::F8_E4M3 { self.scales() } else { self.floats() }
    }

    /// Reads the floats that scales may be. Files older than the E8M0 type keep it as plain bytes.
    pub fn scales(&self) -> Result<Floats<'a>> {
        let kind = if self.dtype() == Dtype::U8 { Some(FloatType::E8m0) } else { float_type(self.dtype()) };
        Ok(Floats { kind: kind.ok_or_else(|| self.wrong_type())?, bytes: self.bytes() })
    }

    pub fn typed(self, dtype: Dtype) -> Result<Self> {
        if self.dtype() == dtype { Ok(self) } else { Err(self.wrong_type()) }
    }

    pub fn words(&self) -> Result<&'a [u8]> {
        Ok(self.typed(Dtype::I32)?.bytes())
    }

    pub fn integers(&self) -> Result<Vec<i64>> {
        Ok(match self.dtype() {
            Dtype::I64 => self.bytes().as_chunks().0.iter().map(|bytes| i64::from_le_bytes(*bytes)).collect(),
            _ => self.words()?.as_chunks().0.iter().map(|bytes| i32::from_le_bytes(*bytes).into()).collect(),
        })
    }

    fn wrong_type(&self) -> Error {
        Error::Unsupported(format!("tensor {} has type {}, which is not supported there", self.name, self.dtype()))
    }

    /// Hashes the contents, unless that was done before, and stops counting their file pages against this process.
    pub fn hash_and_release(&self) -> &'a [u128] {
        let range = &self.entry.range;
        let hash_from = |first: usize, hashes: &mut [u128]| {
            for (hash, start) in hashes.iter_mut().zip(range.clone().step_by(HASHED_PIECE).skip(first)) {
                let piece = start..range.end.min(start + HASHED_PIECE);
                let bytes = &self.file[piece.clone()];
                *hash = xxh3_128(bytes);
                if self.entry.checked_as.is_some_and(|kind| !Floats { kind, bytes }.are_finite()) {
                    self.entry.is_damaged.store(true, Ordering::Relaxed);
                }
                self.file.release(piece);
            }
        };
        let hashes = self.entry.hashes.get_or_init(|| {
            let mut hashes = vec![0; range.len().div_ceil(HASHED_PIECE)];
            if hashes.len() <= PIECES_WORTH_A_THREAD {
                hash_from(0, &mut hashes);
                return hashes;
            }
            let cores = thread::available_parallelism().map_or(1, usize::from);
            let share = hashes.len().div_ceil(cores).max(PIECES_WORTH_A_THREAD);
            thread::scope(|scope| {
                for (index, hashes) in hashes.chunks_mut(share).enumerate() {
                    scope.spawn(move || hash_from(index * share, hashes));
                }
            });
            hashes
        });
        self.file.release(range.clone());
        hashes
    }
}
