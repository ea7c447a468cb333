//! TLS on the fronts, between components and to etcd; renewing their certificates; etcd's credentials.

use std::fs;

use baton_tests::{Ask, Client, Cluster, Etcd, Host, Model, Port, Process, Program, Router, Worker, prompt, until};
use baton_wire::v1::inference_client::InferenceClient;
use serde_json::json;
use tempfile::TempDir;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Code, Request};

const HOST: Host = Host::LOOPBACK;

/// An authority, and one certificate that it signed for `baton` and for 127.0.0.1.
struct Certificates {
    ca: String,
    cert: String,
    key: String,
    folder: TempDir,
}

impl Certificates {
    async fn new() -> Self {
        let files = Self::in_new_folder();
        let (Self { ca, cert, key, .. }, ca_key) = (&files, format!("{}-key", files.ca));
        let openssl = |name: &str, cert: &str, key: &str| {
            Program::new("openssl")
                .args(&["req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"])
                .args(&["-subj", name, "-out", cert, "-keyout", key])
        };
        let leaf = openssl("/CN=baton", cert, key).args(&["-CA", ca, "-CAkey", &ca_key]).args(&[
            "-addext",
            "subjectAltName=DNS:baton,IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]);
        for program in [openssl("/CN=authority", ca, &ca_key), leaf] {
            let (status, output) = program.output().await;
            assert!(status.success(), "{output}");
        }
        files
    }

    fn in_new_folder() -> Self {
        let folder = TempDir::new().unwrap();
        let [ca, cert, key] = ["ca", "cert", "key"].map(|name| folder.path().join(name).display().to_string());
        Self { ca, cert, key, folder }
    }

    /// The same files as Kubernetes mounts a secret: each is a link through the link `..data`.
    fn mounted(&self) -> Self {
        let mount = Self::in_new_folder();
        for name in ["ca", "cert", "key"] {
            std::os::unix::fs::symlink(format!("..data/{name}"), mount.folder.path().join(name)).unwrap();
        }
        mount.swap_to(self);
        mount
    }

    fn swap_to(&self, renewed: &Self) {
        let (new, link) = (self.folder.path().join("..data_tmp"), self.folder.path().join("..data"));
        std::os::unix::fs::symlink(renewed.folder.path(), &new).unwrap();
        fs::rename(new, link).unwrap();
    }

    fn cluster_flags<'a>(&'a self, trusted: &'a Self) -> [&'a str; 6] {
        ["--cluster-ca", &trusted.ca, "--cluster-cert", &self.cert, "--cluster-key", &self.key]
    }
}

async fn logs(process: &Process, words: &str) {
    process.until(&format!("to log `{words}`"), async || process.log().contains(words)).await;
}

#[tokio::test]
async fn mutual_tls_admits_only_holders_of_the_clusters_certificate() {
    let (ours, theirs) = tokio::join!(Certificates::new(), Certificates::new());
    let flags = ours.cluster_flags(&ours);
    let cluster = Cluster::start(&Model::tiny(), &[&flags[..], &["--disaggregate", "always"]].concat()).await;
    let (_prefill, decode) = cluster.pair(&flags).await;
    cluster.router.generate(&Ask::new(prompt(1, 200))).await;
    assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);

    let unreachable =
        async |router: &Router| router.get("/v1/cluster").await.ok()["unreachable"].as_array().unwrap().len();
    for flags in [&theirs.cluster_flags(&ours)[..], &[]] {
        let router = cluster.another_router(flags).await;
        until("both workers to turn the router away", async || unreachable(&router).await == 2).await;
        assert_eq!(router.status("/ready").await, Some(503));
    }
    let stranger = Worker::spawn(HOST, &cluster.etcd.url, &cluster.model, "both", &theirs.cluster_flags(&ours));
    logs(&cluster.router.process, "invalid peer certificate").await;
    assert!(cluster.router.view(&stranger).await.is_null());
    cluster.finish().await;
}

