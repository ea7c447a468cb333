//! The msgpack form of a batch of events.
//!
//! Events are written as maps. Earlier releases of both engines wrote arrays, which are read too, so the fields here
//! stand in vLLM's order.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// What one step changed in an engine's cache.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct EventBatch {
    /// Seconds since 1970.
    pub time: f64,
    pub events: Vec<BlockEvent>,
    #[serde(default)]
    pub dp_rank: Option<u32>,
}

impl EventBatch {
    pub fn encode(&self) -> Vec<u8> {
        rmp_serde::to_vec_named(&(self.time, &self.events, self.dp_rank)).expect("plain values always encode")
    }

    pub fn decode(payload: &[u8]) -> Result<Self, String> {
        rmp_serde::from_slice(payload).map_err(|error| format!("a batch of KV events cannot be read: {error}"))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type")]
pub enum BlockEvent {
    BlockStored(StoredBlocks),
    BlockRemoved(RemovedBlocks),
    AllBlocksCleared,
    /// A kind that only a later engine knows.
    Unknown,
}

/// A derived reader would first copy each token id into a value of its own, in case the tag came last. Both engines
/// write it first.
impl<'de> Deserialize<'de> for BlockEvent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EventVisitor)
    }
}

struct EventVisitor;

impl EventVisitor {
    fn read<'de, D: Deserializer<'de>>(tag: &str, fields: D) -> Result<BlockEvent, D::Error> {
        match tag {
            "BlockStored" => StoredBlocks::deserialize(fields).map(BlockEvent::BlockStored),
            "BlockRemoved" => RemovedBlocks::deserialize(fields).map(BlockEvent::BlockRemoved),
            "AllBlocksCleared" => skip(fields).map(|()| BlockEvent::AllBlocksCleared),
            _ => skip(fields).map(|()| BlockEvent::Unknown),
        }
    }
}

impl<'de> Visitor<'de> for EventVisitor {
    type Value = BlockEvent;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an event that starts with its type")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<BlockEvent, A::Error> {
        match fields.next_key::<&str>()? {
            Some("type") => Self::read(fields.next_value()?, MapAccessDeserializer::new(fields)),
            _ => Err(de::Error::custom("an event does not start with its type")),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<BlockEvent, A::Error> {
        let tag = fields.next_element()?.ok_or_else(|| de::Error::invalid_length(0, &self))?;
        Self::read(tag, SeqAccessDeserializer::new(fields))
    }
}

/// A run of full blocks, each the child of the one before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredBlocks {
    pub block_hashes: Vec<BlockHash>,
    pub parent_block_hash: Option<BlockHash>,
    /// `block_size` ids for each block. A sender may break that, so check before slicing.
    pub token_ids: Vec<u32>,
    pub block_size: u32,
    pub lora_id: Option<i64>,
    pub medium: Option<String>,
    pub lora_name: Option<String>,
    /// For each block, what its hash covers beside the tokens: an adapter, an image or a salt.
    pub extra_keys: Option<Vec<Option<Vec<ExtraKey>>>>,
    pub group_idx: Option<u32>,
    pub kv_cache_spec_kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_cache_spec_sliding_window: Option<u32>,
    /// SGLang gives a salt here, and not among the extra keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_salt: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RemovedBlocks {
    pub block_hashes: Vec<BlockHash>,
    pub medium: Option<String>,
    pub group_idx: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ExtraKey {
    Text(String),
    /// Such as an image's hash with its offset. It is written as nil.
    Other(#[serde(deserialize_with = "skip")] ()),
}

fn skip<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    IgnoredAny::deserialize(deserializer).map(drop)
}

/// An engine's own name for a block: the 64 bits of vLLM's unsigned or SGLang's signed number, or the last 8 bytes of
/// a whole digest, from which vLLM makes its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(transparent)]
pub struct BlockHash(pub u64);

impl<'de> Deserialize<'de> for BlockHash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(HashVisitor)
    }
}

struct HashVisitor;

impl Visitor<'_> for HashVisitor {
    type Value = BlockHash;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a 64-bit number, or a digest of at least 8 bytes")
    }

    fn visit_u64<E>(self, hash: u64) -> Result<BlockHash, E> {
        Ok(BlockHash(hash))
    }

    fn visit_i64<E>(self, hash: i64) -> Result<BlockHash, E> {
        Ok(BlockHash(hash.cast_unsigned()))
    }

    fn visit_bytes<E: de::Error>(self, digest: &[u8]) -> Result<BlockHash, E> {
        let last = digest.last_chunk().ok_or_else(|| E::invalid_length(digest.len(), &self))?;
        Ok(BlockHash(u64::from_be_bytes(*last)))
    }
}
