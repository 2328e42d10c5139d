//! Downloads over HTTP/3 with ngtcp2's example programs, each on a new connection.

use std::{
    fs::{self, File},
    io,
    path::Path,
    process::Command,
    sync::atomic::{AtomicU16, Ordering},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use weir_tests::{
    process::{CommandExt, Daemon},
    traffic::Route,
    wait::eventually,
};

use super::{figures::Part, plan::Row, tally::Tally};

const DOWNLOADS: usize = 7;

pub fn measure(row: &Row, route: Route<'_>) -> Result<Vec<Part>> {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(4433);
    let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
    let folder = tempfile::tempdir()?;
    let dir = folder.path();
    for name in ["served", "fetched", "qlog"] {
        fs::create_dir(dir.join(name))?;
    }
    let mut server = serve(route, port, dir)?;

    let address = route.from.v4();
    let (mut draw, mut tally) = (row.draw(), Tally::default());
    for number in 0..row.samples(DOWNLOADS) {
        let size = (draw.between(0.5..1.5) * row.rate.bytes_per_second()) as usize;
        let name = format!("file{number}");
        File::create(dir.join("served").join(&name))?.set_len(size as u64)?;
        let args = format!(
            "60 gtlsclient --quiet --exit-on-all-streams-close --download=fetched \
             {address} {port} https://{address}:{port}/{name}"
        );
        let mut client = command("timeout", &args, dir);
        route.to.enter(|| tally.time(size, || client.output().map(drop)))?;
        let fetched = dir.join("fetched").join(name);
        let got = fs::metadata(&fetched).context("nothing was downloaded")?.len();
        ensure!(got == size as u64, "{got} of {size} bytes were downloaded");
        fs::remove_file(fetched)?;
    }
    // It writes the rest of its logs as it ends.
    server.signal(Signal::SIGINT)?;
    server.wait()?;
    tally.lost = lost_packets(dir)?;
    Ok(vec![tally.part(row)])
}

/// `args` are split at spaces.
fn command(program: &str, args: &str, dir: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(args.split_whitespace()).current_dir(dir);
    command
}

fn serve(route: Route<'_>, port: u16, dir: &Path) -> Result<Daemon> {
    let certify = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server \
                   -keyout key.pem -out cert.pem";
    command("openssl", certify, dir).text()?;
    let args = format!(
        "--quiet --cc=cubic --htdocs=served --qlog-dir=qlog {} {port} key.pem cert.pem",
        route.from.v4()
    );
    route.from.enter(|| {
        let server = Daemon::spawn("gtlsserver", &mut command("gtlsserver", &args, dir))?;
        eventually("the QUIC server listens", || {
            let sockets = fs::read_to_string("/proc/thread-self/net/udp")?;
            ensure!(sockets.contains(&format!(":{port:04X} ")), "{}", server.log());
            Ok(())
        })?;
        Ok(server)
    })
}

/// Those that the server gave up on. Its logs are tens of megabytes.
fn lost_packets(dir: &Path) -> io::Result<u64> {
    let found = command("grep", "-rohF recovery:packet_lost qlog", dir).output()?;
    Ok(String::from_utf8_lossy(&found.stdout).lines().count() as u64)
}
