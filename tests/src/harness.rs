//! Runs each case in a sandbox of its own, and reports as `cargo test` does.

use std::{
    env,
    fs::File,
    io::Write,
    process::{self, Stdio},
    sync::{
        PoisonError, RwLock,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use libtest_mimic::{Arguments, Completion, Trial};

use crate::{needs::Need, sandbox, steal, wait::secs};

/// The case that a sandboxed copy of this program is to run.
const CASE: &str = "WEIR_TEST_CASE";
const STAGE: &str = "WEIR_TEST_STAGE";
const OLDEST_KERNEL: &str = "6.1";
const NEWEST_KERNEL: &str = "6.12";
/// A file that gets the line `OUTCOME SECONDS NAME` for each case.
const REPORT: &str = "WEIR_TEST_REPORT";
/// The exit status of a case that cannot run, as in Automake.
const SKIPPED: i32 = 77;
/// The same for lack of a tool. Standard output names it, and standard error has the reason.
const NEEDS_TOOL: i32 = 78;

/// How a case that did not fail has ended.
enum Outcome {
    Passed,
    Skipped { reason: String },
    NeedsTool { tool: String, reason: String },
}

/// A [`Case`] named after its module and function.
#[macro_export]
macro_rules! case {
    ($function:ident) => {
        $crate::harness::Case::new(concat!(module_path!(), "::", stringify!($function)), $function)
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    EveryKernel,
    HostAndOldest,
    HostAndNewest,
    Host,
    Cluster,
}

impl Place {
    /// Why a case of this place is left out of the current stage, if it is.
    fn left_out(self) -> Option<&'static str> {
        match self {
            Self::Host if is_emulated() => Some("runs on the host only"),
            Self::HostAndOldest if is_emulated() && stage() != OLDEST_KERNEL => {
                Some("runs on the host and the oldest kernel only")
            }
            Self::HostAndNewest if is_emulated() && stage() != NEWEST_KERNEL => {
                Some("runs on the host and the newest virtual machine only")
            }
            _ => None,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Case {
    name: &'static str,
    body: fn() -> Result<()>,
    needs: Vec<Need>,
    place: Place,
    exclusive: bool,
    timeout: Duration,
}

impl Case {
    /// A case that runs on every kernel, beside others, for up to 3 minutes.
    pub fn new(path: &'static str, body: fn() -> Result<()>) -> Self {
        let name = path.split_once("::").map_or(path, |(_crate, name)| name);
        let (needs, place) = (Vec::new(), Place::EveryKernel);
        Self { name, body, needs, place, exclusive: false, timeout: secs(180) }
    }

    /// Skips the case where `need` is not met.
    pub fn needs(mut self, need: Need) -> Self {
        self.needs.push(need);
        self
    }

    /// For cases that do not depend on the kernel: emulation is slow.
    pub fn host_only(self) -> Self {
        Self { place: Place::Host, ..self }
    }

    /// For slow cases that the host covers with tcx, and the oldest kernel with clsact and `fq`.
    pub fn host_and_oldest(self) -> Self {
        Self { place: Place::HostAndOldest, ..self }
    }

    /// For slow cases that depend on the pacer or the bond, and not on how hooks are attached.
    pub fn host_and_newest(self) -> Self {
        Self { place: Place::HostAndNewest, ..self }
    }

    /// Moves the case to the stage that has Kubernetes' programs.
    pub fn cluster(self) -> Self {
        Self { place: Place::Cluster, ..self }
    }

    /// No other case runs at the same time.
    pub fn exclusive(self) -> Self {
        Self { exclusive: true, ..self }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs in the sandbox, and gives its exit status.
    fn run_here(self) -> Result<i32> {
        sandbox::prepare()?;
        for need in &self.needs {
            let Err(missing) = need.probe() else { continue };
            eprint!("{missing}");
            if let Some(tool) = need.tool() {
                print!("{tool}");
                return Ok(NEEDS_TOOL);
            }
            return Ok(SKIPPED);
        }
        steal::start_counting();
        let (done, outcome) = mpsc::channel();
        thread::Builder::new()
            .name(self.name.to_owned())
            .spawn(move || done.send((self.body)()))?;
        match outcome.recv_timeout(self.timeout) {
            Ok(result) => result.map(|()| 0),
            Err(RecvTimeoutError::Timeout) => bail!("still running after {:?}", self.timeout),
            Err(RecvTimeoutError::Disconnected) => bail!("panicked"),
        }
    }

    fn run_in_sandbox(&self, show_output: bool) -> Result<Outcome> {
        if let Some(reason) = self.place.left_out() {
            return Ok(Outcome::Skipped { reason: reason.to_owned() });
        }
        let output = sandbox::command()?.env(CASE, self.name).stdin(Stdio::null()).output()?;
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        match output.status.code() {
            Some(0) if show_output => print!("{stdout}{stderr}"),
            Some(0) => {}
            Some(SKIPPED) => return Ok(Outcome::Skipped { reason: stderr }),
            Some(NEEDS_TOOL) => return Ok(Outcome::NeedsTool { tool: stdout, reason: stderr }),
            _ => bail!("{stdout}{stderr}({})", output.status),
        }
        Ok(Outcome::Passed)
    }

    fn into_trial(self, show_output: bool) -> Trial {
        static TURN: RwLock<()> = RwLock::new(());
        Trial::ignorable_test(self.name, move || {
            let _alone =
                self.exclusive.then(|| TURN.write().unwrap_or_else(PoisonError::into_inner));
            let _shared = (!self.exclusive).then(|| TURN.read());
            let start = Instant::now();
            let result = self.run_in_sandbox(show_output);
            report(self.name, &result, start.elapsed())?;
            Ok(match result? {
                Outcome::Passed => Completion::Completed,
                Outcome::Skipped { reason } | Outcome::NeedsTool { reason, .. } => {
                    Completion::ignored_with(reason)
                }
            })
        })
    }
}

/// Whether this is one of the virtual machines, which may be 20 times slower
/// than the host.
pub fn is_emulated() -> bool {
    !matches!(&*stage(), "host" | "cluster")
}

/// `host`, `cluster`, or the kernel of a virtual machine.
pub fn stage() -> String {
    env::var(STAGE).unwrap_or_else(|_| "host".to_owned())
}

pub fn main(mut cases: Vec<Case>) -> ! {
    if let Some(name) = env::var(CASE).ok().filter(|_| sandbox::is_inside()) {
        let case = cases.into_iter().find(|case| case.name == name);
        let status = case.ok_or_else(|| anyhow!("no case {name}")).and_then(Case::run_here);
        process::exit(status.unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            sandbox::print_logs();
            1
        }));
    }
    let cluster_stage = stage() == "cluster";
    cases.retain(|case| (case.place == Place::Cluster) == cluster_stage);
    cases.sort_by_key(|case| case.exclusive);
    // A machine that has crashed and started again goes on where it was.
    let done =
        env::var_os(REPORT).and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
    cases.retain(|case| !done.lines().any(|line| line.split(' ').next_back() == Some(case.name)));
    let mut args = Arguments::from_args();
    if stage() == "host" {
        // Most cases there wait far more than they compute.
        args.test_threads.get_or_insert(thread::available_parallelism().map_or(1, usize::from) + 1);
    }
    // The list tells `cargo xtask test` whether a machine is worth booting.
    cases.retain(|case| !(args.list && case.place.left_out().is_some()));
    let trials = cases.into_iter().map(|case| case.into_trial(args.nocapture)).collect();
    libtest_mimic::run(&args, trials).exit()
}

fn report(name: &str, result: &Result<Outcome>, took: Duration) -> Result<()> {
    let Some(path) = env::var_os(REPORT) else { return Ok(()) };
    let outcome = match result {
        Ok(Outcome::Passed) => "passed",
        Ok(Outcome::Skipped { .. }) => "skipped",
        Ok(Outcome::NeedsTool { tool, .. }) => &format!("needs:{tool}"),
        Err(_) => "failed",
    };
    // Appending is not atomic on a virtual machine's shared folder.
    static WRITER: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _writer = WRITER.lock();
    let line = format!("{outcome} {:.1} {name}\n", took.as_secs_f64());
    (File::options().create(true).append(true).open(path))
        .and_then(|mut file| file.write_all(line.as_bytes()))
        .context("write the report")
}
