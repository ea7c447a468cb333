//! The pieces of JSON parsing that the request's own types need. The dialects build on them.

mod alternatives;
mod lenient;
mod one_or_many;
mod shape;

pub use alternatives::Alternatives;
pub use lenient::{Lenient, whole_number};
pub use one_or_many::OneOrMany;
pub use shape::{JsonShape, json_text};
