//! The metrics, the probes, and the state that `kubectl weir` shows. Nothing here changes anything.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::{net::TcpListener, sync::Mutex};
use tracing::warn;
use weir_api::routes;

use super::{
    connections::{Connections, back_off},
    metrics,
};
use crate::status::reader::StatusReader;

const MAX_CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const LIFETIME: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 16 << 10;
/// A page stays in memory until its client has read it. Past this many,
/// clients share the newest, so that slow ones cannot fill the memory.
const MAX_UNREAD_COPIES: usize = 8;

pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

/// What takes reading every pod's counters, or may be large.
#[derive(Debug, Clone, Copy)]
enum Page {
    Metrics,
    Status,
    Attachments,
    Bonds,
}

impl Page {
    fn at(path: &str) -> Option<Self> {
        match path {
            "/metrics" => Some(Self::Metrics),
            routes::STATUS => Some(Self::Status),
            routes::ATTACHMENTS => Some(Self::Attachments),
            routes::BONDS => Some(Self::Bonds),
            _ => None,
        }
    }

    fn render(self, reader: &StatusReader) -> Result<String> {
        Ok(match self {
            Self::Metrics => metrics::render(reader)?,
            Self::Status => serde_json::to_string(&reader.node())?,
            Self::Attachments => serde_json::to_string(&reader.listing()?)?,
            Self::Bonds => serde_json::to_string(&reader.bonds.listing())?,
        })
    }

    /// How long all clients get the same copy.
    const fn lifetime(self) -> Duration {
        match self {
            Self::Metrics => Duration::ZERO,
            _ => Duration::from_millis(200),
        }
    }
}

struct Routes {
    reader: Arc<StatusReader>,
    /// By [`Page`]: the newest copy, and those that are still being sent, each with the time of
    /// its making. Clients take turns, so that many cannot crowd out the socket's work.
    copies: Mutex<[Vec<(Instant, Bytes)>; 4]>,
}

pub async fn serve(listener: TcpListener, reader: Arc<StatusReader>) {
    let routes = Arc::new(Routes { reader, copies: Mutex::default() });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .keep_alive(false);
    let mut connections = Connections::new(MAX_CONNECTIONS, LIFETIME);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let routes = routes.clone();
                let service = service_fn(move |request| routes.clone().respond(request));
                connections.spawn(http.serve_connection(TokioIo::new(stream), service));
            }
            Err(error) => back_off(error).await,
        }
    }
}

impl Routes {
    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let (path, store) = (request.uri().path(), &self.reader.store);
        let (status, body) = match (path, Page::at(path)) {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                (StatusCode::METHOD_NOT_ALLOWED, "only GET is served\n".into())
            }
            ("/healthz", _) if store.is_healthy() => (StatusCode::OK, "ok\n".into()),
            ("/healthz", _) => {
                (StatusCode::SERVICE_UNAVAILABLE, "the controller is stuck\n".into())
            }
            // Until then a scrape would lack pods, and their counters would seem to end.
            ("/readyz", _) | (_, Some(_)) if !store.has_started() => {
                (StatusCode::SERVICE_UNAVAILABLE, "starting\n".into())
            }
            ("/readyz", _) if store.is_ready() => (StatusCode::OK, "ok\n".into()),
            ("/readyz", _) => (StatusCode::SERVICE_UNAVAILABLE, "every attachment fails\n".into()),
            (routes::CONFIG, _) => (StatusCode::OK, json!(self.reader.config()).to_string().into()),
            (_, Some(page)) => match self.copy_of(page).await {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => {
                    warn!("cannot collect {path}: {error:#}");
                    (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n").into())
                }
            },
            _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
        };
        let content_type = match status.is_success() && path.starts_with(routes::PREFIX) {
            true => "application/json",
            false => "text/plain; version=0.0.4; charset=utf-8",
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Ok(response)
    }

    async fn copy_of(&self, page: Page) -> Result<Bytes> {
        let copies = &mut self.copies.lock().await[page as usize];
        let unread = copies.iter().filter(|(_, text)| !text.is_unique()).count();
        if let Some((made, newest)) = copies.last()
            && (unread >= MAX_UNREAD_COPIES || made.elapsed() < page.lifetime())
        {
            return Ok(newest.clone());
        }
        copies.retain(|(_, text)| !text.is_unique());
        let reader = self.reader.clone();
        let text = Bytes::from(tokio::task::spawn_blocking(move || page.render(&reader)).await??);
        copies.push((Instant::now(), text.clone()));
        Ok(text)
    }
}
