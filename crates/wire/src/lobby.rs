//! Accepts connections in such a way that idle ones cannot keep a liveness probe out.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

/// The least time that a connection gets. Any more would leave a probe waiting long behind a queue of idle ones.
const GRACE: Duration = Duration::from_millis(20);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// A bounded set of connections that always admits one more, by closing the oldest. Dropping it closes them all.
pub struct Lobby {
    capacity: usize,
    connections: VecDeque<Admitted>,
}

struct Admitted {
    arrived: Instant,
    /// Dropping this closes the connection.
    stay: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Lobby {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, connections: VecDeque::new() }
    }

    /// Runs `connection` as a task, once the file of the one that it displaces is closed.
    pub async fn admit(&mut self, connection: impl Future<Output = ()> + Send + 'static) {
        self.connections.retain(|admitted| !admitted.task.is_finished());
        if self.connections.len() >= self.capacity
            && let Some(Admitted { arrived, stay, task }) = self.connections.pop_front()
        {
            if arrived.elapsed() < GRACE {
                sleep_until(arrived + GRACE).await;
            }
            drop(stay);
            let _ = task.await;
        }
        let (stay, leave) = oneshot::channel();
        let task = tokio::spawn(async {
            // The connection comes first, so that a request that has arrived is still answered.
            tokio::select! {
                biased;
                () = connection => {}
                _ = leave => {}
            }
        });
        self.connections.push_back(Admitted { arrived: Instant::now(), stay, task });
    }
}

/// Accepts a connection and turns off Nagle's delay on it. Errors, such as a lack of files, are waited out.
pub async fn next_connection(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) if socket.set_nodelay(true).is_ok() => return socket,
            Err(error) if error.kind() != io::ErrorKind::ConnectionAborted => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(PAUSE_AFTER_ERROR).await;
            }
            _ => {}
        }
    }
}
