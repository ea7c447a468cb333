//! What images cost their own request, and nobody else's.

use std::fs;
use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_fixtures::Fixture;
use baton_tests::{Answer, Ask, Cluster, Model, Router, prompt, single_worker_answers, until};
use baton_wire::internal::{self, Job, Outcome, event};
use baton_wire::v1::Image;
use image::{GrayImage, ImageFormat};
use serde_json::{Value, json};

use crate::prompt_outputs::run_on;

const PLACEHOLDER: u32 = 256;
/// Of a square image in the fixture: three by three, and one for the whole.
const TILES: u64 = 10;

pub fn model() -> Model {
    Model::at(Fixture::named("idefics3").folder)
}

pub fn png(side: u32, pattern: u8) -> Vec<u8> {
    let mut pixels = vec![pattern; (side * side) as usize];
    (0..=255).cycle().zip(&mut pixels).take(10_000).for_each(|(level, pixel)| *pixel = pattern.wrapping_mul(level));
    let mut file = Cursor::new(Vec::new());
    GrayImage::from_raw(side, side, pixels).unwrap().write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

/// Prompts with different seeds share no page.
pub fn about(seed: u64, files: &[Vec<u8>]) -> Ask {
    let mut ask = Ask::new([prompt(seed, 3), vec![PLACEHOLDER; files.len()]].concat()).tokens(4);
    ask.0.images = files.iter().map(|file| Image { data: file.clone() }).collect();
    ask
}

#[tokio::test]
async fn large_images_are_decoded_beside_other_requests_until_their_client_leaves() {
    let cluster = Cluster::start(&model(), &[]).await;
    let worker = cluster.worker("both", &[]).await;
    let large = about(1, &[1, 2, 3].map(|pattern| png(4000, pattern)));
    let others = async {
        cluster.router.holds_pages(&worker).await;
        cluster.router.generate_all(&[Ask::new(prompt(2, 8)), about(3, &[png(50, 4)])]).await
    };
    tokio::select! {
        _ = cluster.router.generate(&large) => panic!("the small requests came after it"),
        _ = others => {}
    }
    cluster.router.settle().await;
    worker.final_thread_time("images").await;
    assert!(worker.prepared("image").await < 4, "all its images were decoded");
    cluster.finish().await;
}

#[tokio::test]
async fn equal_images_are_prepared_once_for_each_salt_and_only_where_the_prompt_is_computed() {
    let cluster = Cluster::split(&model()).await;
    let (prefill, decode) = cluster.pair(&[]).await;
    let prepared = async || (prefill.prepared("image").await, prefill.prepared("tile").await);
    let asks = [1, 2, 3, 4].map(|seed| about(seed, &[png(200, 1)]));
    cluster.router.generate_all(&asks[..3]).await;
    let from_cache = cluster.router.generate(&asks[3]).await;
    assert_eq!(prepared().await, (1, TILES));
    cluster.router.generate(&asks[3].clone().salted("private")).await.assert_same(&from_cache);
    assert_eq!(prepared().await, (2, 2 * TILES));
    assert_eq!(decode.prepared("image").await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_pipeline_of_ranks_encodes_beside_a_stream_and_changes_no_bit() {
    let asks = [about(1, &[png(60, 1)]), about(2, &[png(70, 2)]), Ask::new(prompt(3, 8))];
    let expected = single_worker_answers(&model(), &asks).await;
    let cluster = Cluster::start(&model(), &[]).await;
    let _worker = cluster.worker("both", &["--tp=2", "--pp=2", "--mixed-prefill-ms=0"]).await;
    Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);
    cluster.finish().await;
}

#[tokio::test]
async fn small_chunks_and_preemption_change_no_bit() {
    // LLaVA's prompt can end in an image, which each choice then needs.
    let model = Model::at(Fixture::named("llava").folder);
    let pictured = |seed: u8| about(seed.into(), &[png(60, seed), png(70, 1), png(60, seed)]);
    let asks: Vec<_> = (1..5).map(|seed| pictured(seed).seeded(1).choices(3).tokens(100)).collect();
    let expected = single_worker_answers(&model, &asks).await;
    let cluster = Cluster::start(&model, &[]).await;
    let worker = cluster.worker("both", &["--max-prefill-tokens=7", "--kv-tokens=320"]).await;
    Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);
    assert!(worker.probes.metric("baton_worker_preemptions_total").await > 0.0);
    cluster.finish().await;
}

/// Each prompt has two images of different shapes, and so its own shift of all later positions.
fn with_shifted_positions() -> (Model, Vec<Ask>) {
    let fixture = Fixture::named("qwen3_vl_moe");
    let [wide, tall] = ["wide.png", "tall.png"].map(|name| fs::read(fixture.folder.join(name)).unwrap());
    let pairs = [[wide.clone(), tall.clone()], [tall, png(44, 1)], [png(70, 2), wide]];
    let asks = (1..).zip(pairs).map(|(seed, files)| {
        let mut ask = about(seed, &files).tokens(120);
        ask.0.token_ids.extend(prompt(seed, 5).repeat(2));
        ask
    });
    (Model::at(fixture.folder), asks.collect())
}

#[tokio::test]
async fn positions_after_images_hold_when_split_cached_speculated_and_preempted() {
    let (model, asks) = with_shifted_positions();
    let expected = single_worker_answers(&model, &asks).await;
    let cluster = Cluster::split(&model).await;
    let (prefill, decode) = tokio::join!(
        cluster.worker("prefill", &["--pp=2", "--max-prefill-tokens=20"]),
        cluster.worker("decode", &["--speculate=ngram", "--speculate-tokens=4"])
    );
    let answers = cluster.router.generate_all(&asks).await;
    Answer::assert_all_same(&answers, &expected);
    assert!(answers.iter().any(|answer| answer.usage.verify_steps > 0), "it never speculated");
    let cached = cluster.router.generate_all(&asks).await;
    Answer::assert_all_same(&cached, &expected);
    assert!(cached.iter().all(|answer| answer.usage.cached_tokens >= 64));
    assert_eq!((prefill.prepared("tile").await, decode.prepared("image").await), (4, 0));
    cluster.finish().await;

    let cluster = Cluster::start(&model, &[]).await;
    let worker = cluster.worker("both", &["--max-prefill-tokens=7", "--kv-tokens=400"]).await;
    Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);
    assert!(worker.probes.metric("baton_worker_preemptions_total").await > 0.0);
    cluster.finish().await;
}

