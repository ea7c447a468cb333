//! Start-up errors, and the commands that talk to a router.

use std::fs;
use std::net::TcpListener;

use baton_tests::{Host, Model, Port, Program, Router};
use rustix::process::Signal;
use serde_json::{Value, json};

/// Expects a failure whose only output, logs of routine aside, is one line that holds `words`.
pub async fn fails_with(program: Program, words: &[&str]) {
    let (status, output) = program.env("BATON_LOG_LEVEL", "warn").output().await;
    assert_eq!(status.code(), Some(1), "{output}");
    assert!(output.starts_with("error: ") && output.lines().count() == 1, "{output}");
    assert!(words.iter().all(|word| output.contains(word)), "{output} should name {words:?}");
}

pub fn make_unsupported(config: &mut Value) {
    (config["architectures"], config["model_type"]) = (json!(["MambaForCausalLM"]), json!("mamba"));
}

pub fn serve(model: &Model) -> Program {
    model.served_by("serve").env("BATON_PORT", "0").env("BATON_GRPC_PORT", "0")
}

/// Nothing listens at `etcd`, which does not keep a worker from starting.
fn worker(model: &Model, etcd: &Port) -> Program {
    model.served_by("worker").flag("--role", "both").flag("--etcd", Host::LOOPBACK.url(etcd))
}

#[tokio::test]
async fn a_model_that_cannot_be_served_is_named_with_the_reason() {
    let unsupported = Model::tiny().edited("config.json", make_unsupported);
    let (no_config, truncated) = (Model::tiny(), Model::tiny());
    fs::remove_file(no_config.folder.join("config.json")).unwrap();
    fs::File::options().write(true).open(truncated.folder.join("model.safetensors")).unwrap().set_len(9000).unwrap();
    let missing = Model::at(no_config.folder.join("absent"));

    let etcd = Port::reserve();
    let cases =
        [(missing, "absent"), (no_config, "config.json"), (truncated, "model.safetensors"), (unsupported, "amba")];
    for (model, word) in &cases {
        fails_with(serve(model), &[word]).await;
        fails_with(worker(model, &etcd), &[word]).await;
    }
}

#[tokio::test]
async fn a_busy_port_is_named() {
    let (model, etcd) = (Model::tiny(), Port::reserve());
    let squatter = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = squatter.local_addr().unwrap().port().to_string();
    let programs = [
        serve(&model).flag("--port", &port),
        serve(&model).flag("--grpc-port", &port),
        worker(&model, &etcd).flag("--port", &port),
        worker(&model, &etcd).flag("--metrics-port", &port),
        Program::baton("router").flag("--etcd", Host::LOOPBACK.url(&etcd)).flag("--grpc-port", 0).flag("--port", &port),
    ];
    for program in programs {
        fails_with(program, &[&port, "in use"]).await;
    }
}

