//! The servers under test. Each listens on loopback, is pinned to core 0, and is killed on drop.

use std::ffi::OsStr;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tempfile::TempDir;
use tidegate_bench::{HIGH_LIMIT, run_on_core};

use tidegate_testkit::{Redis, find_free_port};

pub struct Server {
    pub address: SocketAddr,
    process: Child,
    pub directory: TempDir,
}

/// The protocol of the port that receives the load.
pub enum Protocol {
    Http,
    Grpc,
}

pub fn locate_tidegate_binary() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("tidegate"))
}

/// Starts a Redis server that is pinned to `core`.
pub fn start_redis_on_core(core: usize) -> Result<Redis> {
    run_on_core(core, || Ok(Redis::start()))
}

impl Server {
    /// Writes `config` to the file `config` in a temporary directory, and runs `program` there.
    /// `PORT` in the file and in `arguments` is replaced with a free port.
    pub fn start(program: impl AsRef<OsStr>, arguments: &str, config: &str) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let port = find_free_port();
        let substitute_port = |text: &str| text.replace("PORT", &port.to_string());
        std::fs::write(directory.path().join("config"), substitute_port(config))?;
        let mut command = Command::new("taskset");
        command
            .args(["-c", "0"])
            .arg(&program)
            .args(substitute_port(arguments).split(' '))
            .env_remove("TIDEGATE_ADMIN_TOKEN")
            .current_dir(&directory);
        let process = command.stdout(Stdio::null()).spawn()?;
        let server = Self { address: ([127, 0, 0, 1], port).into(), process, directory };
        let start = Instant::now();
        while TcpStream::connect(server.address).is_err() {
            ensure!(
                start.elapsed().as_secs() < 10,
                "{} did not start listening within 10 s",
                program.as_ref().display()
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }

    pub fn start_tidegate(store: &str) -> Result<Self> {
        Self::start_tidegate_with_rules(&format!(
            "store: {{ url: '{store}' }}\nrules: [{{ name: api, by: key, limit: {HIGH_LIMIT}/1h }}]"
        ))
    }

    pub fn start_tidegate_with_rules(rules: &str) -> Result<Self> {
        let arguments = "serve --config config --listen 127.0.0.1:PORT --log warn";
        let server = Self::start(locate_tidegate_binary()?, arguments, rules)?;
        // The server listens before it is ready, so wait for a response.
        crate::load::send_get(server.address, "/health")?;
        Ok(server)
    }

    pub fn read_admin_token(&self) -> Result<String> {
        let token =
            std::fs::read_to_string(self.directory.path().join("tidegate-data/admin-token"))?;
        Ok(token.trim().to_owned())
    }

    pub fn start_throttlecrab() -> Result<Self> {
        Self::start(
            "throttlecrab-server",
            "--http --http-host 127.0.0.1 --http-port PORT --log-level warn",
            "",
        )
    }

    /// `return` would respond before `limit_req` runs; `empty_gif` is the cheapest handler that
    /// runs after it.
    pub fn start_nginx() -> Result<Self> {
        let config = "daemon off; master_process off; pid pid; events { worker_connections 1024; }
            http {
              access_log off; keepalive_requests 100000000;
              client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
              limit_req_zone $arg_key zone=keys:16m rate=1000000r/s;
              server { listen 127.0.0.1:PORT; location / { limit_req zone=keys burst=1000000 nodelay; empty_gif; } }
            }";
        Self::start("nginx", "-p . -c config -e stderr", config)
    }

    pub fn start_limitador(binary: &Path, storage: &str, protocol: Protocol) -> Result<Self> {
        let variables = r#"["descriptors[0].key"]"#;
        let limits = format!(
            "[{{ namespace: bench, max_value: {HIGH_LIMIT}, seconds: 3600, conditions: [], variables: {variables} }}]"
        );
        let ports = match protocol {
            Protocol::Http => format!("-p {} -P PORT", find_free_port()),
            Protocol::Grpc => format!("-p PORT -P {}", find_free_port()),
        };
        let arguments = format!("-b 127.0.0.1 -B 127.0.0.1 {ports} ./config {storage}");
        Self::start(std::path::absolute(binary)?, &arguments, &limits)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
