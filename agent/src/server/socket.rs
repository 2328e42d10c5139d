//! The Unix socket, through which every change comes.

use std::{
    fs,
    os::{fd::AsFd, unix::fs::PermissionsExt},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::SetOnce,
};
use tracing::warn;
use weir_api::{
    paths::RunDir,
    protocol::{Envelope, MAX_REQUEST_BYTES, Refusal, RefusalKind, Reply, Request},
    text::Printable,
};
use weir_dataplane::maps::MAX_ATTACHMENTS;

use super::{
    connections::{Connections, back_off},
    service::{Answer, Service},
};
use crate::status::store::StatusStore;

/// As long as a runtime waits for a pod's network.
const LIFETIME: Duration = Duration::from_secs(240);
/// Every pod of a full node may be waiting for its DEL.
const MAX_CONNECTIONS: u64 = MAX_ATTACHMENTS as u64;
/// Well within the one second of silence that the plugin allows at the least.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(200);

/// The caller must hold the run dir's lock.
pub fn bind(run_dir: &RunDir) -> Result<UnixListener> {
    let path = run_dir.socket();
    // If a killed agent's socket cannot be removed, binding says so.
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Requests wait until `service` is set. Clients get at most half of `max_files`.
pub async fn serve(
    listener: UnixListener,
    max_files: u64,
    status: Arc<StatusStore>,
    service: Arc<SetOnce<Service>>,
) {
    let mut connections = Connections::new(MAX_CONNECTIONS.min(max_files / 2) as usize, LIFETIME);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => connections.spawn(converse(stream, status.clone(), service.clone())),
            Err(error) => back_off(error).await,
        }
    }
}

async fn converse(
    mut stream: UnixStream,
    status: Arc<StatusStore>,
    service: Arc<SetOnce<Service>>,
) -> Result<()> {
    // `uninstall` connects only to learn the agent's process ID.
    let Some(request) = read_request(&mut stream).await.transpose() else { return Ok(()) };
    let op = request.as_ref().map_or("invalid", Into::into);
    let id = match &request {
        Ok(Request::Apply { id } | Request::Release { id }) => Some(tracing::field::display(*id)),
        _ => None,
    };
    let count = |result| status.counters.requests.with_label_values(&[op, result]).inc();
    let answer = match request {
        Ok(request) => answer(request, &mut stream, &status, &service).await,
        Err(refusal) => Some(Err(refusal)),
    };
    let reply = match answer {
        Some(Ok(value)) => {
            count("ok");
            Reply::Ok(value)
        }
        Some(Err(refusal)) => {
            warn!(op, id, "a request failed: {}", Printable(&refusal.message));
            count("error");
            Reply::Error(refusal)
        }
        None => {
            warn!(op, id, "a caller gave up before it was answered");
            count("abandoned");
            return Ok(());
        }
    };
    let mut line = serde_json::to_vec(&reply)?;
    line.push(b'\n');
    Ok(stream.write_all(&line).await?)
}

/// `None` if the CNI plugin has given up. The records then tell the controller
/// what is left to do.
async fn answer(
    request: Request,
    stream: &mut UnixStream,
    status: &StatusStore,
    service: &SetOnce<Service>,
) -> Option<Answer> {
    match request {
        // By now a new ADD may have the attachment's ID.
        Request::Release { .. } if has_hung_up(stream) => return None,
        Request::Release { .. }
        | Request::Apply { .. }
        | Request::Interfaces { .. }
        | Request::Uplink { .. } => {}
        _ => return Some(service.wait().await.answer(request).await),
    }
    tokio::select! {
        answer = async { service.wait().await.answer(request).await } => Some(answer),
        () = keep_alive(stream, status) => None,
    }
}

/// It asks the kernel, since Tokio may not have polled a new connection yet.
fn has_hung_up(stream: &UnixStream) -> bool {
    let mut polled = [PollFd::new(stream.as_fd(), PollFlags::empty())];
    poll(&mut polled, PollTimeout::ZERO).is_ok_and(|count| count > 0)
}

/// Keeps the caller's timeout from running out while the controller is working.
/// It returns once the caller has gone.
async fn keep_alive(stream: &mut UnixStream, status: &StatusStore) {
    loop {
        tokio::time::sleep(KEEPALIVE_INTERVAL).await;
        if status.is_healthy() && stream.write_all(b" ").await.is_err() {
            return;
        }
    }
}

async fn read_request(stream: &mut UnixStream) -> Result<Option<Request>, Refusal> {
    let is_root = stream.peer_cred().is_ok_and(|peer| peer.uid() == 0);
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_REQUEST_BYTES + 1))
        .read_until(b'\n', &mut line)
        .await
        .map_err(Refusal::failed)?;
    // The file's mode says the same, but someone may have loosened it.
    if !is_root {
        return Err(RefusalKind::Invalid.because("only root may use weir-agent's socket"));
    }
    if line.is_empty() { Ok(None) } else { Envelope::parse(&line).map(Some) }
}
