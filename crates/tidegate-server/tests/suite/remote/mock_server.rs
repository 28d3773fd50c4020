//! An HTTP server that sends a scripted response, which may be malformed.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

#[derive(Default)]
struct State {
    response: Vec<u8>,
    /// The head of each request.
    requests: Vec<String>,
}

pub struct MockServer {
    pub address: String,
    state: Arc<Mutex<State>>,
}

pub fn build_response(status: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let length = body.as_ref().len();
    let head =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
    [head.as_bytes(), body.as_ref()].concat()
}

impl MockServer {
    /// Starts a server that responds with `body`. `/moved` always redirects to `/rules`.
    pub fn start(body: impl AsRef<[u8]>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock =
            Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        mock.set_body(body);
        let state = Arc::downgrade(&mock.state);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let Some(state) = state.upgrade() else { return };
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                let mut state = state.lock().unwrap();
                let _ = match head.starts_with("GET /moved") {
                    true => stream.write_all(&build_response("302 Found\r\nlocation: /rules", "")),
                    false => stream.write_all(&state.response),
                };
                state.requests.push(head);
            }
        });
        mock
    }

    pub fn set_body(&self, body: impl AsRef<[u8]>) {
        self.set_response(build_response("200 OK", body));
    }

    pub fn set_response(&self, response: Vec<u8>) {
        self.state.lock().unwrap().response = response;
    }

    pub fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().requests.clone()
    }
}
