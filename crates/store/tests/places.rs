//! A folder and a Redis server, with access to their entries behind the store's back.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use baton_store::StoreConfig;
use tempfile::TempDir;

use crate::client::{Client, eventually, name};

pub trait Place: Sized {
    fn new() -> Self;
    fn config(&self) -> StoreConfig;
    fn read(&self, page: u8) -> Vec<u8>;
    fn write(&self, page: u8, entry: &[u8]);

    fn client(&self) -> Client {
        Client::open(self.config()).unwrap()
    }
}

pub struct Folder {
    pub root: TempDir,
    pub max_bytes: u64,
}

impl Folder {
    pub fn path(&self, page: u8) -> PathBuf {
        self.root.path().join(format!("v1/{page:02x}/{}", name(page)))
    }
}

impl Place for Folder {
    fn new() -> Self {
        Self { root: TempDir::new().unwrap(), max_bytes: 1 << 30 }
    }

    fn config(&self) -> StoreConfig {
        StoreConfig::Folder { path: self.root.path().into(), max_bytes: self.max_bytes }
    }

    fn read(&self, page: u8) -> Vec<u8> {
        std::fs::read(self.path(page)).unwrap()
    }

    fn write(&self, page: u8, entry: &[u8]) {
        std::fs::create_dir_all(self.path(page).parent().unwrap()).unwrap();
        std::fs::write(self.path(page), entry).unwrap();
    }
}

pub struct Server {
    pub process: Child,
    folder: TempDir,
}

impl Server {
    pub fn url(&self, password: &str) -> String {
        format!("unix://{}?pass={password}", self.folder.path().join("socket").display())
    }

    pub fn run<T: redis::FromRedisValue>(&self, command: &redis::Cmd) -> T {
        command.query(&mut self.connect().unwrap()).unwrap()
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Starts it again, empty.
    pub fn restart(&mut self) {
        self.kill();
        self.process = Self::spawn(&self.folder);
        eventually("Redis answers", || self.connect().is_ok());
    }

    fn connect(&self) -> redis::RedisResult<redis::Connection> {
        redis::Client::open(self.url("secret"))?.get_connection()
    }

    fn spawn(folder: &TempDir) -> Child {
        Command::new("redis-server")
            .args(["--port", "0", "--save", "", "--requirepass", "secret", "--unixsocket", "socket"])
            .current_dir(folder)
            .stdout(Stdio::null())
            .spawn()
            .expect("these tests need redis-server")
    }
}

impl Place for Server {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let server = Self { process: Self::spawn(&folder), folder };
        eventually("Redis answers", || server.connect().is_ok());
        server
    }

    fn config(&self) -> StoreConfig {
        StoreConfig::Redis(self.url("secret").parse().unwrap())
    }

    fn read(&self, page: u8) -> Vec<u8> {
        self.run(redis::cmd("GET").arg(format!("baton:page:v1:{}", name(page))))
    }

    fn write(&self, page: u8, entry: &[u8]) {
        self.run(redis::cmd("SET").arg(format!("baton:page:v1:{}", name(page))).arg(entry))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
