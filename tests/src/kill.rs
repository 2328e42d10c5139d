//! Killing a process just before its Nth change to the system, by tracing its
//! system calls, so that the product needs no hooks for crash tests.

#![expect(unsafe_code, reason = "ptrace")]

use std::{
    fs::{self, File},
    mem,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, anyhow};
use nix::{
    errno::Errno,
    sys::{
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

#[derive(Debug)]
pub struct Trap {
    tracer: JoinHandle<Result<bool>>,
    disarmed: Arc<AtomicBool>,
}

impl Trap {
    /// Lets the threads that `process` has now make `steps` changes, and kills it before the next.
    pub fn set(process: Pid, steps: usize) -> Result<Self> {
        let mut seen = 0;
        Self::new(process, 0, move || {
            seen += 1;
            Ok(seen > steps)
        })
    }

    /// Kills `process` before the first change at which `is_due`, in any thread that it has
    /// or starts.
    pub fn when(
        process: Pid,
        is_due: impl FnMut() -> Result<bool> + Send + 'static,
    ) -> Result<Self> {
        Self::new(process, libc::PTRACE_O_TRACECLONE, is_due)
    }

    fn new(
        process: Pid,
        options: libc::c_int,
        is_due: impl FnMut() -> Result<bool> + Send + 'static,
    ) -> Result<Self> {
        let (disarmed, (ready, set)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let flag = disarmed.clone();
        // When this thread ends, the kernel lets go of all that it traces.
        let tracer = thread::spawn(move || {
            for thread in fs::read_dir(format!("/proc/{process}/task"))? {
                let thread = Pid::from_raw(thread?.file_name().to_string_lossy().parse()?);
                let options = (options | libc::PTRACE_O_TRACESYSGOOD) as usize;
                match ptrace(libc::PTRACE_SEIZE, thread, options)
                    .and_then(|()| ptrace(libc::PTRACE_INTERRUPT, thread, 0))
                {
                    Err(Errno::ESRCH) => {}
                    other => other.context("trace a thread")?,
                }
            }
            ready.send(())?;
            trace(process, is_due, &flag)
        });
        let trap = Self { tracer, disarmed };
        match set.recv() {
            Ok(()) => Ok(trap),
            Err(_) => Err(trap.wait().err().unwrap_or_else(|| anyhow!("the tracer ended"))),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.tracer.is_finished()
    }

    /// Ends the tracing at the process's next system call.
    pub fn disarm(&self) {
        self.disarmed.store(true, Ordering::SeqCst);
    }

    /// Whether the process was killed.
    pub fn wait(self) -> Result<bool> {
        self.tracer.join().map_err(|_| anyhow!("the tracer panicked"))?
    }
}

fn ptrace(request: libc::c_uint, thread: Pid, data: usize) -> nix::Result<()> {
    // SAFETY: the requests made here take `data` as a number, not as a pointer.
    Errno::result(unsafe { libc::ptrace(request, thread.as_raw(), 0usize, data) }).map(drop)
}

fn trace(
    process: Pid,
    mut is_due: impl FnMut() -> Result<bool>,
    disarmed: &AtomicBool,
) -> Result<bool> {
    loop {
        let status = waitpid(None, Some(WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD))?;
        let (thread, signal) = match status {
            WaitStatus::PtraceSyscall(thread) => (thread, 0),
            WaitStatus::PtraceEvent(thread, ..) => (thread, 0),
            WaitStatus::Stopped(thread, signal) => (thread, signal as usize),
            _ => continue,
        };
        match entering(thread) {
            _ if disarmed.load(Ordering::SeqCst) => return Ok(false),
            Some((libc::SYS_exit_group, _)) => return Ok(false),
            Some((call, arguments)) if is_change(thread, call, arguments) && is_due()? => {
                kill(process, Signal::SIGKILL)?;
                return Ok(true);
            }
            _ => {}
        }
        ptrace(libc::PTRACE_SYSCALL, thread, signal)?;
    }
}

/// The system call that a stopped thread is about to make.
fn entering(thread: Pid) -> Option<(libc::c_long, [u64; 6])> {
    // SAFETY: the struct is plain numbers; the kernel writes at most its size,
    // and `op` says which member of its union.
    unsafe {
        let mut info: libc::ptrace_syscall_info = mem::zeroed();
        let request = libc::PTRACE_GET_SYSCALL_INFO;
        libc::ptrace(request, thread.as_raw(), size_of_val(&info), &raw mut info);
        (info.op == libc::PTRACE_SYSCALL_INFO_ENTRY)
            .then_some((info.u.entry.nr as libc::c_long, info.u.entry.args))
    }
}

fn is_change(thread: Pid, call: libc::c_long, arguments: [u64; 6]) -> bool {
    /// Update, delete, pin, attach, and create, update or detach a link.
    const BPF_CHANGES: [u64; 7] = [2, 3, 6, 8, 28, 29, 34];
    match call {
        libc::SYS_bpf => BPF_CHANGES.contains(&arguments[0]),
        libc::SYS_sendto => !is_netlink_query(thread, arguments[1], arguments[2]),
        libc::SYS_write => fs::read_link(format!("/proc/{thread}/fd/{}", arguments[0]))
            .is_ok_and(|path| path.is_absolute() && !path.starts_with(crate::sandbox::LOGS)),
        // The second clone of an IPAM call catches the plugin while it runs.
        libc::SYS_clone | libc::SYS_clone3 => true,
        libc::SYS_renameat2 | libc::SYS_unlinkat | libc::SYS_mkdirat | libc::SYS_fsync => true,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rename | libc::SYS_unlink | libc::SYS_mkdir | libc::SYS_rmdir => true,
        #[cfg(target_arch = "aarch64")]
        libc::SYS_renameat => true,
        _ => false,
    }
}

/// rtnetlink's types come in fours: new, delete, get and set.
fn is_netlink_query(thread: Pid, buffer: u64, len: u64) -> bool {
    let mut header = [0; 6];
    let memory = File::open(format!("/proc/{thread}/mem"));
    memory.and_then(|memory| memory.read_exact_at(&mut header, buffer)).is_ok()
        && header[..4] == (len as u32).to_ne_bytes()
        && u16::from_ne_bytes([header[4], header[5]]) % 4 == 2
}