#[tokio::test]
async fn positions_after_images_hold_across_a_failover() {
    let (model, asks) = with_shifted_positions();
    let expected = single_worker_answers(&model, &asks[..1]).await;
    let cluster = Cluster::split(&model).await;
    let (_heir, doomed) = cluster.pair(&[]).await;
    let begun = doomed.crawl(async {
        let mut stream = cluster.router.open(&asks[0]).await;
        stream.read(3).await;
        stream
    });
    let stream = begun.await;
    doomed.kill();
    stream.finish().await.assert_same(&expected[0]);
    assert!(cluster.router.failovers().await > 0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_small_image_and_a_stream_do_not_wait_for_a_large_tile() {
    let (original, folder) = (Fixture::named("qwen2_5_vl").folder, tempfile::TempDir::new().unwrap());
    for entry in fs::read_dir(original).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let changes =
        [("config.json", "max_position_embeddings", 8192), ("preprocessor_config.json", "max_pixels", 1 << 24)];
    for (file, key, value) in changes {
        let mut settings: Value = serde_json::from_slice(&fs::read(folder.path().join(file)).unwrap()).unwrap();
        settings[key] = value.into();
        fs::write(folder.path().join(file), settings.to_string()).unwrap();
    }
    let cluster = Cluster::start(&Model::at(folder.path()), &[]).await;
    let worker = cluster.worker("both", &["--kv-tokens=8192", "--max-prefill-tokens=16"]).await;
    let others = async {
        until("the large image's pixels", async || worker.prepared("image").await == 1).await;
        cluster.router.generate_all(&[Ask::new(prompt(2, 8)), about(3, &[png(50, 4)])]).await
    };
    let large = about(1, &[png(600, 1)]);
    tokio::select! {
        _ = cluster.router.generate(&large) => panic!("the small requests came after it"),
        _ = others => assert_eq!(worker.prepared("tile").await, 1, "the large tile was finished first"),
    }
    cluster.finish().await;
}

#[tokio::test]
async fn a_chat_takes_an_image_but_not_as_a_video() {
    let router = Router::serve(&Model::at(Fixture::named("qwen2_5_vl").folder), &[]).await;
    let chat = async |kind: &str| {
        let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png(48, 1)));
        let content = json!([{"type": kind, kind: {"url": url}}, {"type": "text", "text": "<image>?"}]);
        let body = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1});
        router.post("/v1/chat/completions", &body).await
    };
    assert_eq!(chat("image_url").await.ok()["usage"]["prompt_tokens"], 6 * 6 + "<image>?".len());
    let refusal = chat("video_url").await;
    assert!(refusal.status == 400 && refusal.text.contains("video 0: the file is not MP4"), "{refusal:?}");
}

