//! The tower layer, for axum, hyper and tonic.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Extensions, HeaderMap, Method, Request, Response, Uri};
use http_body_util::{Either, Full};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::middleware::{Middleware, REQUEST_CONTEXT, RequestContext};
use super::{HeldBody, HttpRequest, Identity, RateLimit, RateLimited};
use crate::runtime::BoxFuture;

/// The inner service's body, or a refusal's.
pub type ResponseBody<B> = Either<HeldBody<B>, Full<Bytes>>;
type Outcome<B, E> = Result<Response<ResponseBody<B>>, E>;

impl<S> Layer<S> for RateLimit {
    type Service = RateLimitService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimitService { middleware: self.0.clone(), inner }
    }
}

/// A service behind a [`RateLimit`].
#[derive(Clone)]
pub struct RateLimitService<S> {
    middleware: Arc<Middleware>,
    inner: S,
}

impl<S: fmt::Debug> fmt::Debug for RateLimitService<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitService").field("inner", &self.inner).finish_non_exhaustive()
    }
}

impl<S> RateLimitService<S> {
    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns a mutable reference to the inner service.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Consumes `self`, and returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, RequestBody, B> Service<Request<RequestBody>> for RateLimitService<S>
where
    S: Service<Request<RequestBody>, Response = Response<B>, Future: Send> + Clone + Send + 'static,
    RequestBody: Send + 'static,
{
    type Response = Response<ResponseBody<B>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, B, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        let view = RequestView::new(&request);
        let state = match self.middleware.try_admit(&view) {
            Some(Ok(context)) if context.delay().is_zero() => {
                State::Admitted { future: self.inner.call(request), context }
            }
            Some(Err(rejection)) => {
                State::Refused { response: Some(build_response(rejection, &view)) }
            }
            result => {
                State::Waiting { future: self.call_async(request, result.and_then(Result::ok)) }
            }
        };
        ResponseFuture { state }
    }
}

impl<S: Clone + Send + 'static> RateLimitService<S> {
    /// Serves a request that waits for its decision or, if it has a `context`, only for its delay.
    #[inline(never)]
    fn call_async<RequestBody: Send + 'static, B>(
        &mut self,
        request: Request<RequestBody>,
        context: Option<RequestContext>,
    ) -> BoxFuture<'static, Outcome<B, S::Error>>
    where
        S: Service<Request<RequestBody>, Response = Response<B>, Future: Send>,
    {
        // The request takes the service on which `poll_ready` was called, and leaves a clone.
        let (middleware, clone) = (self.middleware.clone(), self.inner.clone());
        let mut inner = std::mem::replace(&mut self.inner, clone);
        Box::pin(async move {
            let view = RequestView::new(&request);
            let result = match context {
                Some(context) => Ok(context),
                None => middleware.admit(&view).await,
            };
            let context = match result {
                Ok(context) => context.wait_for_delay().await,
                Err(rejection) => return Ok(build_response(rejection, &view).map(Either::Right)),
            };
            ResponseFuture { state: State::Admitted { future: inner.call(request), context } }.await
        })
    }
}

#[cfg_attr(not(feature = "tonic"), expect(unused_variables, reason = "only gRPC needs `request`"))]
fn build_response(rejection: RateLimited, request: &RequestView<'_>) -> Box<Response<Full<Bytes>>> {
    #[cfg(feature = "tonic")]
    if request.header("content-type").is_some_and(|value| value.starts_with("application/grpc")) {
        return Box::new(tonic::Status::from(rejection).into_http());
    }
    Box::new(rejection.to_response().map(Full::new))
}

pin_project! {
    /// The response of a [`RateLimitService`].
    pub struct ResponseFuture<F, B, E> {
        #[pin]
        state: State<F, B, E>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, B, E> {
        Admitted { #[pin] future: F, context: RequestContext },
        Refused { response: Option<Box<Response<Full<Bytes>>>> },
        // It waits for the store, a key set, or a leaky bucket's delay.
        Waiting { future: BoxFuture<'static, Outcome<B, E>> },
    }
}

impl<F, B, E> fmt::Debug for ResponseFuture<F, B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F, B, E> {
    type Output = Outcome<B, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProjection::Admitted { future, context } => {
                let mut response = ready!(REQUEST_CONTEXT.set(context, || future.poll(cx)))?;
                let headers = response.headers_mut();
                // A rejection by an inner layer has its own headers.
                context
                    .headers
                    .get_mut()
                    .write(|name, value| _ = headers.entry(name).or_insert(value));
                let get_header = |name: &str| Some(response.headers().get(name)?.as_bytes().into());
                let hold = context.take_hold(response.status().as_u16(), get_header);
                Poll::Ready(Ok(response.map(|body| Either::Left(HeldBody::new(body, hold)))))
            }
            StateProjection::Refused { response } => {
                let response = response.take().expect("polled after completion");
                Poll::Ready(Ok(response.map(Either::Right)))
            }
            StateProjection::Waiting { future } => future.as_mut().poll(cx),
        }
    }
}

/// A request without its body, which need not be `Sync`.
pub(super) struct RequestView<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    pub extensions: &'a Extensions,
}

impl<'a> RequestView<'a> {
    #[inline]
    fn new<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }
}

impl HttpRequest for RequestView<'_> {
    #[inline(always)]
    fn method(&self) -> &str {
        self.method.as_str()
    }

    fn target(&self) -> &str {
        let uri = self.uri;
        // A nested router strips its prefix, and rules are written for the whole path.
        #[cfg(feature = "axum")]
        let uri =
            self.extensions.get::<axum::extract::OriginalUri>().map_or(uri, |original| &original.0);
        uri.path_and_query().map_or("/", |target| target.as_str())
    }

    fn authority(&self) -> Option<&str> {
        self.uri.host()
    }

    fn route(&self) -> Option<&str> {
        #[cfg(feature = "axum")]
        if let Some(matched) = self.extensions.get::<axum::extract::MatchedPath>() {
            return Some(matched.as_str());
        }
        None
    }

    #[inline(always)]
    fn header_line(&self, name: &str, index: usize) -> Option<&[u8]> {
        // Looking a name up would first validate and hash it, which takes longer than this.
        let mut lines =
            self.headers.iter().filter(|(other, _)| other.as_str().eq_ignore_ascii_case(name));
        lines.nth(index).map(|(_, line)| line.as_bytes())
    }

    #[inline(always)]
    fn peer(&self) -> Option<IpAddr> {
        #[cfg(feature = "axum")]
        if let Some(info) = self.extensions.get::<axum::extract::ConnectInfo<SocketAddr>>() {
            return Some(info.ip());
        }
        #[cfg(feature = "tonic")]
        if let Some(info) = self.extensions.get::<tonic::transport::server::TcpConnectInfo>() {
            return info.remote_addr().map(|address| address.ip());
        }
        self.extensions.get().map(SocketAddr::ip)
    }

    #[inline]
    fn identity(&self) -> Option<&Identity> {
        self.extensions.get()
    }
}
