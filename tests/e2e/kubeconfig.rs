//! Which server the agent talks to. Both servers here accept and never answer.

use std::{fs, net::TcpListener, process::Command};

use weir_tests::{prelude::*, sandbox};

pub fn cases() -> Vec<Case> {
    vec![case!(only_the_named_server_is_contacted_and_its_silence_stops_no_pod).host_only()]
}

/// A listener on the sandbox's loopback, and a kubeconfig that names it.
fn server(name: &str) -> Result<(TcpListener, String)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let config = json!({
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
    });
    let path = sandbox::scratch(name);
    fs::write(&path, config.to_string())?;
    Ok((listener, path.display().to_string()))
}

fn only_the_named_server_is_contacted_and_its_silence_stops_no_pod() -> Result<()> {
    let node = Node::new()?;
    let ((named, named_config), (stray, stray_config)) = (server("named")?, server("stray")?);
    let address = stray.local_addr()?;
    let tempted = || {
        (Agent::default().env("KUBECONFIG", &stray_config))
            .env("HTTPS_PROXY", &format!("http://{address}"))
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .env("KUBERNETES_SERVICE_PORT", &address.port().to_string())
    };
    node.start_agent_with(tempted())?;
    ensure!(node.status()?.kubernetes.is_none());
    ensure!(node.metrics()?.matching("weir_agent_kubernetes_connected", &[]).is_empty());
    node.stop_agent()?;

    node.spawn_agent(tempted().args(&format!("--kubeconfig {named_config} --node-name a")))?;
    let _held = eventually("the agent connects", || Ok(named.accept()?))?;
    let mut pod = Pod::new("web")?.egress("10M");
    node.add(&Conflist::chained(), &mut pod)?;
    eventually("the limit holds", || {
        ensure!(node.attachment(&pod)?.egress.enforced);
        Ok(())
    })?;
    node.wait_until_ready()?;
    ensure!(node.status()?.kubernetes.is_some_and(|kubernetes| !kubernetes.connected));
    ensure!(stray.accept().is_err(), "the agent contacted a server that it was not given");
    node.stop_agent()?;

    for (args, text) in [
        ("--kubeconfig /run/none".to_owned(), "cannot use --kubeconfig /run/none"),
        (format!("--kubeconfig {named_config} --node-name a,b=c"), "--node-name: \"a,b=c\""),
        ("--startup-taint weir/not-ready".to_owned(), "needs a cluster"),
    ] {
        let mut agent: Command = Agent::default().args(&args).0;
        let refusal = agent.text().err().context("the agent ran")?.to_string();
        ensure!(refusal.contains(text), "{refusal}");
    }
    Ok(())
}
