//! Running a made-up frame through a stub, and so through its program.

use anyhow::{Context, Result, ensure};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions, Xdp};
use aya_obj::programs::XdpAttachType;
use weir_api::names::Mac;
use weir_dataplane::bond::XDP_PROGRAM;
use weir_tests::cores;

use super::{
    Method, ROUNDS, Timing,
    loaded::{Stub, read_again},
};

const RUNS_IN_A_ROUND: u32 = 10_000;
/// In one [`Stub::time`].
pub const RUNS: u64 = ROUNDS as u64 * RUNS_IN_A_ROUND as u64;

/// 64 bytes of UDP.
pub struct Frame {
    pub to: Mac,
    pub from: Mac,
}

#[derive(Debug, Clone, Copy)]
pub enum Verdict {
    /// On to the next program, or to the stack.
    Next,
    Drop,
    Redirect,
}

impl Default for Frame {
    /// Between two strangers.
    fn default() -> Self {
        Self { to: Mac([2; 6]), from: Mac([6; 6]) }
    }
}

impl Frame {
    pub fn to(to: Mac) -> Self {
        Self { to, ..Self::default() }
    }

    pub fn from(from: Mac) -> Self {
        Self { from, ..Self::default() }
    }

    fn bytes(&self) -> Vec<u8> {
        let ipv4 = [0x45, 0, 0, 92, 0, 0, 0, 0, 64, 17, 0, 0, 198, 18, 0, 2, 198, 19, 0, 2];
        let udp = [1, 1, 1, 1, 0, 72, 0, 0];
        [&self.to.0[..], &self.from.0, &[8, 0], &ipv4, &udp, &[0; 64]].concat()
    }
}

impl Verdict {
    /// `TC_ACT_*`, and `XDP_*`.
    const fn codes(self) -> (u32, u32) {
        match self {
            Self::Next => (u32::MAX, 2),
            Self::Drop => (2, 1),
            Self::Redirect => (7, 4),
        }
    }
}

/// A TC stub that is kept open, for frames that differ from run to run.
pub struct Classifier(SchedClassifier);

impl Classifier {
    pub fn of(stub: Stub<'_>) -> Result<Self> {
        let info = read_again(stub.info.id())?;
        Ok(Self(SchedClassifier::from_program_info(info, stub.program.into())?))
    }

    /// Runs a frame that must be passed on, and returns the nanoseconds that it took.
    pub fn pass(&self, frame: &[u8]) -> Result<f64> {
        let options = TestRunOptions { data_in: Some(frame), repeat: 1, ..TestRunOptions::new() };
        let result = self.0.test_run(options)?;
        ensure!(result.return_value == Verdict::Next.codes().0, "got {}", result.return_value);
        Ok(result.duration.as_nanos() as f64)
    }
}

impl Stub<'_> {
    /// Fails on another verdict, which would mean that another path was timed.
    pub fn time(self, case: &'static str, frame: &Frame, verdict: Verdict) -> Result<Timing> {
        let core = *cores::allowed()?.last().context("no CPU to run on")?;
        let round = |_| self.run(frame, verdict, RUNS_IN_A_ROUND).context(case);
        let nanos = cores::on(core, || (0..ROUNDS).map(round).collect())?;
        Ok(Timing { program: self.program, case, method: Method::TestRun, nanos })
    }

    /// The mean of `repeat` runs, in nanoseconds.
    pub fn run(self, frame: &Frame, verdict: Verdict, repeat: u32) -> Result<f64> {
        let (bytes, (tc, xdp)) = (frame.bytes(), verdict.codes());
        let options = TestRunOptions { data_in: Some(&bytes), repeat, ..TestRunOptions::new() };
        let (info, name) = (read_again(self.info.id())?, self.program);
        let (result, wanted) = if name == XDP_PROGRAM {
            let stub = Xdp::from_program_info(info, name.into(), XdpAttachType::Interface)?;
            (stub.test_run(options)?, xdp)
        } else {
            (SchedClassifier::from_program_info(info, name.into())?.test_run(options)?, tc)
        };
        let found = result.return_value;
        ensure!(found == wanted, "{name} returned {found}, which is not {verdict:?}");
        Ok(result.duration.as_nanos() as f64)
    }
}
