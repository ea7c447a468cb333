//! The cluster over a link that is not gRPC, to a worker that can only run whole jobs.

use async_trait::async_trait;
use baton_protocol::{
    AdminCall, AdminReply, AssignmentId, CacheChanges, Capabilities, Event, Finish, Load, ModelInfo, Order, Outcome,
    Pairing, Report, Role, Route, Token, WorkerInfo,
};
use baton_router::cluster::{AdminCallError, Heartbeat, OrderQueue, ReportStream, WorkerDescription, WorkerLink};
use futures::stream::{self, BoxStream};

use super::*;

/// It answers each job at once, by counting up from 0.
pub struct InProcessWorker {
    id: String,
    role: Role,
    /// What it reports of its cache, on its first connection.
    cache: Mutex<Option<BoxStream<'static, CacheChanges>>>,
}

impl InProcessWorker {
    pub fn new(id: &str, role: Role, cache: Option<BoxStream<'static, CacheChanges>>) -> Self {
        Self { id: id.into(), role, cache: Mutex::new(cache) }
    }

    fn load(&self) -> Load {
        Load { role: self.role, ..Load::default() }
    }
}

fn answer(id: AssignmentId, order: Order) -> Report {
    let Order::Start(assignment) = order else { return Report::default() };
    assert_eq!((assignment.route, assignment.prefix_source), (Route::Local, None));
    let last = assignment.job.max_tokens - 1;
    let token = |id| Event::Token(Token { id, finish: (id == last).then_some(Finish::Length), ..Token::default() });
    let mut events = vec![Event::Prefilled(Box::default())];
    events.extend((0..=last).map(token));
    events.push(Event::Ended(Outcome::Done, Default::default()));
    Report { events: events.into_iter().map(|event| (id, event)).collect(), ..Report::default() }
}

#[async_trait]
impl WorkerLink for InProcessWorker {
    async fn describe(&self) -> anyhow::Result<WorkerDescription> {
        let info = WorkerInfo {
            id: self.id.clone(),
            capabilities: Capabilities {
                transfers: false,
                admin: false,
                training: false,
                token_rules: false,
                training_outputs: false,
                video_and_audio: false,
                ..Capabilities::default()
            },
            pairing: Pairing { page_tokens: 16, ..Pairing::default() },
            model: ModelInfo { served_name: "m".into(), max_length: 1024, ..ModelInfo::default() },
            kv_tokens: 1024,
            max_running: 8,
            ..WorkerInfo::default()
        };
        Ok(WorkerDescription { info, generation_settings: Vec::new() })
    }

    async fn text_files(&self) -> anyhow::Result<TextFiles> {
        Ok(TextFiles::from_pieces([]))
    }

    async fn connect(&self, orders: OrderQueue, _: Heartbeat) -> anyhow::Result<ReportStream> {
        let first = Report { load: Some(self.load()), ..Report::default() };
        let later =
            stream::unfold(orders, async |mut orders| match timeout(Duration::from_millis(500), orders.recv()).await {
                Ok(order) => order.map(|(id, order)| (answer(id, order), orders)),
                Err(_) => Some((Report::default(), orders)),
            });
        let cache = stream::iter(self.cache.lock().take()).flatten();
        let cache = cache.map(|changes| Report { cache: Some(changes), ..Report::default() });
        Ok(stream::iter([first]).chain(stream::select(later, cache)).map(Ok).boxed())
    }

    async fn inspect(&self) -> anyhow::Result<Load> {
        Ok(self.load())
    }

    async fn administer(&self, call: AdminCall) -> Result<AdminReply, AdminCallError> {
        panic!("a worker that takes no admin calls was sent {call:?}")
    }
}

#[tokio::test]
async fn a_link_is_asked_only_for_what_it_says_it_can_do() {
    let open = |address: &str| -> anyhow::Result<Arc<dyn WorkerLink>> {
        let role = if address.ends_with('1') { Role::Prefill } else { Role::Decode };
        Ok(Arc::new(InProcessWorker::new(address, role, None)))
    };
    let listed = StaticWorkers::new(2);
    let cluster = Cluster::with_links(&routing_args(ALWAYS), Box::new(open), Discovery::Static(listed.clone()));
    // The addresses are only names here, and nothing connects to them.
    for address in ["127.0.0.1:1", "127.0.0.1:2"] {
        listed.add(address.parse().unwrap());
    }
    timeout(TIMEOUT, listed.ready()).await.unwrap();
    let router = Router { cluster, listed };

    let mut reader = router.submit(&job(40, 1, 3));
    reader.end().await.unwrap();
    assert_eq!(reader.tokens, [[0, 1, 2]]);
    router.assert_metric(r#"baton_attempts_total{model="m",placement="local"} 1"#);
    assert!(router.cluster.view().await.workers.iter().all(|worker| worker.state == "ready"));
    let refusal = router.cluster.set_cordon("127.0.0.1:2", true).await.unwrap_err();
    assert_eq!(refusal.to_string(), "worker 127.0.0.1:2: it takes no admin calls");
}
