//! Video and audio: against transformers, in the forms that people's files have, and at their limits.

use std::fs;
use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_fixtures::Fixture;
use baton_tests::{Answer, Ask, Cluster, Host, Model, Router, prompt, until};
use baton_wire::v1::Video;
use serde_json::{Value, json};
use tempfile::TempDir;

const CHAT: &str = "/v1/chat/completions";
/// The text and the id of the token that stands for a video in Qwen's fixtures.
const VIDEO_PAD: (&str, u32) = ("<fake_token_around_image>", 257);
const LETTER_A: u32 = 32;

fn clip(name: &str) -> Vec<u8> {
    fs::read(baton_fixtures::path("videos").join(name)).unwrap()
}

fn url(file: &[u8]) -> String {
    format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(file))
}

/// What `tests/models/videos.py` wrote for one model.
struct VideoRecord {
    values: Value,
    folder: TempDir,
}

impl VideoRecord {
    fn named(name: &str) -> Self {
        let values: Value = serde_json::from_slice(&clip(&format!("{name}.json"))).unwrap();
        let folder = TempDir::new().unwrap();
        if let Some(fixture) = values["fixture"].as_str() {
            for entry in fs::read_dir(Fixture::named(fixture).folder).unwrap().map(Result::unwrap) {
                fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
            }
            for (name, contents) in values["files"].as_object().unwrap() {
                let text = contents.as_str().map_or_else(|| contents.to_string(), String::from);
                fs::write(folder.path().join(name), text).unwrap();
            }
        }
        Self { values, folder }
    }

    fn model(&self) -> Model {
        Model::at(self.folder.path())
    }

    /// Checks each prompt's ids, and returns the mean and the largest error of the logprobs.
    async fn errors(&self, router: &Router) -> (f64, f64) {
        let mut errors = Vec::new();
        for case in self.values["cases"].as_array().unwrap() {
            let mut messages = case["messages"].clone();
            inline_files(&mut messages);
            let body = json!({
                "messages": messages, "continue_final_message": true, "add_generation_prompt": false,
                "max_tokens": 1, "prompt_logprobs": 0, "return_token_ids": true,
            });
            let reply = router.post(CHAT, &body).await.ok();
            assert_eq!(reply["prompt_token_ids"], case["tokens"], "{}", case["messages"]);
            let from_end = |list: &Value| list.as_array().unwrap().clone().into_iter().rev();
            let scores = from_end(&reply["prompt_logprobs"]).zip(from_end(&case["tokens"]));
            for (exact, (scores, token)) in from_end(&case["logprobs"]).zip(scores) {
                errors.push((scores[token.to_string()]["logprob"].as_f64().unwrap() - exact.as_f64().unwrap()).abs());
            }
        }
        (errors.iter().sum::<f64>() / errors.len() as f64, errors.into_iter().fold(0.0, f64::max))
    }
}

fn inline_files(value: &mut Value) {
    match value {
        Value::String(name) if name.ends_with(".png") || name.ends_with(".mp4") => *name = url(&clip(name)),
        Value::Array(items) => items.iter_mut().for_each(inline_files),
        Value::Object(fields) => fields.values_mut().for_each(inline_files),
        _ => {}
    }
}

/// Saves `file` again with FFmpeg, once for each of `forms`, which are its options and a file's name.
fn saved_again<const N: usize>(file: &[u8], forms: [&str; N]) -> [Vec<u8>; N] {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("original"), file).unwrap();
    let mut command = Command::new("ffmpeg");
    command.current_dir(folder.path()).args(["-nostdin", "-v", "error", "-i", "original"]);
    let status = command.args(forms.iter().flat_map(|form| form.split(' '))).status();
    assert!(status.expect("these tests need FFmpeg").success());
    forms.map(|form| fs::read(folder.path().join(form.rsplit(' ').next().unwrap())).unwrap())
}

fn video_part(video: Value) -> Value {
    json!({"type": "video_url", "video_url": video})
}

fn chat(parts: &[Value]) -> Value {
    let messages = [json!({"role": "user", "content": parts})];
    json!({"messages": messages, "temperature": 0, "max_tokens": 3, "logprobs": true, "return_token_ids": true})
}

/// The prompt's ids, and the answer's logprobs to their last bit.
async fn answer(router: &Router, parts: &[Value]) -> (Value, Value) {
    let mut reply = router.post(CHAT, &chat(parts)).await.ok();
    (reply["prompt_token_ids"].take(), reply["choices"][0]["logprobs"].take())
}

