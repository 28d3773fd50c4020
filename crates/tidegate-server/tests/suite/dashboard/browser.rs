//! Headless Chromium, driven over WebDriver.

use std::process::{Child, Command, Stdio};

use reqwest::blocking::Client;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate_testkit::{find_free_port, wait_until};

use super::TOKEN;
use crate::harness::Server;

/// WebDriver's names for keys.
pub const ENTER: &str = "\u{e007}";
pub const TAB: &str = "\u{e004}";

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --disable-dev-shm-usage \
    --no-proxy-server --window-size=1280,900";

pub struct Browser {
    driver: Child,
    client: Client,
    session: String,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let port = find_free_port();
        let profile = tempfile::tempdir().unwrap();
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).stdout(Stdio::null()).stderr(Stdio::null());
        let driver = command.spawn().expect("chromedriver is on the path");
        let client = Client::builder().no_proxy().timeout(None).build().unwrap();
        let root = format!("http://127.0.0.1:{port}");
        let mut flags = Vec::from_iter(FLAGS.split(' ').map(String::from));
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        flags.push(format!("--user-data-dir={}", profile.path().display()));
        // Chromium will not start as root with its sandbox.
        flags.extend(rustix::process::geteuid().is_root().then(|| "--no-sandbox".into()));

        let mut browser =
            Self { driver, client, session: format!("{root}/session"), _profile: profile };
        wait_until(|| browser.client.get(format!("{root}/status")).send().is_ok());
        let capabilities = json!({
            "goog:chromeOptions": { "args": flags },
            "goog:loggingPrefs": { "browser": "WARNING" },
        });
        let started = browser.send("", json!({ "capabilities": { "alwaysMatch": capabilities } }));
        browser.session += &format!("/{}", started["sessionId"].as_str().unwrap());
        browser
    }

    pub fn start_signed_in(server: &Server) -> Self {
        let browser = Self::start();
        browser.open(server, "/dashboard");
        browser.submit("[name=token]", TOKEN);
        browser
    }

    fn try_to_send(&self, command: &str, body: Value) -> Result<Value, Value> {
        let response =
            self.client.post(format!("{}{command}", self.session)).json(&body).send().unwrap();
        let is_success = response.status().is_success();
        let value = response.json::<Value>().unwrap()["value"].take();
        if is_success { Ok(value) } else { Err(value) }
    }

    #[track_caller]
    fn send(&self, command: &str, body: Value) -> Value {
        match self.try_to_send(command, body.clone()) {
            Ok(value) => value,
            Err(error) => panic!("{command} {body}: {}", error["message"]),
        }
    }

    pub fn open(&self, server: &Server, path: &str) {
        self.send("/url", json!({ "url": format!("http://{}{path}", server.address) }));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.send("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Returns the visible text of `selector`, with whitespace collapsed.
    #[track_caller]
    pub fn get_text(&self, selector: &str) -> String {
        let text =
            self.evaluate(&format!("document.querySelector({})?.innerText", json!(selector)));
        Vec::from_iter(text.as_str().unwrap_or_default().split_whitespace()).join(" ")
    }

    #[track_caller]
    pub fn assert_text(&self, selector: &str, expected: &str) {
        let text = self.get_text(selector);
        assert!(
            text.contains(expected),
            "no `{expected}` in `{text}`, on {}",
            self.get_text("main")
        );
    }

    /// Waits until `selector` contains `expected`, without reloading the page.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, expected: &str) {
        wait_until(|| self.get_text(selector).contains(expected));
    }

    #[track_caller]
    fn act_on(&self, selector: &str, action: &str, body: Value) {
        // A live page may replace the element between finding it and using it.
        for _ in 0..20 {
            let found =
                self.send("/element", json!({ "using": "css selector", "value": selector }));
            let id =
                found.as_object().and_then(|element| element.values().next()?.as_str()).unwrap();
            match self.try_to_send(&format!("/element/{id}/{action}"), body.clone()) {
                Ok(_) => return,
                Err(error) => assert_eq!(error["error"], "stale element reference", "{error}"),
            }
        }
        panic!("`{selector}` was stale in 20 attempts");
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        // WebDriver would scroll the element only to the edge, where the mobile menu covers it.
        let element = format!("document.querySelector({})", json!(selector));
        self.evaluate(&format!("{element}?.scrollIntoView({{ block: 'center' }})"));
        self.act_on(selector, "click", json!({}));
    }

    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.act_on(selector, "clear", json!({}));
        self.act_on(selector, "value", json!({ "text": text }));
    }

    /// Sends `keys` to the focused element.
    pub fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|event| json!({ "type": event, "value": key }))
        });
        let keyboard =
            json!({ "type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes) });
        self.send("/actions", json!({ "actions": [keyboard] }));
    }

    /// Runs `action`, and waits for the navigation that it causes.
    #[track_caller]
    pub fn wait_for_navigation(&self, action: impl FnOnce()) {
        self.evaluate("window.isOld = true");
        action();
        let script = json!({ "script": "return !window.isOld && document.readyState == 'complete'", "args": [] });
        wait_until(|| self.try_to_send("/execute/sync", script.clone()) == Ok(true.into()));
    }

    /// Clicks a link or a form's button.
    #[track_caller]
    pub fn click_and_wait(&self, selector: &str) {
        self.wait_for_navigation(|| self.click(selector));
    }

    #[track_caller]
    pub fn submit(&self, selector: &str, text: &str) {
        self.wait_for_navigation(|| self.fill(selector, &format!("{text}{ENTER}")));
    }

    pub fn emulate_phone(&self) {
        let screen = json!({ "width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": true });
        self.send(
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": screen }),
        );
    }

    /// Returns script errors and content security policy violations.
    pub fn read_console_errors(&self) -> Vec<Value> {
        let log = self.send("/se/log", json!({ "type": "browser" }));
        log.as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["source"] != "network")
            .cloned()
            .collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.delete(&self.session).send();
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
