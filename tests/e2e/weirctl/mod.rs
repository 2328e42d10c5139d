//! `weirctl`, as an operator and a script use it.

mod doctor;
mod terminal;

use std::{
    os::unix::process::CommandExt as _,
    process::{Command, Stdio},
};

use nix::sys::signal::{Signal, kill};
use weir_tests::{prelude::*, process::search_path};

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(limits_are_set_and_shown_beside_live_rates),
        case!(bypass_works_with_the_agent_hung_or_dead),
        case!(mistakes_get_a_next_step_and_text_stays_text),
        Case::new(
            "e2e::weirctl::tables_fit_and_keys_end_top",
            terminal::tables_fit_and_keys_end_top,
        ),
    ];
    cases.extend(doctor::cases());
    cases.into_iter().map(Case::host_only).collect()
}

/// `program` with `args`, split at spaces, and nothing of the caller's environment.
fn command(program: impl AsRef<std::ffi::OsStr>, args: &str) -> Command {
    let mut command = Command::new(program);
    command.args(args.split_whitespace()).env_clear().env("PATH", search_path());
    command
}

fn weirctl(args: &str) -> Command {
    command(binary("weirctl"), args)
}

/// Runs a command that must fail with `code` in both formats, and say `text`.
fn ensure_refused(args: &str, code: i32, text: &str) -> Result<()> {
    for format in ["text", "json"] {
        let output = weirctl(args).args(["-o", format]).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.code() == Some(code) && said.contains(text), "{args}: {output:?}");
        if (format, code) == ("json", 1) {
            let error = &serde_json::from_slice::<Value>(&output.stdout)?["error"];
            ensure!(error.as_str().is_some_and(|error| error.contains(text)), "{error}");
        }
    }
    Ok(())
}

fn limits_are_set_and_shown_beside_live_rates() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let (mut idle, mut web) =
        (Pod::new("idle")?.in_namespace("a"), Pod::new("web")?.ingress("20M"));
    node.add(&Conflist::chained(), &mut idle)?;
    node.add(&Conflist::chained(), &mut web)?;
    let said = node.weirctl("set default/web --egress 5M")?;
    ensure!(said == "default/web eth0: ingress 20M (annotation), egress 5M (weirctl)\n", "{said}");
    let status = node.weirctl("status")?;
    ensure!(status.contains("2, 1 with a limit") && status.contains("not used"), "{status}");
    ensure!(node.weirctl_json("status")?["limited"] == 1);

    let traffic = Tcp::lasting(secs(120)).start(web.to(&peer))?;
    traffic.wait_for_more(300_000)?;
    let egress = &node.weirctl_json("list -n default")?["attachments"][0]["egress"];
    let rate = egress["rateBitsPerSecond"].as_f64().context("no rate")?;
    ensure!(
        (least_load() * 5e6..5.5e6).contains(&rate) && egress["limitBitsPerSecond"] == 5_000_000,
        "{egress}"
    );
    // The busy pod comes last in `list`, and first in `top`, whose heading has a line more.
    for args in ["list", "top -c 1 -i 0.5"] {
        let text = node.weirctl(args)?;
        let cells: Vec<_> = text.lines().nth(2).unwrap_or_default().split_whitespace().collect();
        ensure!(cells.first() == Some(&"default/web"), "{text}");
        let (rate, limit) = (cells[5], cells[6]);
        let megabits: f64 = rate.trim_end_matches('M').parse()?;
        ensure!((least_load() * 5.0..5.5).contains(&megabits) && limit == "5M", "{text}");
    }
    let frames = node.weirctl("top --count 2 --interval 0.1 --sort-by delay -o json")?;
    let frames = frames.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    ensure!(frames.len() == 2 && frames[1]["attachments"][1].is_object(), "{frames:?}");
    let described = node.weirctl("describe default/web")?;
    for words in
        ["5M bit/s, from weirctl set", "20M bit/s, from the pod's annotation", "not held back"]
    {
        ensure!(described.contains(words), "{described}");
    }
    eventually("describe names the limit as the cause", || {
        let text = node.weirctl("describe default/web")?;
        ensure!(text.contains("held by its limit"), "{text}");
        Ok(())
    })?;
    traffic.stop()?;

    let set = node.weirctl_json("set default/web --interface eth0 --ingress unlimited")?;
    let limits =
        ["ingress", "egress"].map(|it| set["attachments"][0][it]["limitBitsPerSecond"].as_u64());
    ensure!(limits == [None, Some(5_000_000)], "{set}");
    let said = node.weirctl("unset default/web")?;
    ensure!(said == "default/web eth0: ingress 20M (annotation), egress unlimited\n", "{said}");
    Ok(())
}

