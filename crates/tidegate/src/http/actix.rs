//! The actix-web middleware, extractors and responses.

use std::cell::OnceCell;
use std::future::{Ready, ready};
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use actix_web::body::{BodySize, EitherBody, MessageBody};
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready};
use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderName, HeaderValue};
use actix_web::{Error, HttpMessage, HttpResponse, ResponseError};

use bytes::Bytes;

use super::middleware::{Middleware, REQUEST_CONTEXT, take_hold};
use super::request_info::Caller;
use super::{HeldBody, HttpRequest, Identity, RateLimit, RateLimited};
use crate::gate::Hold;

/// An actix-web service that is wrapped by a [`RateLimit`].
pub struct ActixRateLimit<S> {
    middleware: Arc<Middleware>,
    inner: Rc<S>,
}

impl<S> std::fmt::Debug for ActixRateLimit<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ActixRateLimit")
            .field("gate", &self.middleware.gate)
            .finish_non_exhaustive()
    }
}

impl<S, B> Transform<S, ServiceRequest> for RateLimit
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
{
    type Response = ServiceResponse<EitherBody<HeldBody<B>>>;
    type Error = Error;
    type Transform = ActixRateLimit<S>;
    type InitError = ();
    type Future = Ready<Result<Self::Transform, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        ready(Ok(ActixRateLimit { middleware: self.0.clone(), inner: Rc::new(inner) }))
    }
}

impl<S, B> Service<ServiceRequest> for ActixRateLimit<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
{
    type Response = ServiceResponse<EitherBody<HeldBody<B>>>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Error>>>>;

    forward_ready!(inner);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let (middleware, inner) = (self.middleware.clone(), self.inner.clone());
        Box::pin(async move {
            let view = RequestView::new(request.request());
            let result = match middleware.try_admit(&view) {
                Some(result) => result,
                // It is boxed, so that the future stays small for requests that do not wait.
                None => Box::pin(middleware.admit(&view)).await,
            };
            drop(view);
            let context = match result {
                Ok(context) => context.wait_for_delay().await,
                Err(rejection) => {
                    return Ok(request.error_response(rejection).map_into_right_body());
                }
            };
            let mut future = pin!(inner.call(request));
            let mut response = std::future::poll_fn(|cx| {
                REQUEST_CONTEXT.set(&context, || future.as_mut().poll(cx))
            })
            .await?;
            context.headers.borrow().write(|name, value| {
                // A rejection by an inner layer has its own headers.
                if let Some((name, value)) = convert_header(&name, &value)
                    .filter(|(name, _)| !response.headers().contains_key(name))
                {
                    response.headers_mut().insert(name, value);
                }
            });
            let header = |name: &str| Some(response.headers().get(name)?.as_bytes().into());
            let hold = context.take_hold(response.status().as_u16(), header);
            Ok(response.map_body(|_, body| HeldBody::new(body, hold)).map_into_left_body())
        })
    }
}

impl<B: MessageBody> MessageBody for HeldBody<B> {
    type Error = B::Error;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, B::Error>>> {
        let this = self.project();
        let chunk = std::task::ready!(this.body.poll_next(cx));
        if chunk.is_none() {
            *this.hold = Hold::default();
        }
        Poll::Ready(chunk)
    }

    fn try_into_bytes(self) -> Result<Bytes, Self> {
        let Self { body, hold } = self;
        body.try_into_bytes().map_err(|body| Self { body, hold })
    }
}

/// Converts a header, because actix-web uses an older version of the `http` crate.
fn convert_header(
    name: &http::HeaderName,
    value: &http::HeaderValue,
) -> Option<(HeaderName, HeaderValue)> {
    name.as_str().try_into().ok().zip(value.as_bytes().try_into().ok())
}

fn convert_status(status: http::StatusCode) -> StatusCode {
    StatusCode::from_u16(status.as_u16()).unwrap_or(StatusCode::TOO_MANY_REQUESTS)
}

impl ResponseError for RateLimited {
    fn status_code(&self) -> StatusCode {
        convert_status(self.status())
    }

    fn error_response(&self) -> HttpResponse {
        let (head, body) = self.to_response().into_parts();
        let mut response = HttpResponse::build(convert_status(head.status));
        for header in head.headers.iter().filter_map(|(name, value)| convert_header(name, value)) {
            response.append_header(header);
        }
        response.body(body)
    }
}

impl actix_web::FromRequest for Hold {
    type Error = RateLimited;
    type Future = Ready<Result<Self, RateLimited>>;

    fn from_request(_: &actix_web::HttpRequest, _: &mut actix_web::dev::Payload) -> Self::Future {
        ready(take_hold())
    }
}

impl actix_web::FromRequest for Caller {
    type Error = std::convert::Infallible;
    type Future = Ready<Result<Self, Self::Error>>;

    fn from_request(
        request: &actix_web::HttpRequest,
        _: &mut actix_web::dev::Payload,
    ) -> Self::Future {
        let convert_header = |(name, value): (&HeaderName, &HeaderValue)| {
            name.as_str().try_into().ok().zip(value.as_bytes().try_into().ok())
        };
        let headers = request.headers().iter().filter_map(convert_header);
        ready(Ok(Self::new(
            &RequestView::new(request),
            headers.collect::<Vec<(http::HeaderName, _)>>().into_iter().collect(),
        )))
    }
}

struct RequestView<'a> {
    request: &'a actix_web::HttpRequest,
    identity: Option<Identity>,
    route: OnceCell<Option<String>>,
}

impl<'a> RequestView<'a> {
    fn new(request: &'a actix_web::HttpRequest) -> Self {
        Self { request, identity: request.extensions().get().cloned(), route: OnceCell::new() }
    }
}

impl HttpRequest for RequestView<'_> {
    fn method(&self) -> &str {
        self.request.method().as_str()
    }

    fn target(&self) -> &str {
        self.request.uri().path_and_query().map_or("/", |target| target.as_str())
    }

    fn authority(&self) -> Option<&str> {
        self.request.uri().host()
    }

    fn route(&self) -> Option<&str> {
        // Routing goes by the decoded path, so the pattern must too, or an escape would hide it.
        let pattern = || {
            self.request.match_pattern().or_else(|| {
                self.request.resource_map().match_pattern(self.request.match_info().as_str())
            })
        };
        self.route.get_or_init(pattern).as_deref()
    }

    fn header_line(&self, name: &str, index: usize) -> Option<&[u8]> {
        self.request.headers().get_all(name).nth(index).map(HeaderValue::as_bytes)
    }

    fn peer(&self) -> Option<IpAddr> {
        self.request.peer_addr().map(|address| address.ip())
    }

    fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }
}
