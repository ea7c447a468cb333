//! Makes a request of queries and documents, for the routes that score and rerank.

use std::sync::Arc;

use baton_request::{ApiError, OutputsWanted, PooledOutput, Prompt, Request, check_batch, limits, require};

use crate::caller::Caller;
use crate::json::{JsonDocument, refuse_fields};
use crate::openai::options::ReplyOptions;
use crate::openai::pooled::read_pooled;

refuse_fields!(UnsupportedPairs: chat_template_kwargs, instruct, instruction, max_chunks_per_doc, rank_fields);

/// The texts of a request, each list with the name of its field.
pub struct TextPairs {
    /// There is one for all documents, or one for each.
    pub queries: (&'static str, Vec<String>),
    pub documents: (&'static str, Vec<String>),
}

/// Remembers what a request called its queries and its documents.
#[derive(Clone, Copy)]
pub struct PairNames([&'static str; 2]);

impl PairNames {
    pub fn spell(self, field: &str) -> String {
        match field {
            "query" => self.0[0],
            "prompt" => self.0[1],
            field => field,
        }
        .to_owned()
    }
}

impl TextPairs {
    /// With `keeps_documents`, the answer has each document's text.
    pub fn into_request(
        self,
        document: JsonDocument,
        caller: &Caller,
        id_prefix: &str,
        keeps_documents: bool,
    ) -> Result<(Request, ReplyOptions, PairNames), ApiError> {
        document.read::<UnsupportedPairs>()?;
        let Self { queries: (query_field, queries), documents: (document_field, documents) } = self;
        let (count, most_bytes) = (documents.len(), limits::COPIED_BYTES);
        check_batch(count).map_err(|error| error.at(document_field))?;
        require!([1, count].contains(&queries.len()), query_field, "must be one text, or one for each of {count}");
        let queries: Vec<Arc<str>> = queries.into_iter().map(Arc::from).collect();
        let bytes: usize = queries.iter().cycle().take(count).map(|query| query.len()).sum();
        require!(bytes <= most_bytes, query_field, "its copies for all documents would be over {most_bytes} bytes");

        let pairs = queries.iter().cycle().zip(documents).map(|(query, text)| Prompt::Pair(query.clone(), text));
        let pooled = Some(PooledOutput::Score);
        let outputs = OutputsWanted { pooled, prompt: keeps_documents, ..OutputsWanted::default() };
        let (request, options) = read_pooled(document, caller, id_prefix, pairs.collect(), outputs)?;
        Ok((request, options, PairNames([query_field, document_field])))
    }
}
