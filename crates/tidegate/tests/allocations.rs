//! Decisions in memory allocate nothing once their counters exist. This is a binary of its own, as
//! it replaces the global allocator.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::SocketAddr;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use allocation_counter::measure;
use http::{Request, Response};
use tidegate::{
    Check, Gate, Identity, Limiter, ManualClock, PlanSource, RateLimited, SourceError, Subject,
    rate_limit,
};
use tower_layer::Layer;
use tower_service::Service;

const RULES: &str = "
response: { headers: [] }
exempt: [{ path: /health }]
deny: [{ ip: 203.0.113.0/24 }]
rules:
  - { name: address, by: ip, limit: 1000/1m, match: { path: /api/** } }
  - { name: login, by: ip, limit: 5/1m, match: { path: /login } }
  - name: orders
    by: [user, method]
    limit: [100/1s, 10000/month]
    plans: { pro: [500/1s, 50000/month] }
    match: { path: '/api/orders/{id}' }
    ban: { after: 3/10m, for: 1h }
  - { name: exports, by: user, limit: 1/1h, match: { path: /api/exports/** } }
  - { name: tenant, by: tenant, limit: 5000/1m, algorithm: sliding-window-counter }
";

struct Plans;

impl PlanSource for Plans {
    const ATTRIBUTES: &[&str] = &["user"];

    async fn subject(&self, _: &str, _: &str) -> Result<Option<Subject>, SourceError> {
        Ok(Some(Subject::on_plan("pro").with_override("orders", ["700/1s"])))
    }
}

fn create_builder() -> tidegate::GateBuilder {
    let policy = tidegate::config::Reader::default().yaml(RULES).unwrap().policy;
    Gate::builder().policy(policy).clock(ManualClock::default())
}

fn create_check(path: &str) -> Check<'_> {
    let check = Check::new().with("ip", "192.0.2.1").with("method", "GET").with("path", path);
    check.with("user", "alice").with("tenant", "acme")
}

/// Returns the output of `future`, which must not wait.
fn poll_ready<F: Future>(future: F) -> F::Output {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the decision waited"),
    }
}

/// Returns the number of allocations in the second call of `decide`.
fn count_allocations(mut decide: impl FnMut()) -> u64 {
    decide();
    measure(decide).count_total
}

#[test]
fn limiter_does_not_allocate() {
    for limits in [&["100/1m"][..], &["100/1m", "1000/1h"], &["100/1m", "1000/month"]] {
        let limiter = Limiter::new(tidegate::Limit::stack(limits, Default::default()).unwrap());
        assert_eq!(count_allocations(|| assert!(limiter.check("alice").is_allowed())), 0);
    }
}

#[test]
fn gate_does_not_allocate() {
    let mut builder = create_builder();
    let metrics = builder.metrics();
    let gate = builder.build();
    for (path, is_allowed) in [("/api/orders/7", true), ("/health", true), ("/api/exports", false)]
    {
        let decide = || poll_ready(gate.check(&create_check(path))).unwrap().is_allowed();
        decide();
        assert_eq!(count_allocations(|| assert_eq!(decide(), is_allowed)), 0, "{path}");
    }
    assert_eq!(metrics.decisions(), 9);
}

#[tokio::test]
async fn cached_subject_does_not_allocate() {
    let gate = create_builder().plan_source(Plans).build();
    let check = create_check("/api/orders/7");
    assert_eq!(gate.check(&check).await.unwrap().limit(), Some(700));
    let decide = || assert_eq!(poll_ready(gate.check(&check)).unwrap().limit(), Some(700));
    assert_eq!(count_allocations(decide), 0);
}

#[derive(Clone)]
struct EmptyService;

impl Service<Request<()>> for EmptyService {
    type Response = Response<()>;
    type Error = Infallible;
    type Future = Ready<Result<Response<()>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        ready(Ok(Response::new(())))
    }
}

#[test]
fn tower_layer_does_not_allocate() {
    let mut service = create_builder().build().layer().layer(EmptyService);
    let request = Request::get("/api/orders/7")
        .extension(SocketAddr::from(([192, 0, 2, 1], 443)))
        .extension(Identity::user("alice").with("tenant", "acme"));
    let mut requests = vec![request.body(()).unwrap(); 2];
    let decide = || {
        assert_eq!(poll_ready(service.call(requests.pop().unwrap())).unwrap().status(), 200);
    };
    assert_eq!(count_allocations(decide), 0);
}

#[test]
fn attribute_does_not_allocate() {
    #[rate_limit("100/1m", "1000/1h", key = user)]
    async fn send_code(user: &str) -> Result<(), RateLimited> {
        Ok(())
    }
    assert_eq!(count_allocations(|| poll_ready(send_code("alice")).unwrap()), 0);
}
