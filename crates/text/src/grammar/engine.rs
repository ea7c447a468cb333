//! Compiles grammars for one model's vocabulary.

use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;

use super::refusal::{check_size, invalid};
use super::translate::translate;
use super::trial::Trial;
use super::{GrammarSpec, Matcher, TriedGrammar, tokens};
use crate::{Error, Result, TextFiles, Tokenizer};

/// llguidance recurses once for each rule in a chain, and the size limit allows tens of thousands. Only the pages
/// that are touched cost memory.
const COMPILER_STACK_BYTES: usize = 512 << 20;

fn on_compiler_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(COMPILER_STACK_BYTES);
        thread.spawn_scoped(scope, work).map_err(invalid)?.join().map_err(|_| invalid("the compiler failed on it"))?
    })
}

/// An engine is cheap to make and to clone. Its tables are built on first use, which takes a few hundred milliseconds.
#[derive(Clone)]
pub struct GrammarEngine {
    files: TextFiles,
    vocab_size: usize,
    eos_ids: Vec<u32>,
    factory: Arc<OnceLock<Result<ParserFactory>>>,
}

impl GrammarEngine {
    /// `vocab_size` is the model's, which may exceed the tokenizer's. Without a tokenizer every grammar is refused.
    pub fn new(files: &TextFiles, vocab_size: usize, eos_ids: &[u32]) -> Result<Self> {
        if let Some(id) = eos_ids.iter().find(|&&id| id as usize >= vocab_size) {
            return Err(Error::file("config.json", format!("eos_token_id {id} is not below vocab_size {vocab_size}")));
        }
        Ok(Self { files: files.clone(), vocab_size, eos_ids: eos_ids.to_vec(), factory: Arc::default() })
    }

    /// Checks a grammar and serializes it for [`matcher`](Self::matcher). This blocks.
    pub fn compile(&self, spec: &GrammarSpec) -> Result<String> {
        let compiled = self.translate(spec)?;
        // Some grammars show only now that they match nothing or are too costly.
        self.matcher(&compiled)?.mask()?;
        Ok(compiled)
    }

    /// Like [`compile`](Self::compile), but also refuses a grammar under which a trial answer ends in an error.
    pub fn compile_and_try(&self, spec: &GrammarSpec) -> Result<TriedGrammar> {
        let trial = Trial { vocab_size: self.vocab_size as u32, eos_ids: &self.eos_ids };
        trial.run(self.translate(spec)?, |compiled| self.matcher(compiled))
    }

    fn translate(&self, spec: &GrammarSpec) -> Result<String> {
        let tokenizer = self.tokenizer()?;
        let compiled = on_compiler_stack(|| serde_json::to_string(&translate(spec, &tokenizer)?).map_err(invalid))?;
        check_size(compiled.len())?;
        Ok(compiled)
    }

    /// Builds the matcher for a compiled grammar. This blocks.
    pub fn matcher(&self, compiled: &str) -> Result<Matcher> {
        let grammar: TopLevelGrammar = serde_json::from_str(compiled).map_err(invalid)?;
        let factory = self.factory.get_or_init(|| tokens::factory(self.tokenizer()?, self.vocab_size, &self.eos_ids));
        let factory = factory.as_ref().map_err(Clone::clone)?;
        let parser = on_compiler_stack(|| factory.create_parser(grammar).map_err(invalid))?;
        Ok(Matcher::new(parser, self.vocab_size))
    }

    fn tokenizer(&self) -> Result<Tokenizer> {
        self.files.tokenizer().map_err(|error| invalid(format!("it needs the model's tokenizer ({error})")))
    }
}