#[tokio::test]
async fn etcd_is_reached_over_tls_with_a_client_certificate() {
    let (ours, data, clients, peers) =
        (Certificates::new().await, TempDir::new().unwrap(), Port::reserve(), Port::reserve());
    let url = format!("https://{}", HOST.address(&clients));
    let peer_url = HOST.url(&peers);
    let _etcd = Program::new("etcd")
        .flag("--data-dir", data.path().join("etcd").display())
        .args(&["--listen-client-urls", &url, "--advertise-client-urls", &url])
        .args(&["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
        .flag("--initial-cluster", format!("default={peer_url}"))
        .args(&[
            "--cert-file",
            &ours.cert,
            "--key-file",
            &ours.key,
            "--trusted-ca-file",
            &ours.ca,
            "--client-cert-auth",
        ])
        .start("etcd");
    let flags = ["--etcd-ca", &ours.ca, "--etcd-cert", &ours.cert, "--etcd-key", &ours.key];
    let router = Router::start(HOST, &url, &flags).await;
    let model = Model::tiny();
    let worker = Worker::spawn(HOST, &url, &model, "both", &flags);
    router.sees(&worker).await;

    let anonymous = Router::start(HOST, &url, &flags[..2]).await;
    logs(&anonymous.process, "etcd is unavailable").await;
    assert_eq!(anonymous.status("/ready").await, Some(503));

    let outdated = Certificates::new().await;
    let mount = outdated.mounted();
    let renewing =
        Router::start(HOST, &url, &["--etcd-ca", &mount.ca, "--etcd-cert", &mount.cert, "--etcd-key", &mount.key])
            .await;
    logs(&renewing.process, "etcd is unavailable").await;
    mount.swap_to(&ours);
    renewing.sees(&worker).await;
}

#[tokio::test]
async fn etcd_credentials_are_used_and_never_logged() {
    let etcd = Etcd::start(HOST).await;
    let setup = [
        ("user/add", json!({"name": "root", "password": "right-horse"})),
        ("role/add", json!({"name": "root"})),
        ("user/grant", json!({"user": "root", "role": "root"})),
        ("enable", json!({})),
    ];
    for (path, body) in setup {
        Client::new(&etcd.url).post(&format!("/v3/auth/{path}"), &body).await.ok();
    }
    let flags = |password| ["--etcd-user", "root", "--etcd-password", password];
    let router = Router::start(HOST, &etcd.url, &flags("right-horse")).await;
    let model = Model::tiny();
    let worker = Worker::spawn(HOST, &etcd.url, &model, "both", &flags("right-horse"));
    router.sees(&worker).await;

    let wrong = Router::start(HOST, &etcd.url, &flags("wrong-horse")).await;
    logs(&wrong.process, "authentication failed").await;
    assert!([wrong.process.log(), router.process.log(), worker.log()].iter().all(|log| !log.contains("horse")));
}

#[tokio::test]
async fn both_fronts_speak_tls_and_want_the_key() {
    let (ours, etcd) = tokio::join!(Certificates::new(), Etcd::start(HOST));
    let (http, grpc) = (Port::reserve(), Port::reserve());
    let router = Program::baton("router")
        .args(&["--etcd", &etcd.url, "--tls-cert", &ours.cert, "--tls-key", &ours.key, "--api-key", "sesame"])
        .flag("--port", &http)
        .flag("--grpc-port", &grpc)
        .start("router");
    let model = Model::tiny();
    let _worker = Worker::spawn(HOST, &etcd.url, &model, "both", &[]);
    let ca = fs::read(&ours.ca).unwrap();

    let roots = [reqwest::Certificate::from_pem(&ca).unwrap()];
    let client = reqwest::Client::builder().no_proxy().tls_certs_only(roots).build().unwrap();
    let status = async |path: &str, key: &str| {
        let reply = client.get(format!("https://{}{path}", HOST.address(&http))).bearer_auth(key).send().await;
        reply.ok().map(|reply| reply.status().as_u16())
    };
    router.until("to be ready", async || status("/ready", "none").await == Some(200)).await;
    assert_eq!((status("/v1/models", "none").await, status("/v1/models", "sesame").await), (Some(401), Some(200)));
    assert_eq!(Client::new(&HOST.url(&http)).status("/health").await, None);

    let endpoint = Endpoint::from_shared(format!("https://{}", HOST.address(&grpc))).unwrap();
    let endpoint = endpoint.tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca))).unwrap();
    let mut inference = InferenceClient::new(endpoint.connect().await.unwrap());
    let mut request = Request::new(Ask::new(prompt(1, 20)).0);
    assert_eq!(inference.generate(request.get_ref().clone()).await.unwrap_err().code(), Code::Unauthenticated);
    request.metadata_mut().insert("authorization", "Bearer sesame".parse().unwrap());
    assert!(inference.generate(request).await.unwrap().into_inner().message().await.unwrap().is_some());
}

