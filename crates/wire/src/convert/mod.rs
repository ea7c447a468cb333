//! Turns the messages of `baton-protocol` into protobuf and back. Only this module knows both forms.

mod admin;
mod event;
mod model;
mod order;
mod report;
mod training;
mod weights;
mod worker;

pub use order::room_id;

fn all<From, To: std::convert::From<From>>(items: Vec<From>) -> Vec<To> {
    items.into_iter().map(To::from).collect()
}