#[tokio::test]
async fn ucx_is_needed_only_when_it_is_demanded() {
    let model = Model::tiny();
    // The loader finds this before the real library, and cannot open it.
    fs::write(model.folder.join("libucp.so.0"), "not a library").unwrap();
    let without_ucx = |program: Program| program.env("LD_LIBRARY_PATH", model.path());
    fails_with(without_ucx(serve(&model)).flag("--transport", "ucx"), &["UCX"]).await;

    let serve = Router::spawn(Host::LOOPBACK, without_ucx(model.served_by("serve")).flag("--disaggregate", "always"));
    serve.answers("/ready").await;
    serve.post("/v1/completions", &json!({"prompt": "Hello there", "max_tokens": 4})).await.ok();
    assert!(serve.workers().await.iter().all(|worker| worker["transfer"]["transport"] == "tcp"));
    serve.settle().await;
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused() {
    let model = Model::tiny();
    fails_with(serve(&model).args(&["--transport", "rdma", "--rdma-devices", "absent_0:1"]), &["RDMA"]).await;
    fails_with(serve(&model).args(&["--prefill", "0", "--decode", "0"]), &["no worker"]).await;
    fails_with(serve(&model).flag("--revision", "main"), &["--revision", "folder"]).await;
    fails_with(serve(&model).flag("--speculate", "./absent"), &["./absent"]).await;
    fails_with(Program::baton("router"), &["--etcd"]).await;
    fails_with(model.served_by("worker").flag("--role", "both"), &["--etcd"]).await;
    for command in ["status", "chat"] {
        let nobody = Port::reserve();
        fails_with(Program::baton(command).arg(Host::LOOPBACK.url(&nobody)), &["cannot reach", "refused"]).await;
    }
}

#[tokio::test]
async fn a_mistake_in_the_flags_says_what_to_change() {
    let serve = || Program::baton("serve").arg("./absent");
    for (program, words) in [
        (serve().flag("--tensor-parallel-size", 2), "Baton's flag for that is '--tp'"),
        (serve().args(&["--max-num-seqs", "8", "--dtype", "half"]), "'--max-running'\n  --dtype "),
        (serve().flag("--config", "./absent.yaml"), "cannot read --config ./absent.yaml"),
        (Program::baton("worker").flag("--model-path", "./absent"), "`baton serve MODEL`"),
        (serve().flag("--disaggregation-mode", "decode"), "'--role' is a flag of `baton worker`"),
        (serve().env("BATON_PORT", "http"), "BATON_PORT"),
        (serve().env("BATON_BALANCE", "maybe"), "BATON_BALANCE"),
        (serve().env("BATON_API_KEY", ""), "BATON_API_KEY"),
        (serve().env("BATON_CACHE_REDIS", "rediss://:hunter2@127.0.0.1"), "BATON_CACHE_REDIS"),
    ] {
        let (status, output) = program.output().await;
        assert!(status.code() == Some(2) && output.contains(words) && !output.contains("hunter2"), "{output}");
    }
}

#[tokio::test]
async fn a_command_line_and_a_config_file_from_vllm_start_a_server() {
    let model = Model::tiny();
    let file = model.folder.join("config.yaml");
    let settings =
        "served_model_name: filed\nmax-model-len: 1K\nkv-tokens: 2048\nenable-prefix-caching: true\ntokens-only: false";
    fs::write(&file, format!("model: {}\n{settings}", model.folder.display())).unwrap();
    let program = Program::baton("serve")
        .flag("--config", file.display())
        .env("BATON_MODEL", "./absent")
        .env("BATON_TOKENS_ONLY", "1");
    let program = program.args(&["--dtype", "auto", "--enforce-eager", "--max_model_len", "0.5k"]);
    let serve = Router::spawn(Host::LOOPBACK, program);
    serve.answers("/ready").await;
    let card = serve.get("/v1/models").await.ok()["data"][0].take();
    assert_eq!((&card["id"], &card["max_model_len"]), (&json!("filed"), &json!(500)));
    let log = serve.process.log();
    assert!(log.contains("change nothing in Baton: --enable-prefix-caching, --dtype, --enforce-eager\n"), "{log}");
    serve.post("/tokenize", &json!({"prompt": "text"})).await.ok();

    fs::write(&file, "api-key: [old, new]").unwrap();
    let (status, output) = model.served_by("serve").flag("--config", file.display()).output().await;
    assert!(status.code() == Some(2) && output.contains("takes one value"), "{output}");
}

#[tokio::test]
async fn the_tools_reach_a_local_router_past_a_proxy_and_sighup_leaves_it_running() {
    let serve = Router::serve(&Model::tiny(), &["--max-model-len", "300"]).await;
    serve.process.signal(Signal::HUP);
    serve.process.until("hears it", async || serve.process.log().contains("SIGHUP changes nothing")).await;

    let proxy = Port::reserve();
    let tool =
        |name| Program::baton(name).arg(&serve.url).env("http_proxy", Host::LOOPBACK.url(&proxy)).env("no_proxy", "");
    let plan = || tool("plan").args(&["--prompt-tokens", "16", "--output-tokens", "4", "--requests", "2"]);
    for program in [tool("status"), tool("chat").flag("--max-tokens", 1).input("Hello\n"), plan().flag("--workers", 2)]
    {
        let (exit, output) = program.output().await;
        assert!(exit.success(), "{output}");
    }
    let (exit, output) = plan().flag("--token-gap-target-ms", "0.00001").output().await;
    assert!(exit.code() == Some(1) && output.contains("miss --token-gap-target-ms"), "{output}");
}

#[tokio::test]
async fn switches_and_stray_variables_in_a_shared_environment() {
    let model = Model::tiny();
    let variables = [
        ("BATON_TOKENS_ONLY", "1"),
        ("BATON_BALANCE", "0"),
        ("BATON_MAX_RUNING", "4"),
        ("BATON_ROLE", "decode"),
        ("BATON_SERVICE_HOST", "127.0.0.1"),
        ("BATON_PORT", "tcp://127.0.0.1:8000"),
    ];
    let shared = |program: Program| variables.iter().fold(program, |program, (name, value)| program.env(name, value));
    let warning = "BATON_MAX_RUNING is not a setting, and is ignored; did you mean BATON_MAX_RUNNING?";

    let serve = Router::spawn(Host::LOOPBACK, shared(model.served_by("serve")));
    serve.answers("/ready").await;
    assert_eq!(serve.post("/v1/completions", &json!({"prompt": "text"})).await.status, 400);
    let log = serve.process.log();
    assert!(log.contains(warning) && log.matches("is not a setting").count() == 1, "{log}");
    assert!(log.contains("`baton serve` does not read BATON_ROLE\n"), "{log}");

    for (switch, start) in [("1", "{"), ("true", "{"), ("0", "ID"), ("false", "ID")] {
        let (_, output) = shared(Program::baton("status").arg(&serve.url)).env("BATON_JSON", switch).output().await;
        assert!(output.starts_with(&format!("warning: {warning}\n{start}")), "{output}");
    }
}

#[tokio::test]
async fn status_lists_the_workers_for_the_admin_key() {
    let model = Model::tiny();
    let serve = Router::serve(&model, &["--api-key", "user", "--admin-key", "admin"]).await;
    let status = Program::baton("status").arg(&serve.url).flag("--api-key", "user");
    fails_with(status.clone(), &["admin"]).await;

    let (exit, table) = status.env("BATON_ADMIN_KEY", "admin\n").output().await;
    assert!(exit.success(), "{table}");
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split_whitespace().skip(1).take(2).collect()).collect();
    assert_eq!(rows.len(), 3, "{table}");
    assert!(
        [["ROLE", "STATE"], ["prefill", "ready"], ["decode", "ready"]].iter().all(|row| rows.contains(&row.to_vec()))
    );
}