#[tokio::test]
async fn the_fronts_take_a_renewed_certificate_and_keep_the_old_one_until_then() {
    let (first, second, third) = tokio::join!(Certificates::new(), Certificates::new(), Certificates::new());
    let (mount, cluster) = (first.mounted(), Cluster::start(&Model::tiny(), &[]).await);
    let worker = cluster.worker("both", &[]).await;
    let flags = ["--etcd", &cluster.etcd.url, "--tls-cert", &mount.cert, "--tls-key", &mount.key];
    let router = Router::spawn(HOST, Program::baton("router").args(&flags).flag("--worker-timeout-ms", 60_000));
    let is_signed_by = async |signer: &Certificates| {
        let roots = [reqwest::Certificate::from_pem(&fs::read(&signer.ca).unwrap()).unwrap()];
        let client = reqwest::Client::builder().no_proxy().tls_certs_only(roots).build().unwrap();
        let reply = client.get(format!("https://{}/ready", router.http_address)).send().await;
        reply.is_ok_and(|reply| reply.status() == 200)
    };
    let grpc = async |signer: &Certificates| {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(fs::read(&signer.ca).unwrap()));
        let endpoint = Endpoint::from_shared(format!("https://{}", router.grpc_address)).unwrap();
        InferenceClient::new(endpoint.tls_config(tls).unwrap().connect().await.unwrap())
    };
    router.process.until("to be ready", async || is_signed_by(&first).await).await;
    let call = grpc(&first).await.generate(Ask::new(prompt(1, 20)).tokens(500).0).await;
    let mut stream = call.unwrap().into_inner();
    let mut tokens = worker.crawl(stream.message()).await.unwrap().unwrap().token_ids.len();

    mount.swap_to(&second);
    router.process.until("to follow the link", async || is_signed_by(&second).await).await;
    assert!(!is_signed_by(&first).await);
    worker.thaw();
    while let Some(message) = stream.message().await.unwrap() {
        tokens += message.token_ids.len();
    }
    assert_eq!(tokens, 500);

    // A person copies the certificate first, and the key arrives in two parts.
    let key = fs::read_to_string(&third.key).unwrap();
    fs::copy(&third.cert, &mount.cert).unwrap();
    logs(&router.process, "are not a certificate and its key").await;
    assert!(is_signed_by(&second).await);
    fs::write(&mount.key, &key[..key.len() / 2]).unwrap();
    logs(&router.process, "cut short or damaged").await;
    assert!(is_signed_by(&second).await);
    router.process.signal(rustix::process::Signal::HUP);
    fs::write(&mount.key, format!("\u{feff}{}", key.replace('\n', "\r\n"))).unwrap();
    router.process.until("to take the pair", async || is_signed_by(&third).await).await;
    grpc(&third).await.list_models(baton_wire::v1::ListModelsRequest {}).await.unwrap();
    assert_eq!(router.process.log().matches("a change was refused").count(), 2);
    cluster.finish().await;
}

#[tokio::test]
async fn components_take_a_new_authority_and_certificate_without_a_restart() {
    let (old, new) = tokio::join!(Certificates::new(), Certificates::new());
    let mount = old.mounted();
    let flags = mount.cluster_flags(&mount);
    let cluster = Cluster::start(&Model::tiny(), &[&flags[..], &["--disaggregate", "always"]].concat()).await;
    let (router, (prefill, decode)) = (&cluster.router, cluster.pair(&flags).await);
    let ask = Ask::new(prompt(1, 200));
    let expected = router.generate(&ask).await;

    mount.swap_to(&new);
    for process in [&router.process, &prefill, &decode] {
        logs(process, "reloaded --cluster-ca").await;
    }
    router.generate(&ask.clone().salted("on the open connections")).await.assert_same(&expected);
    assert_eq!(router.failovers().await, 0);

    let newcomer = cluster.worker("decode", &new.cluster_flags(&new)).await;
    router.generate(&ask.salted("on new ones").pinned(&router.id_of(&newcomer).await)).await.assert_same(&expected);
    assert!(router.figure(&newcomer, "/transfer/bytes_received").await > 0);
    cluster.another_router(&new.cluster_flags(&new)).await.sees(&prefill).await;
    let outdated = cluster.another_router(&old.cluster_flags(&new)).await;
    let unreachable = async || outdated.get("/v1/cluster").await.ok()["unreachable"].as_array().unwrap().len();
    until("every worker to turn the old certificate away", async || unreachable().await == 3).await;
    cluster.finish().await;
}
