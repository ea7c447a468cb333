//! Keeps entries as string values in Redis or Valkey, with one round trip for each batch.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use baton_kv::PageName;
use redis::{Client, Connection, FromRedisValue, InfoDict, Pipeline, RedisResult};

use crate::RedisUrl;
use crate::backend::StoreBackend;

/// This bounds connecting, and each read and write.
const TIMEOUT: Duration = Duration::from_secs(2);
/// After losing the server, calls fail at once for this long.
const BACK_OFF: Duration = Duration::from_secs(1);
/// Hosted servers default to `volatile-lru`, which evicts only keys that expire.
const EXPIRY_SECONDS: u64 = 30 * 24 * 3600;

pub struct RedisBackend {
    url: RedisUrl,
    entry_bytes: usize,
    connection: Option<Connection>,
    lost: Option<Instant>,
}

fn key(name: &PageName) -> String {
    format!("baton:page:v1:{name}")
}

impl RedisBackend {
    /// Connects on first use: a server that is down at the start is a miss like any other.
    pub fn new(url: RedisUrl, entry_bytes: usize) -> Self {
        Self { url, entry_bytes, connection: None, lost: None }
    }

    fn connect(&self) -> RedisResult<Connection> {
        let settings = self.url.0.tcp_settings().clone().set_nodelay(true);
        // Naming the library takes two more replies, and a frozen server costs the timeout for each.
        let greeting = self.url.0.redis_settings().clone().set_skip_set_lib_name();
        let client = Client::open(self.url.0.clone().set_tcp_settings(settings).set_redis_settings(greeting))?;
        let connection = client.get_connection_with_timeout(TIMEOUT)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(connection)
    }

    fn query<T: FromRedisValue>(&mut self, commands: &Pipeline) -> io::Result<Vec<T>> {
        if self.lost.is_some_and(|lost| lost.elapsed() < BACK_OFF) {
            return Err(io::Error::other("the server was lost a moment ago"));
        }
        let kept = self.connection.take();
        let is_fresh = kept.is_none();
        let outcome = kept.map_or_else(|| self.connect(), Ok).and_then(|mut connection| {
            let answer = exchange(&mut connection, commands)?;
            // The connection is kept only after a success, since a late answer would be taken for the next one.
            self.connection = Some(connection);
            Ok(answer)
        });
        match outcome {
            // The server may have restarted, or closed an idle connection.
            Err(error) if !is_fresh && error.is_io_error() && !error.is_timeout() => self.query(commands),
            Err(error) => {
                self.lost = error.is_io_error().then(Instant::now);
                if error.is_timeout() {
                    return Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {TIMEOUT:?}")));
                }
                Err(io::Error::other(error))
            }
            Ok(answer) => Ok(answer),
        }
    }
}

/// Sends the commands, and stops at the first failure. `Pipeline::query` would go on, and wait out the timeout for each
/// reply.
fn exchange<T: FromRedisValue>(connection: &mut Connection, commands: &Pipeline) -> RedisResult<Vec<T>> {
    connection.send_packed_command(&commands.get_packed_pipeline())?;
    (0..commands.len()).map(|_| Ok(T::from_redis_value(connection.recv_response()?.extract_error()?)?)).collect()
}

impl StoreBackend for RedisBackend {
    fn has(&mut self, names: &[PageName]) -> io::Result<Vec<bool>> {
        let mut commands = redis::pipe();
        for name in names {
            commands.cmd("STRLEN").arg(key(name));
        }
        Ok(self.query::<usize>(&commands)?.into_iter().map(|length| length == self.entry_bytes).collect())
    }

    fn get(&mut self, names: &[PageName], take: &mut dyn FnMut(&[u8]) -> bool) -> io::Result<()> {
        let mut commands = redis::pipe();
        for name in names {
            // The range includes its end, so it shows a value that is too long.
            commands.cmd("GETRANGE").arg(key(name)).arg(0).arg(self.entry_bytes);
        }
        for entry in self.query::<Vec<u8>>(&commands)? {
            if entry.is_empty() || !take(&entry) {
                break;
            }
        }
        Ok(())
    }

    fn set(&mut self, entries: &[(PageName, Vec<u8>)]) -> io::Result<()> {
        let mut commands = redis::pipe();
        for (name, entry) in entries {
            commands.cmd("SET").arg(key(name)).arg(&entry[..]).arg("EX").arg(EXPIRY_SECONDS);
        }
        self.query::<()>(&commands).map(drop)
    }

    fn remove(&mut self, name: &PageName) -> io::Result<()> {
        self.query::<()>(redis::pipe().cmd("DEL").arg(key(name))).map(drop)
    }
}

/// What a server does when it is full.
#[derive(Debug, PartialEq, Eq)]
pub struct RedisMemory {
    /// The server's `maxmemory`, where 0 means no limit.
    pub max_bytes: u64,
    pub policy: String,
}

/// Writes, finds, reads and removes one small entry. Gives the server's memory settings, if it tells them.
pub fn check_redis(url: RedisUrl) -> io::Result<Option<RedisMemory>> {
    let mut name = PageName([0; 32]);
    name.0[..16].copy_from_slice(&SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_le_bytes());
    let trial = b"a trial entry";
    let (mut server, mut read) = (RedisBackend::new(url, trial.len()), Vec::new());
    server.set(&[(name, trial.to_vec())])?;
    let found = server.has(&[name])?;
    server.get(&[name], &mut |entry| {
        read = entry.to_vec();
        true
    })?;
    server.remove(&name)?;
    if found != [true] || read != trial {
        return Err(io::Error::other("an entry that was just written did not come back"));
    }
    let info = server.query::<InfoDict>(redis::pipe().cmd("INFO").arg("memory")).unwrap_or_default();
    let memory = |info: &InfoDict| {
        Some(RedisMemory { max_bytes: info.get("maxmemory")?, policy: info.get("maxmemory_policy")? })
    };
    Ok(info.first().and_then(memory))
}
