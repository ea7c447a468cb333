//! What differs when a worker is a foreign engine: a server of vLLM or SGLang that a router drives.

/// A handoff needs two workers of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum WorkerKind {
    #[default]
    Baton,
    Vllm,
    Sglang,
}

impl WorkerKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Baton => "Baton",
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
        }
    }
}

/// The parts of a job that a foreign engine takes in another form than Baton's workers do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ForeignTerms {
    /// The caller chose the seed. One that the router drew is not passed on, since seeds slow these engines down.
    pub has_seed: bool,
    pub grammar: Option<ForeignGrammar>,
}

/// A constraint as the request gave it. The engine compiles it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ForeignGrammar {
    JsonSchema(String),
    Regex(String),
    Ebnf(String),
    StructuralTag(String),
}
