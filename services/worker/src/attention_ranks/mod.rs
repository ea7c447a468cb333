//! `--dp-attention`: each rank is a process that runs a whole worker, and the process that started them only leads.

mod leader;
mod probes;
mod rank;

pub use leader::lead;
pub use rank::run_attention_rank;
