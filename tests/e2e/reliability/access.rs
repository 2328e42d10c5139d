//! Who may change what.

use std::{
    fs::{self, File, Permissions},
    io::{Read, Write},
    net::TcpStream,
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        net::UnixStream,
        process::CommandExt as _,
    },
    process::Command,
};

use weir_api::protocol::MAX_REQUEST_BYTES;
use weir_tests::{agent::ADDRESS, prelude::*, sandbox};

use super::{ensure_held, ensure_refused};

const NOBODY: u32 = 65534;

pub fn cases() -> Vec<Case> {
    vec![case!(only_root_lifts_a_limit).host_only()]
}

fn exchange(mut stream: impl Read + Write, request: &str) -> Result<String> {
    stream.write_all(request.as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    Ok(reply)
}

fn only_root_lifts_a_limit() -> Result<()> {
    let (node, list) = (Node::new()?, Conflist::routed());
    node.write_config(
        "limits: {max: {egress: 1M}}
uplinks: {lan: {links: [nic0]}}
networks: {storage: {namespaces: [db], uplink: lan}}",
    )?;
    node.start_agent()?;
    let peer = node.peer()?;
    let mut pod = (Pod::new("greedy")?.egress("1G"))
        .annotation("weir/egress-bandwidth", "1P")
        .annotation("weir/egress-burst", "1G")
        .annotation("weir/max-egress-bandwidth", "1P")
        .annotation("weir/unshaped-subnets", "0.0.0.0/0")
        .annotation("weir/mode", "observe");
    node.add(&list, &mut pod)?;
    let mut intruder =
        Pod::new("intruder")?.annotation("weir/interfaces", r#"[{"network": "storage"}]"#);
    ensure_refused(node.add(&list, &mut intruder).map_err(Into::into), "may not use \"storage\"")?;

    let (run_dir, socket) = (node.run_dir(), node.run_dir().socket());
    let record = run_dir.record(node.attachment(&pod)?.id);
    for path in [run_dir.path(), &socket, &record, node.bpf_dir().path()] {
        ensure!(fs::metadata(path)?.mode() & 0o077 == 0, "{} is open to others", path.display());
    }
    // The build's folder may be closed to other users.
    let weirctl = sandbox::scratch("weirctl");
    File::create(&weirctl)?;
    sandbox::bind(binary("weirctl"), &weirctl)?;
    let as_nobody =
        |args: &str| Command::new(&weirctl).args(args.split(' ')).uid(NOBODY).gid(NOBODY).text();
    ensure_refused(as_nobody("bypass on"), "root")?;
    for path in [run_dir.path(), &socket] {
        fs::set_permissions(path, Permissions::from_mode(0o777))?;
    }
    ensure_refused(as_nobody("set default/greedy --egress unlimited"), "only root")?;

    let post = exchange(TcpStream::connect(ADDRESS)?, "POST /metrics HTTP/1.0\r\n\r\n")?;
    ensure!(post.starts_with("HTTP/1.0 405"), "{post}");
    let deep = format!(r#"{{"version":1,"op":"bypass","on":true,"x":{}"#, "[".repeat(100_000));
    let long = " ".repeat(MAX_REQUEST_BYTES as usize + 1);
    for (request, words) in [(deep + "\n", "cannot understand"), (long, "is longer than")] {
        let reply = exchange(UnixStream::connect(&socket)?, &request)?;
        ensure!(reply.contains(words), "{reply}");
    }
    ensure!(!node.status()?.bypass);
    ensure_held(pod.to(&peer))
}