fn bypass_works_with_the_agent_hung_or_dead() -> Result<()> {
    let node = Node::new()?;
    ensure_refused("bypass on", 1, "--bpf-dir")?;
    node.start_agent_with(Agent::default().args("--bpf-dir /sys/fs/bpf/elsewhere"))?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.egress("2M");
    node.add(&Conflist::chained(), &mut pod)?;
    let switch = |state: &str, via: &str| {
        let done = node.weirctl_json(&format!("bypass {state}"))?;
        ensure!(done == json!({"bypass": state == "on", "via": via}), "{done}");
        let rate = Tcp::lasting(secs(1)).run(pod.to(&peer))?.received.mean();
        let wanted = if state == "on" { 20e6..f64::INFINITY } else { least_load() * 2e6..2.2e6 };
        ensure!(wanted.contains(&rate), "{rate:.0} bit/s with bypass {state}");
        Ok(())
    };
    switch("on", "agent")?;
    ensure!(node.weirctl("list")?.contains("2M!") && node.weirctl("status")?.contains("ON"));
    kill(node.agent_pid()?, Signal::SIGSTOP)?;
    switch("off", "map")?;
    node.kill_agent();
    switch("on", "map")?;

    let by_flag = "bypass off --run-dir /run/none --bpf-dir /sys/fs/bpf/elsewhere";
    ensure!(node.weirctl(by_flag)?.starts_with("Bypass is off"));
    let mut layout: aya::maps::Array<_, u32> = aya::maps::Map::from_map_data(
        aya::maps::MapData::from_pin("/sys/fs/bpf/elsewhere/maps/LAYOUT")?,
    )?
    .try_into()?;
    layout.set(0, 99, 0)?;
    ensure_refused("bypass on", 1, "layout 99")
}

fn mistakes_get_a_next_step_and_text_stays_text() -> Result<()> {
    let node = Node::new()?;
    ensure_refused("status", 1, "start the agent")?;
    node.start_agent()?;
    let mut pod = Pod::new("a\x1b[2Jb")?.annotation("weir/egress-bandwidth", "1\x1b]0\n0M");
    node.add(&Conflist::chained(), &mut pod)?;
    for args in ["list", "top -c 1 -i 0.1", "status", "doctor"] {
        let text = String::from_utf8(weirctl(args).output()?.stdout)?;
        ensure!(!text.contains('\x1b') && text.contains(r"a\u{1b}[2Jb"), "{args}: {text}");
    }
    ensure!(node.weirctl_json("list")?["attachments"][0]["pod"] == pod.name);

    ensure_refused("set default/web --egress 10Mbps", 2, "such as 10M")?;
    ensure_refused("set default/web --egress -1M", 2, "1k to 1P")?;
    ensure_refused("set default/web --egress 1M --for 30", 2, "such as 30m")?;
    ensure_refused("set default/web", 2, "--egress")?;
    ensure_refused("set default/web --egress 1M", 1, "there is no pod default/web")?;
    ensure_refused("top --interval 0", 2, "0.1 to 3600")?;
    let output = weirctl("status").env("WEIR_RUN_DIR", "/run/none").output()?;
    ensure!(String::from_utf8(output.stderr)?.contains("/run/none/agent.sock"));

    // The checkout may be closed to other users.
    std::fs::copy(binary("weirctl"), "/run/weirctl")?;
    for args in ["list", "bypass on", "doctor"] {
        let output = command("/run/weirctl", args).uid(65534).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.code() == Some(1) && said.contains("sudo"), "{args}: {output:?}");
    }

    for args in ["list", "top -i 0.1", "completions bash"] {
        let (reader, writer) = std::io::pipe()?;
        drop(reader);
        let output = weirctl(args).stdout(writer).stderr(Stdio::piped()).output()?;
        ensure!(output.status.success() && output.stderr.is_empty(), "{args}: {output:?}");
    }

    let complete =
        r#"COMP_WORDS=(weirctl by); COMP_CWORD=1; _weirctl weirctl by weirctl; echo "$COMPREPLY""#;
    let script = node.weirctl("completions bash")? + complete;
    let offered = command("bash", "").feed(script.as_bytes())?;
    ensure!(offered.stdout == b"bypass\n", "{offered:?}");
    Ok(())
}