#[tokio::test]
async fn chat_holds_a_conversation_with_the_real_model() {
    let serve = Router::serve(&Model::real(), &["--disaggregate", "always"]).await;
    let chat = Program::baton("chat").arg(&serve.url).args(&["--temperature", "0", "--max-tokens", "16"]);
    let lines = "My name is Philippa.\nWhat is my name?\n/clear\nWhat is my name?\n";
    let (exit, output) = chat.input(lines).output().await;
    assert!(exit.success(), "{output}");

    let mut messages = Vec::new();
    let mut expected = String::new();
    for line in lines.lines() {
        if line == "/clear" {
            messages.clear();
            continue;
        }
        messages.push(json!({"role": "user", "content": line}));
        let body = json!({"messages": messages, "temperature": 0, "max_tokens": 16});
        let answer = serve.post("/v1/chat/completions", &body).await.ok()["choices"][0]["message"]["content"].take();
        expected += &format!("{}\n", answer.as_str().unwrap());
        messages.push(json!({"role": "assistant", "content": answer}));
    }
    assert_eq!(output, expected);
    assert!(output.contains("Philippa"), "{output}");
    serve.settle().await;
}

#[tokio::test]
async fn damaged_files_and_impossible_adapters_stop_the_start() {
    let refusal = async |model: &Model, flags: &[&str]| {
        let (status, output) =
            model.served_by("serve").args(&["--port", "0", "--grpc-port", "0"]).args(flags).output().await;
        assert!(!status.success(), "{output}");
        output
    };
    let model = Model::tiny();
    assert!(refusal(&model, &["--adapters", &format!("{}=.", Model::NAME)]).await.contains("the model's own name"));
    assert!(refusal(&model, &["--adapter-dir", "/no/such/folder"]).await.contains("is not a folder"));

    let file = model.folder.join("model.safetensors");
    let mut bytes = std::fs::read(&file).unwrap();
    let half = bytes.len() / 2;
    bytes[half..].fill(0xff);
    std::fs::write(&file, bytes).unwrap();
    assert!(refusal(&model, &[]).await.contains("its weights are damaged"));

    let model = Model::tiny();
    std::fs::write(model.folder.join("tokenizer.json"), r#"{"a""#).unwrap();
    assert!(refusal(&model, &[]).await.contains("tokenizer.json"));
}
