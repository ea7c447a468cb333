//! Parses answers as a checkpoint's `response_template` describes them: as regions, each between two anchors and each
//! for one field of the message.

mod anchor;
mod arguments;
mod content;
mod regions;
mod template;

pub(super) use self::anchor::from_python;
pub(super) use self::regions::RegionParser;
pub use self::template::{ResponseStart, ResponseTemplate};
