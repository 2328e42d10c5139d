//! Answers to the socket's requests.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use weir_api::{
    annotations::INTERFACES,
    bond_status::BondTarget,
    interfaces::{self, ExtraInterface},
    names::PodName,
    protocol::{Refusal, RefusalKind, Request, Target},
};
use weir_policy::limits::Override;

use crate::{
    bond::manager::DrainChange,
    controller::commands::{Command, ControllerHandle, OverrideChange},
    k8s::Watch,
    status::reader::StatusReader,
};

pub type Answer = Result<Box<RawValue>, Refusal>;

pub struct Service {
    pub reader: Arc<StatusReader>,
    pub controller: ControllerHandle,
    /// Absent without Kubernetes.
    pub watch: Option<Watch>,
}

fn encode(value: &impl Serialize) -> Answer {
    to_raw_value(value).map_err(Refusal::failed)
}

impl Service {
    pub async fn answer(&self, request: Request) -> Answer {
        if let Some(watch) = &self.watch {
            watch.catch_up(&request).await;
        }
        let controller = &self.controller;
        match request {
            Request::Status => self.read(|reader| Ok(reader.node())).await,
            Request::Bonds => self.read(|reader| Ok(reader.bonds.listing())).await,
            Request::List => self.read(StatusReader::listing).await,
            Request::Interfaces { pod, pod_uid, annotation } => {
                encode(&self.interfaces(pod.as_ref(), pod_uid.as_deref(), annotation)?)
            }
            Request::Apply { id } => {
                controller.call(|reply| Command::Apply(id, reply)).await?;
                encode(&self.reader.attachment(id).map_err(Refusal::failed)?)
            }
            Request::Release { id } => {
                encode(&controller.call(|reply| Command::Release(id, reply)).await?)
            }
            Request::Set { target, limits } => {
                self.set(target, OverrideChange::Set(Override { limits, ..Override::default() }))
                    .await
            }
            Request::SetShare { target, limits, share } => {
                self.set(target, OverrideChange::Set(Override { limits, share })).await
            }
            Request::SetFor { target, limits, share, seconds } => {
                let span = Duration::from_secs(seconds.into());
                self.set(target, OverrideChange::SetFor(Override { limits, share }, span)).await
            }
            Request::Pools => self.read(StatusReader::pools).await,
            Request::Unset { target } => self.set(target, OverrideChange::Unset).await,
            Request::Bypass { on } => {
                encode(&controller.call(|reply| Command::Bypass(on, reply)).await?)
            }
            Request::Uplink { uplink, vlan, namespace } => encode(
                &controller
                    .call(|reply| Command::Uplink { uplink, vlan, namespace, reply })
                    .await?,
            ),
            Request::Failover { target, to } => {
                encode(&controller.call(|reply| Command::Failover { target, to, reply }).await?)
            }
            Request::Drain { target, link } => self.drain(target, link, DrainChange::Drain).await,
            Request::Undrain { target, link } => {
                self.drain(target, link, DrainChange::Undrain).await
            }
        }
    }

    /// Off the runtime's one thread, since a full node takes milliseconds to read.
    async fn read<T: Serialize + 'static>(&self, read: fn(&StatusReader) -> Result<T>) -> Answer {
        let reader = self.reader.clone();
        let task =
            tokio::task::spawn_blocking(move || encode(&read(&reader).map_err(Refusal::failed)?));
        task.await.map_err(Refusal::failed)?
    }

    async fn set(&self, target: Target, change: OverrideChange) -> Answer {
        let ids = self.controller.call(|reply| Command::Override { target, change, reply }).await?;
        let changed: Result<Vec<_>> =
            ids.into_iter().map(|id| self.reader.attachment(id)).collect();
        encode(&changed.map_err(Refusal::failed)?)
    }

    async fn drain(&self, target: BondTarget, link: String, change: DrainChange) -> Answer {
        encode(&self.controller.call(|reply| Command::Drain { target, link, change, reply }).await?)
    }

    /// Which extra interfaces a pod asks for.
    fn interfaces(
        &self,
        pod: Option<&PodName>,
        uid: Option<&str>,
        sent: Option<String>,
    ) -> Result<Vec<ExtraInterface>, Refusal> {
        let config = self.reader.store.settings().config.clone();
        let annotation = match (sent, pod, &self.watch) {
            (None, Some(pod), Some(watch)) => match watch.annotations(pod, uid) {
                Some(mut annotations) => annotations.remove(INTERFACES),
                None if config.networks.is_empty() => None,
                None => {
                    return Err(RefusalKind::Failed.because(format!(
                        "the API server has not shown {pod} yet, so its {INTERFACES} is unknown"
                    )));
                }
            },
            (sent, ..) => sent,
        };
        let namespace = pod.map_or("", |pod| &pod.namespace);
        interfaces::plan(&annotation.unwrap_or_default(), namespace, &config)
            .map_err(|error| RefusalKind::Invalid.because(error.0))
    }
}
