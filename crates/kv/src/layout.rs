//! Where the bytes of a page lie: `[page][layer][kv head][K, V][tile]`.

use std::ops::Range;
use std::str::FromStr;

/// A page's index in a [`KvMemory`](crate::KvMemory).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct PageId(pub u32);

impl PageId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum KvType {
    #[default]
    Bf16,
    /// An element takes one byte. Each token's key has one more byte for its scale, and so has its value.
    Fp8,
}

impl KvType {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
        }
    }
}

impl FromStr for KvType {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        [Self::Bf16, Self::Fp8].into_iter().find(|it| it.name() == name).ok_or("expected bf16 or fp8")
    }
}

/// The shape of one page. The kernels choose the order of the bytes inside a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PageLayout {
    pub page_tokens: usize,
    /// The slots of a page, each of which holds one layer of the page's cache group.
    pub layers: usize,
    pub kv_heads: usize,
    pub key_dim: usize,
    /// This is 0 for MLA, whose one plane serves as both keys and values.
    pub value_dim: usize,
    pub kv_type: KvType,
}

impl PageLayout {
    pub fn key_tile_bytes(&self) -> usize {
        self.page_tokens * self.key_dim * self.kv_type.bytes()
    }

    /// The size of one head's key tile and value tile together.
    pub fn tiles_bytes(&self) -> usize {
        self.page_tokens * (self.key_dim + self.value_dim) * self.kv_type.bytes()
    }

    /// The size of one head of one layer: its key tile, its value tile, and then the scales of each, if they have any.
    pub fn head_bytes(&self) -> usize {
        let scaled_tiles = if self.kv_type == KvType::Fp8 { 1 + usize::from(self.value_dim > 0) } else { 0 };
        self.tiles_bytes() + scaled_tiles * self.page_tokens
    }

    pub fn layer_bytes(&self) -> usize {
        self.kv_heads * self.head_bytes()
    }

    pub fn page_bytes(&self) -> usize {
        self.layers * self.layer_bytes()
    }

    /// Where one head of one layer lies within its page.
    pub fn head_range(&self, layer: usize, head: usize) -> Range<usize> {
        let start = layer * self.layer_bytes() + head * self.head_bytes();
        start..start + self.head_bytes()
    }

    /// Splits a back end's layer number, which counts through the attention groups, into its group and its slot.
    pub fn locate(&self, layer: usize) -> (usize, usize) {
        (layer / self.layers, layer % self.layers)
    }

    pub fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens)
    }
}
