//! Joins the engines of the command line, of etcd and of Kubernetes into one list.

use std::collections::BTreeSet;

use baton_wire::{Etcd, ModelRecord, ModelRecords, RecordsView};
use futures::stream::{self, BoxStream, StreamExt};
use serde::{Deserialize, Serialize};
use tokio_stream::wrappers::WatchStream;

use crate::address::EngineAddress;
use crate::kubernetes::PodWatch;

#[derive(Clone, Debug, Default)]
pub struct EngineListing {
    /// Each is an [`EngineAddress`], written out.
    pub addresses: BTreeSet<String>,
    /// The sources and records that cannot be read, each with the reason.
    pub troubles: Vec<(String, String)>,
}

/// An engine does not register itself, so whatever starts it writes this under `PREFIX/engines/NAME`.
#[derive(Clone, Serialize, Deserialize)]
struct EngineRecord {
    url: String,
    role: Option<String>,
}

impl ModelRecord for EngineRecord {
    const FOLDER: &'static str = "engines";
    const VERSION: u32 = 1;
}

pub fn listings(
    listed: Vec<EngineAddress>,
    pods: Option<PodWatch>,
    etcd: Option<&Etcd>,
) -> BoxStream<'static, EngineListing> {
    let fixed = EngineListing { addresses: listed.iter().map(ToString::to_string).collect(), troubles: Vec::new() };
    let mut sources = vec![stream::iter([fixed]).boxed()];
    if etcd.is_some() {
        let views = WatchStream::new(ModelRecords::<EngineRecord>::new(etcd).subscribe());
        sources.push(views.map(of_records).boxed());
    }
    if let Some(pods) = pods {
        let listings = WatchStream::new(pods.watch()).map(|found| EngineListing {
            addresses: found.addresses.iter().map(ToString::to_string).collect(),
            troubles: found.outage.into_iter().map(|outage| ("Kubernetes".to_owned(), outage)).collect(),
        });
        sources.push(listings.boxed());
    }
    let mut latest = vec![EngineListing::default(); sources.len()];
    let numbered = sources.into_iter().enumerate().map(|(place, source)| source.map(move |listing| (place, listing)));
    let joined = stream::select_all(numbered).map(move |(place, listing)| {
        latest[place] = listing;
        EngineListing {
            addresses: latest.iter().flat_map(|listing| listing.addresses.clone()).collect(),
            troubles: latest.iter().flat_map(|listing| listing.troubles.clone()).collect(),
        }
    });
    joined.boxed()
}

fn of_records(view: RecordsView<EngineRecord>) -> EngineListing {
    let mut listing = EngineListing::default();
    for (name, entry) in view.records {
        let EngineRecord { url, role } = entry.record;
        match format!("{}={url}", role.as_deref().unwrap_or("both")).parse::<EngineAddress>() {
            Ok(address) => listing.addresses.extend([address.to_string()]),
            Err(reason) => listing.troubles.push((format!("etcd's engines/{name}"), reason)),
        }
    }
    listing
}
