//! What a worker says of itself, and whether two components may work together.

use std::str::FromStr;

use baton_kv::CacheGroups;

use crate::foreign::WorkerKind;
use crate::model::ModelInfo;
use crate::report::Role;

/// What does not change while a worker lives.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WorkerInfo {
    /// A worker takes a new id at every start.
    pub id: String,
    /// Other workers reach it here.
    pub address: String,
    pub pid: u32,
    pub device: String,
    pub version: String,
    pub capabilities: Capabilities,
    pub pairing: Pairing,
    /// This names the kernel version, instruction set and quantization. Answers are bit-identical within one value.
    pub arithmetic: String,
    pub model: ModelInfo,
    /// How many tokens its page pool holds in every layer.
    pub kv_tokens: u64,
    pub max_running: u32,
    pub max_waiting: u32,
    /// What its operator should know, such as why it does not use the machine's GPU. This is usually empty.
    pub warning: String,
    /// The digest of its tokenizer and template files. If it is empty, a router fetches the files to find out.
    pub text_digest: String,
    pub group: Option<GroupRank>,
}

/// A worker's place in a group whose ranks each have their own sequences. They step together, and end together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupRank {
    /// A group takes a new id at every start.
    pub id: String,
    pub rank: u32,
    pub ranks: u32,
}

impl WorkerInfo {
    /// The longest sequence that both its context and its page pool hold.
    pub fn max_length(&self) -> u32 {
        let (groups, tokens) = (self.pairing.groups, self.kv_tokens as usize);
        let longest = if groups.is_all_full() { tokens } else { groups.longest(groups.pool_pages(tokens)) };
        longest.min(self.model.max_length as usize) as u32
    }
}

/// What a worker can do. The default is everything, as Baton's own workers can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub kind: WorkerKind,
    /// It runs jobs without a handoff. SGLang's prefill and decode servers do not.
    pub whole_jobs: bool,
    /// It can export to and import from workers of its kind.
    pub transfers: bool,
    /// It takes [`AdminCall`](crate::AdminCall)s.
    pub admin: bool,
    /// It takes [`TrainingCall`](crate::TrainingCall)s.
    pub training: bool,
    /// It obeys a job's bad words and thinking budget. Workers of earlier releases would ignore them.
    pub token_rules: bool,
    /// It gives routed experts, and logprobs in every mode. Workers of earlier releases would give none, and raw ones.
    pub training_outputs: bool,
    /// It knows the kinds of media. Workers of earlier releases would take a video's tiles for images.
    pub video_and_audio: bool,
}

impl Capabilities {
    /// Whether it can fetch a prefix, and be a prefix source.
    pub fn fetches(&self) -> bool {
        self.transfers && self.kind == WorkerKind::Baton
    }
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            kind: WorkerKind::Baton,
            whole_jobs: true,
            transfers: true,
            admin: true,
            training: true,
            token_rules: true,
            training_outputs: true,
            video_and_audio: true,
        }
    }
}

/// Two workers exchange pages only if their protocols overlap and every other field is equal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pairing {
    pub protocol: ProtocolRange,
    /// This digest covers the tensors and all of the configuration that shapes KV.
    pub weights: String,
    pub tokenizer: String,
    pub kv_type: String,
    pub page_tokens: u32,
    pub page_bytes: u64,
    pub groups: CacheGroups,
}

impl Pairing {
    pub fn check(&self, theirs: &Self) -> Result<(), Mismatch> {
        self.protocol.check(theirs.protocol)?;
        Mismatch::check("weights", &self.weights, &theirs.weights)?;
        Mismatch::check("tokenizer", &self.tokenizer, &theirs.tokenizer)?;
        Mismatch::check("kv_type", &self.kv_type, &theirs.kv_type)?;
        Mismatch::check("page_tokens", &self.page_tokens, &theirs.page_tokens)?;
        Mismatch::check("cache_groups", &self.groups, &theirs.groups)?;
        Mismatch::check("page_bytes", &self.page_bytes, &theirs.page_bytes)
    }
}

/// The versions of the worker protocol that a component speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProtocolRange {
    pub oldest: u32,
    pub newest: u32,
}

impl ProtocolRange {
    /// Checks that both sides speak some version.
    pub fn check(self, theirs: Self) -> Result<(), Mismatch> {
        if self.oldest <= theirs.newest && theirs.oldest <= self.newest {
            return Ok(());
        }
        let show = |range: Self| format!("versions {} to {}", range.oldest, range.newest);
        Err(Mismatch { field: "protocol", ours: show(self), theirs: show(theirs) })
    }
}

/// The first field that keeps two components apart.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field} differs: {theirs} instead of {ours}")]
pub struct Mismatch {
    pub field: &'static str,
    pub ours: String,
    pub theirs: String,
}

impl Mismatch {
    fn check<T: PartialEq + ToString>(field: &'static str, ours: &T, theirs: &T) -> Result<(), Self> {
        if ours == theirs { Ok(()) } else { Err(Self { field, ours: ours.to_string(), theirs: theirs.to_string() }) }
    }
}

/// Reads the roles of workers that run jobs, which are those that an admin call may set.
impl FromStr for Role {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let role = [Self::Prefill, Self::Decode, Self::Both].into_iter().find(|role| role.name() == name);
        role.ok_or_else(|| "a role is prefill, decode or both".to_owned())
    }
}
