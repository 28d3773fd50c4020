//! An HTTP client for one instance.

use std::net::SocketAddr;

use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

pub const PASSWORD: &str = "low tide at noon";

pub struct Client {
    http: reqwest::Client,
    address: SocketAddr,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

pub async fn send(request: RequestBuilder) -> Response {
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    let headers = response.headers().clone();
    Response { status, headers, text: response.text().await.unwrap() }
}

impl Response {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.headers["content-type"], "application/json", "{self:?}");
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub fn parse_header(&self, header: &str) -> u64 {
        self.headers[header].to_str().unwrap().parse().unwrap()
    }

    /// Asserts the status and the JSON fields of an error, and returns its description.
    #[track_caller]
    pub fn assert_error(&self, status: &str) -> String {
        assert_eq!(self.status.to_string(), status[..3], "{self:?}");
        let description = self.json()["Description"].as_str().unwrap().to_owned();
        assert_eq!(self.json(), json!({ "Status": status, "Description": description }));
        description
    }
}

impl Client {
    pub fn new(address: SocketAddr) -> Self {
        Self { http: reqwest::Client::builder().no_proxy().build().unwrap(), address }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("http://{}{path}", self.address))
    }

    pub async fn get(&self, path: &str) -> Response {
        send(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Response {
        send(self.request(Method::POST, path).json(&body)).await
    }

    pub async fn find_plan_id(&self, name: &str) -> String {
        let plans = self.get("/api/v1/plan").await.json();
        let plan = plans.as_array().unwrap().iter().find(|plan| plan["Name"] == name).unwrap();
        plan["Id"].as_str().unwrap().to_owned()
    }

    pub async fn register(&self, email: &str, plan: &str) -> Response {
        let find_plan_id = self.find_plan_id(plan).await;
        let body = json!({ "EmailId": email, "Password": PASSWORD, "PlanId": find_plan_id });
        self.post("/api/v1/user", body).await
    }

    pub async fn log_in(&self, email: &str, password: &str) -> Response {
        self.post("/api/v1/auth/login", json!({ "EmailId": email, "Password": password })).await
    }

    /// Registers, logs in, and returns the access token.
    pub async fn sign_up(&self, email: &str, plan: &str) -> String {
        assert_eq!(self.register(email, plan).await.status, 201);
        self.log_in(email, PASSWORD).await.json()["AccessToken"].as_str().unwrap().to_owned()
    }

    pub async fn put_plan(&self, token: &str, body: Value) -> Response {
        send(self.request(Method::PUT, "/api/v1/plan").bearer_auth(token).json(&body)).await
    }

    pub async fn change_plan(&self, token: &str, plan: &str) {
        let response =
            self.put_plan(token, json!({ "PlanId": self.find_plan_id(plan).await })).await;
        assert_eq!((response.status, &response.json()["Name"]), (200, &json!(plan)));
    }

    pub async fn get_joke(&self, token: &str) -> Response {
        send(self.request(Method::GET, "/api/v1/joke").bearer_auth(token)).await
    }

    /// Asserts that exactly `expected_count` requests are admitted, and returns the refusal that follows.
    pub async fn assert_remaining_jokes(&self, token: &str, expected_count: u64) -> Response {
        for remaining in (0..expected_count).rev() {
            let response = self.get_joke(token).await;
            assert_eq!(
                (response.status, response.parse_header("x-rate-limit-remaining")),
                (200, remaining)
            );
        }
        let refusal = self.get_joke(token).await;
        assert_eq!(
            refusal.assert_error("429 TOO_MANY_REQUESTS"),
            "API request limit linked to your current plan has been exhausted."
        );
        refusal
    }
}
