//! A trainer's calls: updates of the weights in place, pauses, and giving memory back.

mod attention_ranks;
mod faults;
mod pauses;
mod updates;

use std::fs;
use std::path::PathBuf;

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Answer, Ask, Model, Reply, Router, prompt, single_worker_answers};
use serde_json::json;
use tempfile::TempDir;
use tokio::sync::OnceCell;

const UPDATE: &str = "/update_weights_from_disk";
/// The checkpoints of every [`TrainingRun`]. Workers start from the first, which is [`Model::tiny`].
const STEPS: [&str; 3] = ["step-0", "step-1", "step-2"];

/// A `--weights-dir` with the checkpoints of [`STEPS`].
struct TrainingRun(TempDir);

impl TrainingRun {
    fn new() -> Self {
        let run = Self(TempDir::new().unwrap());
        for (step, seed) in STEPS.into_iter().zip(1..) {
            run.save(step, GeneratedLlama::tiny(seed));
        }
        run
    }

    fn save(&self, name: &str, shape: GeneratedLlama) -> PathBuf {
        let folder = self.folder(name);
        fs::create_dir(&folder).unwrap();
        shape.write(&folder).unwrap();
        folder
    }

    fn folder(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn model(&self, step: usize) -> Model {
        Model::at(self.folder(STEPS[step]))
    }

    fn flag(&self) -> String {
        format!("--weights-dir={}", self.0.path().display())
    }
}

fn ask() -> Ask {
    Ask::new(prompt(1, 100))
}

/// What a worker that started from that step answers to [`ask`].
async fn fresh(step: usize) -> &'static Answer {
    static ANSWERS: [OnceCell<Answer>; STEPS.len()] = [const { OnceCell::const_new() }; STEPS.len()];
    let work_out = async || {
        let run = TrainingRun::new();
        single_worker_answers(&run.model(step), &[ask()]).await.remove(0)
    };
    ANSWERS[step].get_or_init(work_out).await
}

/// Names the new weights like their folder.
async fn update(router: &Router, step: usize) -> Reply {
    let body = json!({"model_path": STEPS[step], "weight_version": STEPS[step], "flush_cache": false});
    router.post(UPDATE, &body).await
}

async fn call(router: &Router, path: &str) -> Reply {
    router.post(path, &json!({})).await
}

/// Checks the answer's every bit, and its version's name.
async fn assert_serves(router: &Router, step: usize) -> Answer {
    let answer = router.generate(&ask()).await;
    answer.assert_same(fresh(step).await);
    assert_eq!(spans(&answer), [(STEPS[step], 16)]);
    answer
}

/// Gives each version of the first choice, and where its tokens end.
fn spans(answer: &Answer) -> Vec<(&str, usize)> {
    answer.choices[0].spans.iter().map(|span| (span.version.as_str(), span.end as usize)).collect()
}

#[track_caller]
fn assert_refused(reply: &Reply, cause: &str) {
    let body = reply.json();
    assert_eq!((reply.status, &body["success"]), (400, &json!(false)), "{body}");
    assert!(body["message"].as_str().unwrap().contains(cause), "{body} does not say {cause:?}");
}
