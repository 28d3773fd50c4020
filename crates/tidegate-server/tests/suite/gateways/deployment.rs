//! A proxy, Tidegate and a backend, configured from the files in `deploy/`.

use std::net::{IpAddr, Ipv4Addr, TcpStream};

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};
use tidegate_testkit::{find_free_port, wait_until};

use super::backend::CountingServer;
use super::proxy::{Proxy, ProxyKind};
use crate::harness::{Server, TestDirectory};

pub struct Deployment {
    port: u16,
    proxy: Proxy,
    /// The relay between the proxy and Tidegate.
    relay: Option<CountingServer>,
    pub backend: CountingServer,
    pub tidegate: Server,
    pub directory: TestDirectory,
}

impl Deployment {
    pub fn start(kind: ProxyKind, rules: &str) -> Self {
        Self::start_with_edits(kind, rules, &[])
    }

    /// Starts the deployment, with `edits` applied to the proxy's files.
    pub fn start_with_edits(kind: ProxyKind, rules: &str, edits: &[(&str, &str)]) -> Self {
        let directory = TestDirectory::with_rules(rules);
        let tidegate = directory.serve_with("--envoy-listen 127.0.0.1:0");
        let address = if kind == ProxyKind::Envoy {
            crate::envoy::get_grpc_address(&tidegate)
        } else {
            &tidegate.address
        };
        let relay = CountingServer::relay_to(address.rsplit(':').next().unwrap().parse().unwrap());
        let backend = CountingServer::backend();
        let port = find_free_port();

        // Ports are replaced in two steps, because a new port may contain the digits of an old one.
        let old =
            [("8000", "<proxy>"), ("8080", "<relay>"), ("8081", "<relay>"), ("3000", "<site>")];
        let ports = [port, relay.port, backend.port].map(|port| port.to_string());
        let new = [("<proxy>", &*ports[0]), ("<relay>", &ports[1]), ("<site>", &ports[2])];
        let proxy = Proxy::start(kind, &[&old, &new[..], edits].concat());
        let mut deployment = Self { port, proxy, relay: Some(relay), backend, tidegate, directory };
        // Traefik listens before it has its routes.
        wait_until(|| {
            deployment.proxy.assert_running();
            let response = deployment.request(250, Method::GET, "/ready").send();
            response.is_ok_and(|response| response.status() != 404)
        });
        deployment
    }

    /// Returns the number of connections that the proxy has opened to Tidegate.
    pub fn connection_count(&self) -> usize {
        self.relay.as_ref().map_or(0, CountingServer::count)
    }

    /// Stops Tidegate and the relay, so that the proxy's connections are refused.
    pub fn stop_tidegate(&mut self) {
        self.tidegate.terminate();
        wait_until(|| TcpStream::connect(&self.tidegate.address).is_err());
        self.relay = None;
    }

    /// Builds a request from the address 127.0.0.`client`.
    pub fn request(&self, client: u8, method: Method, path: &str) -> RequestBuilder {
        let from = IpAddr::V4(Ipv4Addr::new(127, 0, 0, client));
        // With no roots to load, a client is cheap enough to build for each request.
        let client = Client::builder().no_proxy().tls_certs_only([]).local_address(from);
        client.build().unwrap().request(method, format!("http://127.0.0.1:{}{path}", self.port))
    }

    /// Sends a GET request from 127.0.0.2.
    pub fn get(&self, path: &str, headers: &[(&str, &str)]) -> Response {
        let request = self.request(2, Method::GET, path);
        headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .send()
            .unwrap()
    }

    pub fn get_status(&self, path: &str, headers: &[(&str, &str)]) -> u16 {
        self.get(path, headers).status().as_u16()
    }
}
