//! What shapes a model's prompts and defaults, but not its pages: the text files and the generation settings.
//!
//! Workers of different editions still pair, so an edition can change one worker at a time.

use std::sync::{Arc, Weak};

use anyhow::{Context, ensure};
use baton_text::TextFiles;
use baton_wire::Link;
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::internal::{Model, TextFilesRequest, WorkerInfo};
use parking_lot::Mutex;
use prost::Message;

use super::ModelText;
use super::session::call;

const MAX_TEXT_BYTES: usize = 256 << 20;

/// Equal on every router for workers whose requests are prepared alike.
pub type EditionKey = [u8; 32];

pub struct Edition {
    pub key: EditionKey,
    pub model: baton_protocol::ModelInfo,
    pub text: Arc<ModelText>,
}

/// The text of each edition in use, so that it is fetched and parsed once.
#[derive(Default)]
pub(super) struct Editions {
    texts: Mutex<Vec<(EditionKey, Weak<ModelText>)>>,
    building: tokio::sync::Mutex<()>,
}

impl Editions {
    pub async fn of(&self, card: &WorkerInfo, client: &mut WorkerClient<Link>) -> anyhow::Result<Arc<Edition>> {
        let model = card.model.clone().context("its card has no model")?;
        let fetched = if card.text_digest.is_empty() { Some(fetch_text_files(client).await?) } else { None };
        let digest = fetched.as_ref().map_or_else(|| card.text_digest.clone(), |files| files.digest());
        // Where a worker keeps the model, what else it calls it and how much of the context it allows is its own affair.
        let settings = Model { source: String::new(), aliases: Vec::new(), max_length: 0, ..model.clone() };
        let key = blake3::hash(&[digest.into_bytes(), settings.encode_to_vec()].concat()).into();
        let model = model.into();
        if let Some(text) = self.find(key) {
            return Ok(Arc::new(Edition { key, model, text }));
        }
        let _building = self.building.lock().await;
        if let Some(text) = self.find(key) {
            return Ok(Arc::new(Edition { key, model, text }));
        }
        let files = match fetched {
            Some(files) => files,
            None => fetch_text_files(client).await?,
        };
        let text = Arc::new(tokio::task::spawn_blocking(move || ModelText::new(files)).await??);
        let mut texts = self.texts.lock();
        texts.retain(|(_, text)| text.strong_count() > 0);
        texts.push((key, Arc::downgrade(&text)));
        Ok(Arc::new(Edition { key, model, text }))
    }

    fn find(&self, key: EditionKey) -> Option<Arc<ModelText>> {
        self.texts.lock().iter().filter(|(known, _)| *known == key).find_map(|(_, text)| text.upgrade())
    }
}

async fn fetch_text_files(client: &mut WorkerClient<Link>) -> anyhow::Result<TextFiles> {
    let fetch = async {
        let mut stream = call(client.text_files(TextFilesRequest {})).await?.into_inner();
        let (mut pieces, mut bytes) = (Vec::new(), 0);
        while let Some(piece) = call(stream.message()).await? {
            bytes += piece.name.len() + piece.data.len() + 1;
            ensure!(bytes <= MAX_TEXT_BYTES, "they are larger than {MAX_TEXT_BYTES} bytes");
            pieces.push((piece.name, piece.data));
        }
        anyhow::Ok(TextFiles::from_pieces(pieces))
    };
    fetch.await.context("cannot fetch its text files")
}
