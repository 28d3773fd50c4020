//! A TCP proxy on loopback that can drop replies, stall or change its target.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

/// A proxy that forwards connections until the process exits.
pub struct Proxy {
    port: u16,
    controls: Arc<Controls>,
}

struct Controls {
    target: AtomicU16,
    drops_replies: AtomicBool,
    is_stalled: AtomicBool,
    clients: Mutex<Vec<TcpStream>>,
    read_count: AtomicU64,
    /// The reply to the next command that ends with this suffix and an optional NUL is dropped.
    drop_suffix: Mutex<Option<&'static str>>,
}

impl Proxy {
    /// Starts a proxy to the port `target` on 127.0.0.1.
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let controls = Arc::new(Controls {
            target: target.into(),
            drops_replies: false.into(),
            is_stalled: false.into(),
            clients: Mutex::default(),
            read_count: 0.into(),
            drop_suffix: None.into(),
        });
        let proxy =
            Self { port: listener.local_addr().unwrap().port(), controls: controls.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let controls = controls.clone();
                controls.clients.lock().unwrap().extend(client.try_clone());
                thread::spawn(move || {
                    let _ = forward_connection(&client, &controls);
                    client.shutdown(Shutdown::Both)
                });
            }
        });
        proxy
    }

    /// Returns the proxy's port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Forwards the next command that ends with `suffix`, and then closes its connection instead of
    /// forwarding the reply.
    pub fn drop_next_reply_to(&self, suffix: &'static str) {
        *self.controls.drop_suffix.lock().unwrap() = Some(suffix);
    }

    /// Returns whether the command of [`drop_next_reply_to`](Self::drop_next_reply_to) has arrived.
    pub fn has_dropped_reply(&self) -> bool {
        self.controls.drop_suffix.lock().unwrap().is_none()
    }

    /// Returns the number of reads in which the proxy has received data from clients.
    pub fn commands(&self) -> u64 {
        self.controls.read_count.load(SeqCst)
    }

    /// Returns the proxy's address as a Redis URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Sends new connections to the port `target`, like a changed DNS record. Open connections are
    /// not affected.
    pub fn set_target(&self, target: u16) {
        self.controls.target.store(target, SeqCst);
    }

    /// While `is_stalled`, forwards nothing in either direction, as if the server's process were
    /// stopped.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.controls.is_stalled.store(is_stalled, SeqCst);
    }

    /// Closes every open connection, as a server does with idle ones.
    pub fn close_connections(&self) {
        for client in self.controls.clients.lock().unwrap().drain(..) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// While `should_drop`, forwards each command, and then closes its connection instead of forwarding
    /// the reply.
    pub fn drop_replies(&self, should_drop: bool) {
        self.controls.drops_replies.store(should_drop, SeqCst);
    }
}

impl Controls {
    /// Blocks while the proxy is stalled. Always returns true, for use in a loop condition.
    fn wait_until_resumed(&self) -> bool {
        while self.is_stalled.load(SeqCst) {
            thread::sleep(std::time::Duration::from_millis(2));
        }
        true
    }
}

fn forward_connection(mut client: &TcpStream, controls: &Controls) -> io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", controls.target.load(SeqCst)))?;
    [client, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
    let (mut from_client, mut server) = (client, &server);
    let should_drop_reply = &AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = [0; 16 << 10];
            while let Ok(length @ 1..) = from_client.read(&mut buffer)
                && controls.wait_until_resumed()
            {
                controls.read_count.fetch_add(1, SeqCst);
                let command = buffer[..length].strip_suffix(&[0]).unwrap_or(&buffer[..length]);
                let has_suffix = |suffix: &mut &str| command.ends_with(suffix.as_bytes());
                should_drop_reply.fetch_or(
                    controls.drop_suffix.lock().unwrap().take_if(has_suffix).is_some(),
                    SeqCst,
                );
                { server }.write_all(&buffer[..length])?;
            }
            server.shutdown(Shutdown::Both)
        });
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = server.read(&mut buffer)
            && controls.wait_until_resumed()
            && !controls.drops_replies.load(SeqCst)
            && !should_drop_reply.load(SeqCst)
            && client.write_all(&buffer[..length]).is_ok()
        {}
        client.shutdown(Shutdown::Both)
    })
}
