//! What a request holds on its way through the router.

pub mod memory;
mod model;
pub mod quota;
mod submit_options;

pub use memory::{Charge, Shortage};
pub use model::ModelText;
pub use quota::QuotaReservation;
pub use submit_options::SubmitOptions;
