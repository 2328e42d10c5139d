//! Waiting while a key may end the wait.

use std::{
    io::{self, IsTerminal},
    os::fd::AsFd,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{Signal, raise},
        termios::{self, LocalFlags, SetArg, SpecialCharacterIndices as Index, Termios},
    },
    unistd::{getpgrp, read, tcgetpgrp},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waited {
    Whole,
    Quit,
}

/// Has a terminal pass on each key at once, and puts its settings back when it is dropped.
struct Keyboard(Termios);

/// A program in a pipe or in the background leaves the terminal alone. So does any between two
/// waits, where Ctrl-C must still end a request that hangs.
pub fn wait(span: Duration) -> Result<Waited> {
    if !io::stdout().is_terminal() || tcgetpgrp(io::stdin()) != Ok(getpgrp()) {
        thread::sleep(span);
        return Ok(Waited::Whole);
    }
    Keyboard::open()?.wait(span)
}

impl Keyboard {
    fn open() -> Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut keys = saved.clone();
        keys.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
        // Ctrl-C comes as a key, since the signal would leave the terminal like this.
        keys.control_chars[Index::VINTR as usize] = termios::_POSIX_VDISABLE;
        keys.control_chars[Index::VMIN as usize] = 1;
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &keys)?;
        Ok(Self(saved))
    }

    fn wait(self, span: Duration) -> Result<Waited> {
        let (stdin, end) = (io::stdin(), Instant::now() + span);
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let mut ready = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
            match poll(&mut ready, PollTimeout::try_from(left)?) {
                Ok(0) => break,
                Err(Errno::EINTR) => continue,
                other => other?,
            };
            let mut key = [0];
            if read(&stdin, &mut key)? == 0 || key.eq_ignore_ascii_case(b"q") {
                return Ok(Waited::Quit);
            }
            if key[0] == self.0.control_chars[Index::VINTR as usize] {
                drop(self);
                raise(Signal::SIGINT)?;
                return Ok(Waited::Quit);
            }
        }
        Ok(Waited::Whole)
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        // It fails only for a terminal that has gone.
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
