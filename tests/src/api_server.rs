//! A mock of the Kubernetes API server on the sandbox's loopback. It lists and
//! watches pods, namespaces, nodes and policies, logs each request, and fails on demand.

mod request;
mod store;

use std::{
    fs,
    io::Write,
    net::{TcpListener, TcpStream},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use self::store::Store;
pub use self::{
    request::{ApiRequest, Verb},
    store::Resource,
};
use crate::{
    agent::Agent,
    pod::Pod,
    sandbox,
    wait::{eventually, millis},
};

/// The name of the Node that the agent runs on.
pub const NODE: &str = "node-a";
const POLL: Duration = millis(5);

/// What new requests get in place of their answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// This HTTP status, with a `Status` object.
    Status(u16),
    /// The connection is closed.
    Close,
    /// Nothing, for as long as the fault lasts.
    Silence,
}

/// What a request for policies gets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PolicyAccess {
    #[default]
    NotFound,
    Forbidden,
    Allowed,
}

#[derive(Default)]
struct State {
    store: Store,
    requests: Vec<ApiRequest>,
    fault: Option<Fault>,
    /// Requests for policies are kept apart, since most clusters have no such kind.
    policy_requests: Vec<ApiRequest>,
    policy_access: PolicyAccess,
    /// The version at which the watch cache is stuck.
    cache_version: Option<u64>,
    /// A watch from an earlier version gets 410.
    oldest_version: u64,
    /// Counters on which the open watches act.
    cuts: u32,
    bookmarks: u32,
}

impl State {
    fn cache_version(&self) -> u64 {
        self.cache_version.unwrap_or(self.store.version())
    }
}

/// Its threads end with the case's process.
#[derive(Clone)]
pub struct ApiServer {
    state: Arc<Mutex<State>>,
    kubeconfig: PathBuf,
}