#[tokio::test]
async fn an_image_whose_grid_is_wrong_fails_only_its_own_job() {
    let cluster = Cluster::start(&Model::at(Fixture::named("qwen2_5_vl").folder), &[]).await;
    let worker = cluster.worker("both", &[]).await;
    // This leaves the image in the worker's caches, where another grid must not find it.
    cluster.router.generate(&about(1, &[png(48, 1)])).await;
    for (columns, rows, cause) in [(4, 9, "shape"), (0, 0, "shape"), (7, 7, "does not fit"), (6, 0, "does not fit")] {
        let media =
            vec![internal::Media { data: png(48, 1).into(), length: 36, columns, rows, ..internal::Media::default() }];
        let job = Job { prompt: vec![PLACEHOLDER; 36], media, embedding: true, ..Job::default() };
        let Some(event::Kind::Ended(ended)) = run_on(&worker, job, true).await.pop() else { panic!("no end") };
        assert!(ended.outcome() == Outcome::Invalid && ended.message.contains(cause), "{ended:?}");
    }
    cluster.finish().await;
}

/// A router refuses these first, so they go to the worker itself.
#[tokio::test]
async fn a_bad_image_fails_only_its_own_job() {
    let cluster = Cluster::start(&model(), &[]).await;
    let worker = cluster.worker("both", &["--pp=2"]).await;
    let bad = [
        (png(60, 1)[..100].to_vec(), 4, "cannot be decoded"),
        (png(7072, 0), 4, "50000000 pixels"),
        (png(60, 1), 4 * TILES as u32 + 1, "too many placeholders"),
    ];
    for (file, length, cause) in bad {
        let media = vec![internal::Media { data: file.into(), length, ..internal::Media::default() }];
        let job = Job { prompt: vec![PLACEHOLDER; length as usize], media, embedding: true, ..Job::default() };
        let Some(event::Kind::Ended(ended)) = run_on(&worker, job, true).await.pop() else { panic!("no end") };
        assert!(ended.outcome() == Outcome::Invalid && ended.message.contains(cause), "{ended:?}");
    }
    cluster.router.generate(&about(1, &[png(60, 1)])).await;
    cluster.finish().await;
}

/// Gemma 4's images have up to 70 tokens here, which see each other.
#[tokio::test]
async fn images_that_run_whole_change_no_bit_when_split_cached_and_preempted() {
    let model = Model::at(Fixture::named("gemma4").folder);
    let pictured = |seed: u8| about(seed.into(), &[png(60, seed), png(70, 1)]).seeded(1).choices(2).tokens(100);
    let asks: Vec<_> = (1..5).map(pictured).collect();
    let expected = single_worker_answers(&model, &asks).await;
    let cluster = Cluster::split(&model).await;
    let _workers = tokio::join!(
        cluster.worker("prefill", &["--pp=2", "--max-prefill-tokens=70"]),
        cluster.worker("decode", &["--tp=2"])
    );
    Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);
    let cached = cluster.router.generate_all(&asks).await;
    Answer::assert_all_same(&cached, &expected);
    // The second image ends at position 134.
    assert!(cached.iter().all(|answer| answer.usage.cached_tokens == 128), "no hit ended inside an image");
    cluster.finish().await;

    let cluster = Cluster::start(&model, &[]).await;
    let worker = cluster.worker("both", &["--max-prefill-tokens=70", "--mixed-prefill-ms=0", "--kv-tokens=400"]).await;
    Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);
    assert!(worker.probes.metric("baton_worker_preemptions_total").await > 0.0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_step_that_cannot_hold_an_image_that_runs_whole_is_refused_at_start() {
    let model = Model::at(Fixture::named("gemma3").folder);
    let flags = ["--max-prefill-tokens=24", "--port=0", "--grpc-port=0"];
    let (status, output) = model.served_by("serve").args(&flags).output().await;
    assert!(!status.success() && output.contains("less than an image's 25 tokens"), "{output}");
}
