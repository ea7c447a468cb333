//! Entries as string values in Redis or Valkey, one round trip for each batch.

use std::io;
use std::time::{Duration, Instant};

use baton_kv::PageName;
use redis::{Client, Connection, FromRedisValue, Pipeline, RedisResult};

use crate::RedisUrl;
use crate::backend::Backend;

/// For connecting, and for each read and write.
const TIMEOUT: Duration = Duration::from_secs(2);
/// After losing the server, calls fail at once for this long.
const BACK_OFF: Duration = Duration::from_secs(1);

pub struct Server {
    url: RedisUrl,
    entry_bytes: usize,
    connection: Option<Connection>,
    lost: Option<Instant>,
}

fn key(name: &PageName) -> String {
    format!("baton:page:v1:{name}")
}

impl Server {
    /// Connects on first use: a server that is down at the start is a miss like any other.
    pub fn new(url: RedisUrl, entry_bytes: usize) -> Self {
        Self { url, entry_bytes, connection: None, lost: None }
    }

    fn connect(&self) -> RedisResult<Connection> {
        let settings = self.url.0.tcp_settings().clone().set_nodelay(true);
        let client = Client::open(self.url.0.clone().set_tcp_settings(settings))?;
        let connection = client.get_connection_with_timeout(TIMEOUT)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(connection)
    }

    fn query<T: FromRedisValue>(&mut self, commands: &Pipeline) -> io::Result<T> {
        if self.lost.is_some_and(|lost| lost.elapsed() < BACK_OFF) {
            return Err(io::Error::other("the server was lost a moment ago"));
        }
        let kept = self.connection.take();
        let is_fresh = kept.is_none();
        let outcome = kept.map_or_else(|| self.connect(), Ok).and_then(|mut connection| {
            let answer = commands.query(&mut connection)?;
            // Kept only after a success: an answer that comes late would be taken for the next one.
            self.connection = Some(connection);
            Ok(answer)
        });
        match outcome {
            // The server may have restarted, or closed an idle connection.
            Err(error) if !is_fresh && error.is_io_error() && !error.is_timeout() => self.query(commands),
            Err(error) => {
                self.lost = error.is_io_error().then(Instant::now);
                Err(io::Error::other(error))
            }
            Ok(answer) => Ok(answer),
        }
    }
}

impl Backend for Server {
    fn has(&mut self, names: &[PageName]) -> io::Result<Vec<bool>> {
        let mut commands = redis::pipe();
        for name in names {
            commands.cmd("STRLEN").arg(key(name));
        }
        Ok(self.query::<Vec<usize>>(&commands)?.into_iter().map(|length| length == self.entry_bytes).collect())
    }

    fn get(&mut self, names: &[PageName], take: &mut dyn FnMut(&[u8]) -> bool) -> io::Result<()> {
        let mut commands = redis::pipe();
        for name in names {
            // The range includes its end, so it shows a value that is too long.
            commands.cmd("GETRANGE").arg(key(name)).arg(0).arg(self.entry_bytes);
        }
        for entry in self.query::<Vec<Vec<u8>>>(&commands)? {
            if entry.is_empty() || !take(&entry) {
                break;
            }
        }
        Ok(())
    }

    fn set(&mut self, entries: &[(PageName, Vec<u8>)]) -> io::Result<()> {
        let mut commands = redis::pipe();
        for (name, entry) in entries {
            commands.cmd("SET").arg(key(name)).arg(&entry[..]).ignore();
        }
        self.query(&commands)
    }

    fn remove(&mut self, name: &PageName) -> io::Result<()> {
        self.query(redis::pipe().cmd("DEL").arg(key(name)).ignore())
    }
}
