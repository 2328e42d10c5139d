//! The Unix socket, through which every change comes.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
};
use weir_api::{
    paths::RunDir,
    protocol::{Envelope, MAX_REQUEST_BYTES, Refusal, RefusalKind, Reply, Request},
};

use super::{Connections, Service, back_off, failed};
use crate::view::View;

/// Longer than any caller waits.
const LIFETIME: Duration = Duration::from_secs(60);

type Answer = Result<Box<RawValue>, Refusal>;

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

pub async fn serve(listener: UnixListener, service: Service) {
    let mut connections = Connections::default();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => connections.spawn(LIFETIME, converse(stream, service.clone())),
            Err(error) => back_off(error).await,
        }
    }
}

async fn converse(mut stream: UnixStream, service: Service) -> Result<()> {
    let request = read_request(&mut stream).await;
    let op = request.as_ref().map_or("invalid", Into::into);
    let answer = match request {
        Ok(request) => service.answer(request).await,
        Err(refusal) => Err(refusal),
    };
    let result = if answer.is_ok() { "ok" } else { "error" };
    service.view.telemetry.requests.with_label_values(&[op, result]).inc();
    let mut line = serde_json::to_vec(&answer.map_or_else(Reply::Error, Reply::Ok))?;
    line.push(b'\n');
    Ok(stream.write_all(&line).await?)
}

async fn read_request(stream: &mut UnixStream) -> Result<Request, Refusal> {
    let is_root = stream.peer_cred().is_ok_and(|peer| peer.uid() == 0);
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_REQUEST_BYTES + 1))
        .read_until(b'\n', &mut line)
        .await
        .map_err(failed)?;
    // The file's mode says the same, but someone may have loosened it.
    if !is_root {
        return Err(RefusalKind::Invalid.because("only root may use weir-agent's socket"));
    }
    Envelope::parse(&line)
}

impl Service {
    async fn answer(&self, request: Request) -> Answer {
        if let Some(watch) = &self.watch {
            watch.catch_up(&request).await;
        }
        match request {
            Request::Status => self.read(View::status).await,
            Request::Bonds => self.read(|view| Ok(view.bonds.listing())).await,
            Request::List => self.read(View::listing).await,
            Request::Interfaces { pod, pod_uid, annotation } => {
                to_raw_value(&self.interfaces(pod.as_ref(), pod_uid.as_deref(), annotation)?)
                    .map_err(failed)
            }
            other => to_raw_value(&self.inbox.request(other).await?).map_err(failed),
        }
    }

    /// Answers from the view, so that a busy reconciler delays no question.
    async fn read<T: Serialize + 'static>(&self, read: fn(&View) -> Result<T>) -> Answer {
        let view = self.view.clone();
        let task = tokio::task::spawn_blocking(move || anyhow::Ok(to_raw_value(&read(&view)?)?));
        task.await.map_err(failed)?.map_err(failed)
    }
}
