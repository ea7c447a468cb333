//! The ways in which the drill goes from one version of the weights to the other, and what each may do to an answer.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use baton_tests::{Ask, Reply, prompt};
use rand::RngExt;
use rand::rngs::StdRng;
use reqwest::Method;
use serde_json::json;

use super::scene::Scene;

/// These are the versions' labels, and the names of their folders.
pub const VERSIONS: [&str; 2] = ["first", "second"];

/// All but the first are updates in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightsChange {
    Rolling,
    Unpaused,
    Abort,
    Wait,
    Retract,
    Keep,
}

pub const CHANGES: [WeightsChange; 6] = {
    use WeightsChange::*;
    [Rolling, Unpaused, Abort, Wait, Retract, Keep]
};

#[derive(Default)]
pub struct ChangeHistory {
    begun: RefCell<Vec<WeightsChange>>,
    finished: Cell<usize>,
}

/// What happened while one request was open.
pub struct ChangesMet {
    /// The version from the last change that was over when the request was sent.
    pub version_before: usize,
    pub changes: Vec<WeightsChange>,
}

impl ChangeHistory {
    /// Gives a mark for [`since`](Self::since).
    pub fn now(&self) -> usize {
        self.finished.get()
    }

    pub fn since(&self, mark: usize) -> ChangesMet {
        ChangesMet { version_before: mark % VERSIONS.len(), changes: self.begun.borrow()[mark..].to_vec() }
    }

    pub async fn make(&self, change: WeightsChange, scene: &mut Scene<'_>, random: &mut StdRng) {
        let (version, first) = ((self.now() + 1) % VERSIONS.len(), random.random_range(0..2));
        let (name, one, other) = (VERSIONS[version], scene.routers[first], scene.routers[1 - first]);
        println!("{change:?}: to the {name} weights");
        self.begun.borrow_mut().push(change);
        let began = Instant::now();

        let update = json!({"model_path": name, "weight_version": name});
        let paused_update = async |pause: &str, mode: &str| {
            one.post(pause, &json!({"mode": mode})).await.ok();
            other.post("/update_weights_from_disk", &update).await.ok();
            one.post("/resume", &json!({})).await.ok();
        };
        match change {
            WeightsChange::Rolling => {
                // The new workers could otherwise count as late ones, and take the last update.
                Reply::read(one.request(Method::DELETE, "/v1/cluster/update").send().await.unwrap()).await.ok();
                scene.roll(version, random).await;
            }
            WeightsChange::Unpaused => _ = one.post("/update_weights_from_disk", &update).await.ok(),
            WeightsChange::Abort => paused_update("/pause_generation", "abort").await,
            WeightsChange::Wait => paused_update("/pause?mode=wait", "wait").await,
            WeightsChange::Retract => paused_update("/pause_generation", "retract").await,
            WeightsChange::Keep => paused_update("/pause_generation", "in_place").await,
        }
        self.finished.set(self.now() + 1);

        for router in [other, one] {
            let answer = router.generate(&Ask::new(prompt(0, 20)).tokens(1)).await;
            assert_eq!(answer.choices[0].spans[0].version, name, "a router still serves the weights from before");
        }
        println!("  after {} ms", began.elapsed().as_millis());
    }
}
