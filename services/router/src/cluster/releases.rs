//! Where the routers keep each model's [`Release`].

use std::sync::Arc;

use baton_routing::Release;
use baton_wire::{ModelRecord, ModelRecords};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StoredRelease(pub Arc<Release>);

impl ModelRecord for StoredRelease {
    const FOLDER: &'static str = "releases";
    const VERSION: u32 = 1;
}

pub type Releases = ModelRecords<StoredRelease>;
