//! The blocks that all families are built from.
//!
//! Each block cuts its own slice of the weights. Every projection is split by outputs and its results are gathered, so
//! no sum crosses ranks and the bits do not depend on their number.

mod attention;
mod experts;
mod latent;
mod layer;
mod mlp;
mod pass;
mod peers;
mod rotary;
mod tower;
mod vocabulary;

pub use layer::Layer;
pub use pass::{Join, Pass};
pub use peers::Peers;
pub use rotary::RotaryTable;
pub use tower::VisionTower;
pub use vocabulary::{Embedding, Head};