async fn assert_refused(router: &Router, part: Value, cause: &str) {
    let reply = router.post(CHAT, &chat(&[part])).await;
    assert!(reply.status == 400 && reply.text.contains(cause), "{cause}: {reply:?}");
}

#[tokio::test]
async fn each_family_reads_files_and_frames_as_transformers_does() {
    let check = async |name: &str| {
        let record = VideoRecord::named(name);
        let router = Router::serve(&record.model(), &["--max-prefill-tokens=50"]).await;
        let (mean, max) = record.errors(&router).await;
        println!("{name}: mean {mean:.4}, max {max:.4}");
        let bound = |key: &str| 2.0 * record.values["bfloat16"][key].as_f64().unwrap();
        assert!(mean <= bound("mean") && max <= bound("max"), "{name}: mean {mean}, max {max}");
    };
    futures::future::join_all(["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_vision"].map(&check))
        .await;
}

#[tokio::test]
#[ignore = "needs SmolVLM2, and encodes four frames"]
async fn smolvlm2_answers_as_transformers_does() {
    let folder = baton_fixtures::downloaded("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "BATON_TEST_VIDEO_MODEL");
    let router = Router::serve(&Model::at(folder), &[]).await;
    let (mean, max) = VideoRecord::named("smolvlm2").errors(&router).await;
    println!("mean {mean:.4}, max {max:.4}");
    assert!(mean <= 0.02 && max <= 0.2);
}

/// Qwen2.5-VL's positions depend on a video's time as well as on its pixels.
#[tokio::test]
async fn a_video_keeps_its_bits_on_every_path_and_shares_pages_only_with_its_equal() {
    let (record, file) = (VideoRecord::named("qwen2_5_vl"), clip("ball.mp4"));
    let [mirrored, slower] = saved_again(&file, ["-vf hflip a.mp4", "-vf setpts=2*PTS -r 6 -qp 0 b.mp4"]);
    let about = |file: &[u8], fps: f64| {
        let mut ask = Ask::new([vec![VIDEO_PAD.1], prompt(1, 20)].concat()).tokens(8);
        ask.0.videos.push(Video { data: file.to_vec(), fps: Some(fps), max_frames: None });
        ask
    };
    let asks = [about(&file, 2.0), about(&mirrored, 2.0), about(&slower, 1.0)];
    let cluster = Cluster::split(&record.model()).await;
    let (prefill, decode) = cluster.pair(&["--max-prefill-tokens=7"]).await;
    let mut answers = Vec::new();
    for ask in &asks {
        answers.push(cluster.router.generate(ask).await);
    }
    // The slower video has the same tokens and frames, and only its first tile has the same time.
    let tile = (answers[0].usage.prompt_tokens - 20) / 4;
    let cached: Vec<_> = answers.iter().map(|answer| answer.usage.cached_tokens).collect();
    assert_eq!(cached, [0, 0, tile / 16 * 16]);
    let again = cluster.router.generate_all(&asks).await;
    Answer::assert_all_same(&again, &answers);
    assert!(again.iter().all(|answer| answer.usage.cached_tokens >= 4 * tile));
    assert!(prefill.prepared("tile").await <= 11 && decode.prepared("tile").await == 0);
    assert_eq!(cluster.router.metric(r#"baton_sandbox_tasks_total{task="video",outcome="done"}"#).await, 3.0);

    let alone = Router::serve(&record.model(), &[]).await;
    Answer::assert_all_same(&alone.generate_each_alone(&asks).await, &answers);
    let sglang = |mut body: Value| {
        body["video_data"] = json!([url(&file)]);
        body["sampling_params"] = json!({"temperature": 0, "max_new_tokens": 8});
        body
    };
    let of_ids = alone.post("/generate", &sglang(json!({"input_ids": [VIDEO_PAD.1, LETTER_A]}))).await.ok();
    let of_text = alone.post("/generate", &sglang(json!({"text": VIDEO_PAD.0.to_owned() + "A"}))).await.ok();
    assert_eq!(
        (&of_ids["output_ids"], &of_ids["meta_info"]["prompt_tokens"]),
        (&of_text["output_ids"], &json!(4 * tile + 1))
    );
    // The ids of a chat have one marker for its video, so they can be sent back with it.
    let parts = [video_part(json!({"url": url(&file)}))];
    let ids = alone.post("/tokenize", &json!({"messages": chat(&parts)["messages"]})).await.ok()["tokens"].take();
    let sent_back = alone.post("/generate", &sglang(json!({"input_ids": ids}))).await.ok();
    assert_eq!(sent_back["meta_info"]["prompt_tokens"], answer(&alone, &parts).await.0.as_array().unwrap().len());
    let unmarked = alone.post("/generate", &sglang(json!({"text": "A"}))).await;
    assert!(unmarked.text.contains("video_data: the prompt has 0 video placeholders for 1 videos"), "{unmarked:?}");
    cluster.finish().await;
}

#[tokio::test]
async fn videos_are_taken_as_people_save_them_and_refused_by_their_cause() {
    let (record, file) = (VideoRecord::named("smolvlm"), clip("ball.mp4"));
    let router = &Router::serve(&record.model(), &[]).await;
    let [indexed_first, live, stream, turned] = saved_again(
        &file,
        [
            "-c copy -movflags faststart a.mov",
            "-c:v libvpx-vp9 -lossless 1 -cpu-used 8 -deadline realtime -live 1 b.webm",
            "-c copy c.ts",
            "-vf transpose=clock -qp 0 d.mp4",
        ],
    );
    // A phone stores its frames as its sensor gave them, with a matrix in the track's header that turns them.
    let mut on_its_side = file.clone();
    let header = file.windows(4).rposition(|name| name == b"tkhd").unwrap();
    let quarter_turn = [0, 1 << 16, 0, -1 << 16, 0].map(i32::to_be_bytes).concat();
    on_its_side[header + 44..][..20].copy_from_slice(&quarter_turn);

    let seen = async |file: &[u8]| answer(router, &[video_part(json!({"url": url(file)}))]).await;
    let clean = seen(&file).await;
    for (name, same) in [("MOV", &indexed_first), ("WebM without a duration", &live), ("MPEG-TS", &stream)] {
        assert_eq!(seen(same).await, clean, "{name}");
    }
    let upright = seen(&turned).await;
    assert!(seen(&on_its_side).await == upright && upright != clean);

    let frames = ["0.png", "1.png"].map(|name| BASE64_STANDARD.encode(clip(name)));
    let listed = answer(router, &[json!({"type": "video", "video": frames})]).await;
    let joined = video_part(json!({"url": format!("data:video/jpeg;base64,{}", frames.join(","))}));
    assert_eq!(answer(router, std::slice::from_ref(&joined)).await, listed);

    // An image and a frame have the same placeholder, and a user's own `<video>` is text.
    let image = json!({"type": "image_url", "image_url": {"url": frames[0]}});
    let parts = [image.clone(), joined, json!({"type": "text", "text": "<video>"}), image];
    let (pictured, written) = (answer(router, &parts[..1]).await.0, answer(router, &parts[2..3]).await.0);
    let apart = [&pictured, &listed.0, &written, &pictured].map(|ids| ids.as_array().unwrap().clone());
    assert_eq!(answer(router, &parts).await.0, json!(apart.concat()));

    let resampled = json!({"input": "A", "max_output_tokens": 1, "media_io_kwargs": {"video": {"num_frames": 2}}});
    let reply = router.post("/v1/responses", &resampled).await;
    assert!(reply.status == 400 && reply.text.contains("media_io_kwargs"), "{reply:?}");

    let of_file = |file: &[u8]| video_part(json!({"url": url(file)}));
    let playlist = format!("ffconcat version 1.0\nfile '{}'\n", baton_fixtures::path("videos/ball.mp4").display());
    for (part, cause) in [
        (of_file(&file[..file.len() / 2]), "video 0: the file is cut short"),
        (of_file(&indexed_first[..indexed_first.len() - 500]), "video 0: the file is cut short"),
        (of_file(&live[..live.len() / 2]), "video 0: the file is cut short"),
        (of_file(&fs::read(Fixture::named("qwen3_asr").folder.join("short.wav")).unwrap()), "no frames of video"),
        (of_file(playlist.as_bytes()), "the file is not MP4"),
        (video_part(json!({"url": [frames[0], "AAAA"]})), "frame 1: the image is not PNG"),
        (video_part(json!({"url": vec!["AAAA"; 769]})), "1 to 768"),
        (video_part(json!({"url": vec!["AAAA"; 8], "fps": 0.001})), "the most is 7200"),
        (video_part(json!({"url": url(&file), "fps": 0})), "`fps` must be"),
        (video_part(json!({"url": url(&file), "max_tokens_per_frame": 9})), "not `max_tokens_per_frame`"),
        (video_part(json!({"url": format!("http://{}/ball.mp4", router.http_address)})), "--allow-image-hosts"),
        (json!({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "takes no audio"),
    ] {
        assert_refused(router, part, cause).await;
    }
}

#[tokio::test]
async fn audio_is_taken_as_people_save_it_and_refused_by_its_cause() {
    let folder = Fixture::named("qwen3_asr").folder;
    let (router, file) = (&Router::serve(&Model::at(&folder), &[]).await, fs::read(folder.join("long.wav")).unwrap());
    let [flac, doubled, resampled, mp3, hour] = saved_again(
        &file,
        [
            "a.flac",
            "-af pan=stereo|c0=c0|c1=c0 -c:a pcm_s24le b.wav",
            "-ac 2 -ar 44100 c.wav",
            "-ac 2 -ar 44100 d.mp3",
            "-af asetrate=10 e.wav",
        ],
    );
    // A program that streams a WAV file cannot know its length.
    let mut streamed = file.clone();
    let data = file.windows(4).position(|name| name == b"data").unwrap();
    [4, data + 4].into_iter().for_each(|at| streamed[at..at + 4].fill(0xff));

    let part = |file: &[u8]| json!({"type": "input_audio", "input_audio": {"data": BASE64_STANDARD.encode(file)}});
    let clean = answer(router, &[part(&file)]).await;
    for (name, same) in [("FLAC", &flac), ("stereo in 24 bits", &doubled), ("streamed", &streamed)] {
        assert_eq!(answer(router, &[part(same)]).await, clean, "{name}");
    }
    for lossy in [&resampled, &mp3] {
        let by_url = json!({"type": "audio_url", "audio_url": {"url": url(lossy)}});
        assert_eq!(answer(router, &[by_url]).await.0, clean.0);
    }
    let body = json!({"text": "<|audio_pad|>", "audio_data": url(&file), "sampling_params": {"max_new_tokens": 1}});
    let tokens = router.post("/generate", &body).await.ok()["meta_info"]["prompt_tokens"].take();
    let borders_and_text = 2 + " Write down what is said:".len();
    assert_eq!(tokens, clean.0.as_array().unwrap().len() - borders_and_text);

    for (part, cause) in [
        (part(&file[..file.len() / 2]), "audio 0: the file is cut short"),
        (part(&hour), "longer than 600 seconds"),
        (part(&clip("ball.mp4")), "no such track"),
        (part(b"This is a letter."), "the file is not MP4"),
        (video_part(json!({"url": url(&clip("ball.mp4"))})), "this model takes no video"),
    ] {
        assert_refused(router, part, cause).await;
    }
}

/// The router's PATH has no FFmpeg at first, and then one that never ends.
#[tokio::test]
async fn a_missing_ffmpeg_is_named_and_one_that_never_ends_is_stopped() {
    let (record, programs) = (VideoRecord::named("smolvlm"), TempDir::new().unwrap());
    let path = format!("PATH={}", programs.path().display());
    let serve = record.model().served_by("serve").arg("--sandbox-cpu-ms=100").under(&["env", &path]);
    let router = Router::spawn(Host::LOOPBACK, serve);
    router.answers("/ready").await;
    let body = chat(&[video_part(json!({"url": url(&clip("ball.mp4"))}))]);
    let reply = router.post(CHAT, &body).await;
    assert!(reply.status == 500 && reply.text.contains("needs `ffmpeg` and `ffprobe`"), "{reply:?}");
    answer(&router, &[json!({"type": "video", "video": [url(&clip("0.png"))]})]).await;

    let (program, id_file) = (programs.path().join("ffprobe"), programs.path().join("id"));
    fs::write(&program, format!("#!/bin/sh\necho $$ >{}\nwhile :; do :; done\n", id_file.display())).unwrap();
    fs::set_permissions(&program, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let reply = router.post(CHAT, &body).await;
    assert!(reply.status == 400 && reply.text.contains("decoding the video takes more than 2.4s"), "{reply:?}");
    let process = Path::new("/proc").join(fs::read_to_string(id_file).unwrap().trim());
    until("the program's end", async || fs::read_link(process.join("exe")).is_err()).await;
}
