//! The one name that a page has on every worker and in every tier.

use std::fmt;

use blake3::Hasher;

/// A hash of everything that decides a full page's contents.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PageName(pub [u8; 32]);

/// What a sequence's pages depend on besides its tokens and media.
#[derive(Clone, Copy, Debug, Default)]
pub struct Namespace<'a> {
    pub weights: &'a str,
    pub kv_type: &'a str,
    pub arithmetic: &'a str,
    /// The digest of the adapter's contents, which is empty if there is no adapter.
    pub adapter: &'a [u8],
    pub salt: &'a str,
}

/// What a prompt can hold besides text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MediaKind {
    #[default]
    Image,
    Video,
    Audio,
}

impl MediaKind {
    /// The names of pages are hashed from these, so they must never change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Video => "video",
            Self::Audio => "audio",
        }
    }
}

/// A media item, and the positions that its placeholder tokens take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MediaSpan {
    pub start: usize,
    pub length: usize,
    pub digest: [u8; 32],
}

impl MediaSpan {
    pub fn new(start: usize, length: usize, contents: &[u8]) -> Self {
        Self { start, length, digest: blake3::hash(contents).into() }
    }

    /// Adds the image's columns and rows of tokens, which decide the positions of all later tokens too.
    pub fn with_grid(self, (columns, rows): (u32, u32)) -> Self {
        let mut hasher = Hasher::new_derive_key("baton image grid v1");
        hasher.update(&self.digest).update(&columns.to_le_bytes()).update(&rows.to_le_bytes());
        Self { digest: hasher.finalize().into(), ..self }
    }

    /// Adds how the contents are read, and where they lie in their video's time. That leaves an image as it is.
    pub fn with_kind(self, kind: MediaKind, time: Option<u32>) -> Self {
        if (kind, time) == (MediaKind::Image, None) {
            return self;
        }
        let mut hasher = Hasher::new_derive_key("baton media kind v1");
        hasher.update(&self.digest).update(kind.name().as_bytes());
        if let Some(time) = time {
            hasher.update(&time.to_le_bytes());
        }
        Self { digest: hasher.finalize().into(), ..self }
    }
}

/// The tag that is hashed before each input. Stored entries are found by name, so these values must never change.
#[derive(Clone, Copy)]
enum HashedField {
    Weights = 1,
    KvType = 2,
    Arithmetic = 3,
    Adapter = 4,
    Salt = 5,
    Parent = 6,
    Tokens = 7,
    Media = 8,
}

fn absorb(hasher: &mut Hasher, field: HashedField, bytes: &[u8]) {
    hasher.update(&[field as u8]).update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
}

impl Namespace<'_> {
    /// The parent of a sequence's first page.
    pub fn root(&self) -> PageName {
        let mut hasher = Hasher::new_derive_key("baton page name v1");
        absorb(&mut hasher, HashedField::Weights, self.weights.as_bytes());
        absorb(&mut hasher, HashedField::KvType, self.kv_type.as_bytes());
        absorb(&mut hasher, HashedField::Arithmetic, self.arithmetic.as_bytes());
        absorb(&mut hasher, HashedField::Adapter, self.adapter);
        absorb(&mut hasher, HashedField::Salt, self.salt.as_bytes());
        PageName(hasher.finalize().into())
    }
}

impl PageName {
    /// The name of the page that follows this one and holds `tokens` from position `start`.
    pub fn child(&self, start: usize, tokens: &[u32], media: &[MediaSpan]) -> Self {
        let mut hasher = Hasher::new();
        absorb(&mut hasher, HashedField::Parent, &self.0);
        let token_bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        absorb(&mut hasher, HashedField::Tokens, &token_bytes);
        // Later pages inherit a media item through their parent.
        for span in media.iter().filter(|span| (start..start + tokens.len()).contains(&span.start)) {
            let (start, length) = ((span.start as u64).to_le_bytes(), (span.length as u64).to_le_bytes());
            absorb(&mut hasher, HashedField::Media, &[&start[..], &length, &span.digest].concat());
        }
        Self(hasher.finalize().into())
    }

    /// Taking `self` as the root, the names of the full pages of `tokens`.
    pub fn chain(&self, tokens: &[u32], page_tokens: usize, media: &[MediaSpan]) -> Vec<Self> {
        let mut parent = *self;
        let pages = tokens.chunks_exact(page_tokens).enumerate();
        pages
            .map(|(index, page)| {
                parent = parent.child(index * page_tokens, page, media);
                parent
            })
            .collect()
    }

    /// A short form for routing, where a collision costs only time.
    pub fn short(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.0[index]))
    }
}

impl fmt::Display for PageName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&blake3::Hash::from_bytes(self.0).to_hex())
    }
}

impl fmt::Debug for PageName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "PageName({:016x})", self.short())
    }
}
