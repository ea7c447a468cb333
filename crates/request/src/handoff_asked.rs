//! What a gateway of vLLM or SGLang asks of one leg of a request that it has split.

/// Where a prefill leg's prompts can be claimed. A client may have written any of it.
#[derive(Clone, Debug)]
pub struct HandoffTicket {
    /// An IPv6 host has no brackets.
    pub host: String,
    pub port: u16,
    pub name: String,
}

#[derive(Clone, Debug)]
pub enum HandoffAsked {
    /// vLLM's prefill leg, whose reply carries a new ticket.
    Issue,
    /// vLLM's decode leg.
    Redeem(HandoffTicket),
    /// Either of SGLang's legs. They are alike, and the router that the ticket names runs the prefill leg.
    Room(HandoffTicket),
}

impl HandoffAsked {
    /// The request field that errors are blamed on.
    pub fn field(&self) -> &'static str {
        if matches!(self, Self::Room(_)) { "bootstrap_room" } else { "kv_transfer_params" }
    }
}
