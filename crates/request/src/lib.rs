//! The one request that every API translates to, and its way to the cluster and back.
//!
//! Start at [`RequestService::dispatch`]. It validates a [`Request`] into a job for each prompt, reserves quota and
//! memory, and submits the jobs through [`ClusterApi`]. The [`Answer`] that it returns turns the jobs' tokens into one
//! ordered stream of text, reasoning and tool calls for each choice.
//!
//! Errors from this crate name fields as OpenAI's completions do. A dialect respells those that it calls otherwise.

mod affinity;
mod allowance;
mod allowed_models;
mod answer;
mod args;
mod batch;
mod cluster;
mod conversation;
mod conversion;
mod dispatch;
mod error;
mod fair_semaphore;
mod handoff;
mod handoff_asked;
mod heavy_work;
mod identity;
mod json;
pub mod limits;
mod media_source;
mod memory;
mod model;
mod prepare;
mod quota;
mod request;
mod sampling;
mod sandbox;
mod submit_options;
mod unsubmitted;

pub use affinity::{request_affinity, session_affinity};
pub use allowed_models::AllowedModels;
pub use answer::{
    Answer, AnswerChoice, ChoiceOutput, ChoiceUpdate, FinishCause, PromptAnswer, VersionSpan, label_scores, pair_scores,
};
pub use args::RequestArgs;
pub use cluster::{AbortTarget, AdapterFilter, ClusterApi, JobStream, Rejection};
pub use conversation::{Conversation, ReasoningText, ToolChoice};
pub use conversion::{Conversion, Detokenizer};
pub use dispatch::RequestService;
pub use error::{ApiError, ErrorKind, MAX_REASON_BYTES};
pub use handoff::{HandoffApi, HandoffLeg, PendingTicket, PromptImport};
pub use handoff_asked::{HandoffAsked, HandoffTicket};
pub use heavy_work::HeavyWork;
pub use identity::{Access, Identity, PROBE_NAME};
pub use json::{Alternatives, JsonShape, Lenient, OneOrMany, json_text, whole_number};
pub use media_source::{MediaSource, VideoSource, check_media};
pub use memory::{Charge, MemoryBudget, Shortage, SpentBytes, paid_bytes};
pub use model::{ModelText, ResolvedModel};
pub use quota::{Quota, QuotaLimits, QuotaReservation, whole_seconds};
pub use request::{
    Delivery, ExpertsWanted, GenerationSettings, OutputsWanted, PooledOutput, Prompt, Request, RequestItem,
    RequestedGrammar, TextWanted, check_batch, join_salts,
};
pub use sampling::SamplingOptions;
pub use sandbox::{CHILD_COMMAND, SandboxArgs, ffmpeg_version, run_child};
pub use submit_options::SubmitOptions;
pub use unsubmitted::UnsubmittedPrompts;
