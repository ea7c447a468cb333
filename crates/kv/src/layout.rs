//! Where the bytes of a page lie: `[page][layer][kv head][K, V][tile]`.

use std::ops::Range;

/// A page's index in an [`Arena`](crate::Arena) or a device pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct PageId(pub u32);

impl PageId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum KvType {
    Bf16,
}

impl KvType {
    pub fn bytes(self) -> usize {
        2
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
        }
    }
}

/// The shape of one page. The kernels choose the order of the bytes inside a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PageLayout {
    pub page_tokens: usize,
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

    /// The size of one head of one layer, which is its key tile followed by its value tile.
    pub fn head_bytes(&self) -> usize {
        self.page_tokens * (self.key_dim + self.value_dim) * self.kv_type.bytes()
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

    pub fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens)
    }
}
