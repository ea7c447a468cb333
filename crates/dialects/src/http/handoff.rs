//! The fields by which the gateways of vLLM and SGLang split a request. Every generating route reads them alike.

use std::net::Ipv6Addr;
use std::sync::Once;

use baton_request::{ApiError, Delivery, HandoffAsked, HandoffTicket, OneOrMany, require};
use serde::{Deserialize, Serialize};

use crate::json::JsonDocument;

pub const TICKET_FIELD: &str = "kv_transfer_params";
/// Marks the tickets that Baton has issued.
const ENGINE_ID: &str = "baton";
/// SGLang's gateways leave the port out if they were not told one, and mean this.
const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;
const LONGEST_NAME: usize = 255;

/// A gateway gives a batch one room for each prompt. The first stands for them all.
#[derive(Deserialize)]
struct HandoffFields {
    kv_transfer_params: Option<TransferParams>,
    bootstrap_host: Option<OneOrMany<String>>,
    bootstrap_port: Option<OneOrMany<Option<u16>>>,
    bootstrap_room: Option<OneOrMany<i128>>,
}

#[derive(Deserialize, Serialize)]
pub struct TransferParams {
    do_remote_decode: Option<bool>,
    do_remote_prefill: Option<bool>,
    remote_engine_id: Option<String>,
    remote_request_id: Option<String>,
    remote_host: Option<String>,
    remote_port: Option<u16>,
}

impl From<&HandoffTicket> for TransferParams {
    fn from(ticket: &HandoffTicket) -> Self {
        Self {
            do_remote_decode: Some(false),
            do_remote_prefill: Some(true),
            remote_engine_id: Some(ENGINE_ID.into()),
            remote_request_id: Some(ticket.name.clone()),
            remote_host: Some(ticket.host.clone()),
            remote_port: Some(ticket.port),
        }
    }
}

/// Unless handoffs are `accepted`, even malformed fields are ignored.
pub fn read_handoff(
    document: JsonDocument,
    delivery: Delivery,
    accepted: bool,
) -> Result<Option<HandoffAsked>, ApiError> {
    // Most requests have none of the fields, and are spared another pass of the parser.
    if !document.mentions(TICKET_FIELD) && !document.mentions("bootstrap_") {
        return Ok(None);
    }
    let asked = document.read().and_then(|fields| interpret(fields, delivery));
    if accepted {
        return asked;
    }
    static WARNING: Once = Once::new();
    if !matches!(asked, Ok(None)) {
        WARNING.call_once(|| {
            tracing::warn!(
                "ignoring kv_transfer_params and bootstrap_* in requests, so both legs compute the prompt; \
                 to hand KV over, pass --accept-handoffs"
            );
        });
    }
    Ok(None)
}

fn interpret(fields: HandoffFields, delivery: Delivery) -> Result<Option<HandoffAsked>, ApiError> {
    let transfer = fields.kv_transfer_params.map(|params| transfer(params, delivery)).transpose()?.flatten();
    let (host, port) = (first(fields.bootstrap_host), first(fields.bootstrap_port).flatten());
    let Some(room) = first(fields.bootstrap_room) else {
        require!(host.is_none(), "bootstrap_room", "is required with bootstrap_host");
        return Ok(transfer);
    };
    require!(transfer.is_none(), "bootstrap_room", "cannot be combined with {TICKET_FIELD}");
    let (host, port) = (checked_host("bootstrap_host", host)?, port.unwrap_or(DEFAULT_BOOTSTRAP_PORT));
    Ok(Some(HandoffAsked::Room(HandoffTicket { host, port, name: room.to_string() })))
}

fn transfer(params: TransferParams, delivery: Delivery) -> Result<Option<HandoffAsked>, ApiError> {
    if params.do_remote_decode == Some(true) {
        require!(params.do_remote_prefill != Some(true), TICKET_FIELD, "asks for both legs at once");
        require!(delivery == Delivery::Whole, "stream", "must be false in a prefill leg: a stream carries no ticket");
        return Ok(Some(HandoffAsked::Issue));
    }
    if params.do_remote_prefill != Some(true) {
        return Ok(None);
    }
    let name = params.remote_request_id.filter(|name| name.len() <= LONGEST_NAME);
    let (Some(ENGINE_ID), Some(name), Some(port)) = (params.remote_engine_id.as_deref(), name, params.remote_port)
    else {
        return Err(ApiError::invalid(TICKET_FIELD, "is not a ticket of Baton's; both legs must go to Baton"));
    };
    let host = checked_host("kv_transfer_params.remote_host", params.remote_host)?;
    Ok(Some(HandoffAsked::Redeem(HandoffTicket { host, port, name })))
}

fn first<T>(values: Option<OneOrMany<T>>) -> Option<T> {
    match values? {
        OneOrMany::One(value) => Some(value),
        OneOrMany::Many(values) => values.into_iter().next(),
    }
}

fn checked_host(field: &str, host: Option<String>) -> Result<String, ApiError> {
    let host = host.as_deref().unwrap_or_default().trim_matches(['[', ']']);
    let is_name = (1..=LONGEST_NAME).contains(&host.len())
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    require!(is_name || host.parse::<Ipv6Addr>().is_ok(), field, "must be a host's name or address");
    Ok(host.to_owned())
}
