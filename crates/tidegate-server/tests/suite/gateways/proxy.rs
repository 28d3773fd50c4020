//! A real proxy, run on its files from `deploy/`.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};

use tempfile::TempDir;

use crate::services::{ROOT, read_repository_file};

/// The equivalent of Debian's nginx.conf for a file in conf.d, with one process and one directory.
const NGINX_MAIN: &str = "daemon off; master_process off; pid pid; events {}
    http {
      access_log off; include nginx.conf;
      client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    }";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyKind {
    Nginx,
    Caddy,
    Traefik,
    Envoy,
}

pub struct Proxy {
    process: Child,
    directory: TempDir,
}

pub fn read_deploy_file(name: &str) -> String {
    read_repository_file(&format!("deploy/{name}"))
}

impl Proxy {
    /// Starts the proxy, after applying each `(old, new)` replacement in `edits` to its files.
    pub fn start(kind: ProxyKind, edits: &[(&str, &str)]) -> Self {
        let (files, program, arguments): (&[_], _, _) = match kind {
            ProxyKind::Nginx => (&["nginx.conf"], "nginx", "-p . -c main.conf -e stderr"),
            ProxyKind::Caddy => (&["Caddyfile"], "caddy", "run --config Caddyfile"),
            ProxyKind::Traefik => (
                &["traefik/traefik.yaml", "traefik/routes.yaml"],
                "traefik",
                "--configFile traefik.yaml",
            ),
            ProxyKind::Envoy => (
                &["envoy.yaml"],
                "envoy",
                "--config-path envoy.yaml --disable-hot-restart --concurrency 1 --log-level warn",
            ),
        };
        let directory = tempfile::tempdir().unwrap();
        let path_of = |name: &str| directory.path().join(Path::new(name).file_name().unwrap());
        for name in files {
            let start_with_edits = edits
                .iter()
                .fold(read_deploy_file(name), |text, (old, new)| text.replace(old, new));
            fs::write(path_of(name), start_with_edits).unwrap();
        }
        fs::write(path_of("main.conf"), NGINX_MAIN).unwrap();

        let log = fs::File::create(path_of("log")).unwrap();
        let path =
            format!("{ROOT}/target/gateways/bin:{}:/usr/sbin", std::env::var("PATH").unwrap());
        let mut command = Command::new(program);
        command.args(arguments.split(' ')).current_dir(&directory);
        command.env_clear().env("PATH", path).env("HOME", directory.path());
        let process = (command.stdout(log.try_clone().unwrap()).stderr(log).spawn())
            .unwrap_or_else(|error| panic!("{program}: {error}; run scripts/install-gateways"));
        Self { process, directory }
    }

    pub fn assert_running(&mut self) {
        assert!(self.process.try_wait().unwrap().is_none(), "the proxy has exited");
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!(
                "{}",
                fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
            );
        }
    }
}
