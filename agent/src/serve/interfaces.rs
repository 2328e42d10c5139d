//! Which extra interfaces a pod asks for. The plugin does not wait long for
//! this answer, and goes on without them, so it never queues for the reconciler.

use weir_api::{
    annotations::INTERFACES,
    interfaces::{self, ExtraInterface},
    names::PodName,
    protocol::{Refusal, RefusalKind},
};

use super::Service;

impl Service {
    pub(super) fn interfaces(
        &self,
        pod: Option<&PodName>,
        uid: Option<&str>,
        sent: Option<String>,
    ) -> Result<Vec<ExtraInterface>, Refusal> {
        let config = self.view.settings().config.clone();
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
