//! What shapes a model's prompts and defaults, but not its pages: the text files and the generation settings.
//!
//! With the weights, they make a version of the model.

use std::sync::{Arc, Weak};

use anyhow::Context;
use baton_protocol::ModelInfo;
use baton_request::ModelText;
use baton_text::TextFiles;
use parking_lot::Mutex;

use super::link::{WorkerDescription, WorkerLink};

/// On every router, this is equal for workers whose requests are prepared alike.
pub type SettingsKey = [u8; 32];

const ID_DIGITS: usize = 12;

pub fn settings_key(text_digest: &str, generation_settings: &[u8]) -> SettingsKey {
    blake3::hash(&[text_digest.as_bytes(), generation_settings].concat()).into()
}

/// Records in etcd hold these ids, so how they are made must not change.
pub fn version_id(weights_digest: &str, settings: &SettingsKey) -> String {
    blake3::hash(&[&settings[..], weights_digest.as_bytes()].concat()).to_hex()[..ID_DIGITS].to_owned()
}

pub struct ModelSettings {
    pub key: SettingsKey,
    pub model: ModelInfo,
    pub text: Arc<ModelText>,
}

/// Remembers the text files that are in use, so that each set of them is fetched and parsed once.
#[derive(Default)]
pub struct SettingsLoader {
    texts: Mutex<Vec<(SettingsKey, Weak<ModelText>)>>,
    /// Workers that join together wait here for the first one's files.
    loading: tokio::sync::Mutex<()>,
}

impl SettingsLoader {
    pub async fn load(&self, worker: &WorkerDescription, link: &dyn WorkerLink) -> anyhow::Result<Arc<ModelSettings>> {
        let WorkerDescription { info, generation_settings } = worker;
        let fetched = if info.text_digest.is_empty() { Some(fetch(link).await?) } else { None };
        let digest = fetched.as_ref().map_or_else(|| info.text_digest.clone(), |files| files.digest());
        let key = settings_key(&digest, generation_settings);
        let text = match self.find(key) {
            Some(text) => text,
            None => self.parse(key, fetched, link).await?,
        };
        Ok(Arc::new(ModelSettings { key, model: info.model.clone(), text }))
    }

    async fn parse(
        &self,
        key: SettingsKey,
        fetched: Option<TextFiles>,
        link: &dyn WorkerLink,
    ) -> anyhow::Result<Arc<ModelText>> {
        let _loading = self.loading.lock().await;
        if let Some(text) = self.find(key) {
            return Ok(text);
        }
        let files = match fetched {
            Some(files) => files,
            None => fetch(link).await?,
        };
        let text = Arc::new(tokio::task::spawn_blocking(move || ModelText::new(files)).await??);
        let mut texts = self.texts.lock();
        texts.retain(|(_, text)| text.strong_count() > 0);
        texts.push((key, Arc::downgrade(&text)));
        Ok(text)
    }

    fn find(&self, key: SettingsKey) -> Option<Arc<ModelText>> {
        self.texts.lock().iter().filter(|(known, _)| *known == key).find_map(|(_, text)| text.upgrade())
    }
}

async fn fetch(link: &dyn WorkerLink) -> anyhow::Result<TextFiles> {
    link.text_files().await.context("cannot fetch its text files")
}
