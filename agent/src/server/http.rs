//! `/metrics`, `/healthz` and `/readyz`. Nothing here changes anything.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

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
use tokio::{net::TcpListener, sync::Mutex};
use tracing::warn;

use super::{
    connections::{Connections, back_off},
    metrics,
};
use crate::status::reader::StatusReader;

const MAX_CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const LIFETIME: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 16 << 10;
/// A scrape stays in memory until its client has read it. Past this many,
/// clients share the newest, so that slow ones cannot fill the memory.
const MAX_UNREAD_SCRAPES: usize = 8;

pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

struct Routes {
    reader: Arc<StatusReader>,
    /// Scrapes take turns, so that many cannot crowd out the socket's work. Holds
    /// the newest, and those that are still being sent.
    scrapes: Mutex<Vec<Bytes>>,
}

pub async fn serve(listener: TcpListener, reader: Arc<StatusReader>) {
    let routes = Arc::new(Routes { reader, scrapes: Mutex::default() });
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
        let (status, body) = match request.uri().path() {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                (StatusCode::METHOD_NOT_ALLOWED, "only GET is served\n".into())
            }
            "/healthz" if self.reader.store.is_healthy() => (StatusCode::OK, "ok\n".into()),
            "/healthz" => (StatusCode::SERVICE_UNAVAILABLE, "the controller is stuck\n".into()),
            // Until then a scrape would lack pods, and their counters would seem to end.
            "/readyz" | "/metrics" if !self.reader.store.has_started() => {
                (StatusCode::SERVICE_UNAVAILABLE, "starting\n".into())
            }
            "/readyz" if self.reader.store.is_ready() => (StatusCode::OK, "ok\n".into()),
            "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "every attachment fails\n".into()),
            "/metrics" => match self.scrape().await {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => {
                    warn!("cannot collect metrics: {error:#}");
                    (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n").into())
                }
            },
            _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        response.headers_mut().insert(
            CONTENT_TYPE,
            HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
        );
        Ok(response)
    }

    async fn scrape(&self) -> Result<Bytes> {
        let mut scrapes = self.scrapes.lock().await;
        let unread = scrapes.iter().filter(|text| !text.is_unique()).count();
        if let Some(newest) = scrapes.last().filter(|_| unread >= MAX_UNREAD_SCRAPES) {
            return Ok(newest.clone());
        }
        scrapes.retain(|text| !text.is_unique());
        let reader = self.reader.clone();
        let text =
            Bytes::from(tokio::task::spawn_blocking(move || metrics::render(&reader)).await??);
        scrapes.push(text.clone());
        Ok(text)
    }
}