impl ApiServer {
    /// A cluster with the Node [`NODE`] and the namespace `default`.
    pub fn start() -> Result<Self> {
        sandbox::require()?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        let kubeconfig = sandbox::scratch(&format!("kubeconfig-{}", address.port()));
        let config = json!({
            "current-context": "mock",
            "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
            "clusters": [{"name": "mock", "cluster": {"server": format!("http://{address}")}}],
        });
        fs::write(&kubeconfig, config.to_string())?;

        let server = Self { state: Arc::default(), kubeconfig };
        server.put_node(json!({}));
        server.put_namespace("default", json!({}));
        let acceptor = server.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = acceptor.clone();
                // An error means that the client has gone.
                thread::spawn(move || server.serve(stream));
            }
        });
        Ok(server)
    }

    /// An agent that watches this server as [`NODE`].
    pub fn agent(&self) -> Agent {
        Agent::default().args(&self.flags())
    }

    /// The agent's flags for this server and [`NODE`].
    pub fn flags(&self) -> String {
        format!("--kubeconfig {} --node-name {NODE}", self.kubeconfig.display())
    }

    /// Creates or replaces an object, and returns its resource version.
    pub fn put(&self, resource: Resource, object: Value) -> u64 {
        self.state().store.put(resource, object)
    }

    pub fn put_node(&self, annotations: Value) -> u64 {
        self.put(Resource::Nodes, json!({"metadata": {"name": NODE, "annotations": annotations}}))
    }

    pub fn put_namespace(&self, name: &str, annotations: Value) -> u64 {
        let object = json!({"metadata": {"name": name, "annotations": annotations}});
        self.put(Resource::Namespaces, object)
    }

    pub fn put_pod(&self, pod: &Pod) -> u64 {
        self.put(Resource::Pods, pod_object(pod))
    }

    pub fn put_policy(&self, name: &str, spec: Value) -> u64 {
        self.put(Resource::TrafficPolicies, json!({"metadata": {"name": name}, "spec": spec}))
    }

    pub fn delete_policy(&self, name: &str) {
        self.state().store.delete(Resource::TrafficPolicies, json!({"metadata": {"name": name}}));
    }

    /// Open watches go on; see [`ApiServer::cut_watches`].
    pub fn set_policy_access(&self, access: PolicyAccess) {
        self.state().policy_access = access;
    }

    pub fn wait_for_event(&self, reason: &str, text: &str) -> Result<()> {
        eventually(&format!("an Event {reason} says {text:?}"), || {
            let events = self.requests().into_iter().filter(|it| it.verb == Verb::Create);
            let events = events.filter(|it| it.body["reason"] == reason);
            let messages: Vec<_> = events.map(|it| it.body["message"].to_string()).collect();
            ensure!(messages.iter().any(|it| it.contains(text)), "{messages:?}");
            Ok(())
        })
    }

    pub fn policy_requests(&self) -> Vec<ApiRequest> {
        self.state().policy_requests.clone()
    }

    /// Every other request so far, answered or not.
    pub fn requests(&self) -> Vec<ApiRequest> {
        self.state().requests.clone()
    }

    /// Returns the requests so far, and forgets them.
    pub fn take_requests(&self) -> Vec<ApiRequest> {
        std::mem::take(&mut self.state().requests)
    }

    /// Open watches go on; see [`ApiServer::cut_watches`].
    pub fn set_fault(&self, fault: Option<Fault>) {
        self.state().fault = fault;
    }

    /// Closes the connections of the open watches, as when a server dies.
    pub fn cut_watches(&self) {
        self.state().cuts += 1;
    }

    /// Sends a bookmark on each open watch that allows them.
    pub fn send_bookmarks(&self) {
        self.state().bookmarks += 1;
    }

    /// Keeps watches, and lists that name a resource version, from seeing anything
    /// after `version`. Consistent lists see everything.
    pub fn hold_cache_at(&self, version: Option<u64>) {
        self.state().cache_version = version;
    }

    /// The resource version of the last change.
    pub fn version(&self) -> u64 {
        self.state().store.version()
    }

    /// Forgets the changes so far, so that a new watch that needs them gets 410.
    pub fn compact(&self) {
        let mut state = self.state();
        state.oldest_version = state.store.version();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, mut stream: TcpStream) -> Result<()> {
        stream.set_nodelay(true)?;
        let request = ApiRequest::read(&mut stream)?;
        let is_for_policies = request.resource == Resource::TrafficPolicies;
        match is_for_policies {
            true => self.state().policy_requests.push(request.clone()),
            false => self.state().requests.push(request.clone()),
        }
        while self.state().fault == Some(Fault::Silence) {
            thread::sleep(POLL);
        }
        let refusal = match self.state().policy_access {
            PolicyAccess::NotFound if is_for_policies => Some(Fault::Status(404)),
            PolicyAccess::Forbidden if is_for_policies => Some(Fault::Status(403)),
            _ => None,
        };
        let fault = self.state().fault.or(refusal);
        let (code, body) = match (fault, request.verb) {
            (Some(Fault::Status(code)), _) => (code, status(code, "the mock was told to fail")),
            (Some(Fault::Close | Fault::Silence), _) => return Ok(()),
            (None, Verb::Watch) => return self.watch(stream, &request),
            (None, Verb::List) => self.list(&request),
            (None, Verb::Create) => (201, request.body),
            (None, Verb::Get | Verb::Patch) => self.get(&request),
        };
        let body = body.to_string();
        let head = format!("HTTP/1.1 {code} \r\n{HEADERS}Content-Length: {}\r\n\r\n", body.len());
        Ok(stream.write_all((head + &body).as_bytes())?)
    }

    fn list(&self, request: &ApiRequest) -> (u16, Value) {
        let state = self.state();
        let version = match request.version() {
            None => state.store.version(),
            Some(least) if least <= state.cache_version() => state.cache_version(),
            Some(_) => {
                let mut status = status(504, "Too large resource version");
                status["details"] = json!({"causes": [{"reason": "ResourceVersionTooLarge"}]});
                return (504, status);
            }
        };
        let objects = state.store.objects_at(request.resource, version);
        let items: Vec<_> = objects.filter_map(|object| request.select(object)).collect();
        (200, json!({"metadata": {"resourceVersion": version.to_string()}, "items": items}))
    }

    /// A patch is only logged.
    fn get(&self, request: &ApiRequest) -> (u16, Value) {
        let state = self.state();
        let mut objects = state.store.objects_at(request.resource, state.store.version());
        match objects.find_map(|object| request.select(object)) {
            Some(object) => (200, object),
            None => (404, status(404, "not found")),
        }
    }

    fn watch(&self, mut stream: TcpStream, request: &ApiRequest) -> Result<()> {
        let (cuts, mut bookmarks, oldest) = {
            let state = self.state();
            (state.cuts, state.bookmarks, state.oldest_version)
        };
        let seconds = request.param("timeoutSeconds").unwrap_or("1800").parse()?;
        let end = Instant::now() + Duration::from_secs(seconds);
        let mut version = request.version().unwrap_or(0);
        write!(stream, "HTTP/1.1 200 \r\n{HEADERS}Transfer-Encoding: chunked\r\n\r\n")?;
        if version < oldest {
            send_event(&mut stream, "ERROR", &status(410, "too old resource version"))?;
            return Ok(stream.write_all(LAST_CHUNK)?);
        }
        while Instant::now() < end {
            let mut events = Vec::new();
            let state = self.state();
            if state.cuts != cuts {
                return Ok(());
            }
            for change in state.store.changes(request.resource, version, state.cache_version()) {
                events.extend(request.select(&change.object).map(|object| (change.kind, object)));
            }
            version = version.max(state.cache_version());
            if state.bookmarks != bookmarks && request.param("allowWatchBookmarks") == Some("true")
            {
                bookmarks = state.bookmarks;
                let metadata = json!({"resourceVersion": version.to_string()});
                let object = json!({"apiVersion": "v1", "kind": "Object", "metadata": metadata});
                events.push(("BOOKMARK", object));
            }
            drop(state);
            for (kind, object) in events {
                send_event(&mut stream, kind, &object)?;
            }
            thread::sleep(POLL);
        }
        Ok(stream.write_all(LAST_CHUNK)?)
    }
}

const HEADERS: &str = "Content-Type: application/json\r\nConnection: close\r\n";
const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// The pod as it runs on [`NODE`], with the addresses that it has so far.
pub fn pod_object(pod: &Pod) -> Value {
    let ips: Vec<_> = pod.addresses.iter().map(|ip| json!({"ip": ip})).collect();
    json!({
        "metadata": {
            "namespace": pod.namespace, "name": pod.name, "uid": pod.uid,
            "annotations": pod.annotations,
        },
        "spec": {"nodeName": NODE},
        "status": {"phase": if ips.is_empty() { "Pending" } else { "Running" }, "podIPs": ips},
    })
}

fn status(code: u16, message: &str) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "message": message})
}

fn send_event(stream: &mut TcpStream, kind: &str, object: &Value) -> Result<()> {
    let line = format!("{}\n", json!({"type": kind, "object": object}));
    Ok(stream.write_all(format!("{:x}\r\n{line}\r\n", line.len()).as_bytes())?)
}
