//! keyweir's standard error, which `run` and `docker` share with their command.
//!
//! A program that draws its own screen takes the terminal out of line mode. While it does, keyweir's lines are held
//! back, and a request that waits for approval is announced by the bell and the window's title, which draw nothing.

pub mod printer;

use std::{
    collections::VecDeque,
    io::{self, IsTerminal, Write},
    thread,
    time::Duration,
};

use nix::sys::termios::{LocalFlags, tcgetattr};
use parking_lot::Mutex;

use self::printer::print;

/// Marks the log's line for a [`Notice`], which shows wherever warnings do, but is none.
pub const NOTICE_TARGET: &str = "keyweir::notice";
/// Past this many, the oldest held lines are dropped.
const MAX_HELD_LINES: usize = 200;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// xterm's controls that save and restore the window's title.
const SAVE_TITLE: &str = "\x1b[22;2t";
const RESTORE_TITLE: &str = "\x1b[23;2t";
/// Sets the title, and rings the bell.
const ALERT: &str = "\x1b]2;keyweir: a request needs approval, see `keyweir approvals`\x1b\\\x07";

static STATE: Mutex<State> =
    Mutex::new(State { is_shared: false, held: VecDeque::new(), is_watched: false, alerts: 0 });

struct State {
    /// Whether a command may be using the terminal.
    is_shared: bool,
    held: VecDeque<Vec<u8>>,
    /// Whether a thread waits to print the held lines.
    is_watched: bool,
    /// How many [`Notice`]s have changed the title.
    alerts: usize,
}

/// Standard error. Each write must be whole lines.
pub struct Stderr;

/// Holds lines back from a full-screen program for as long as it lives, and then prints them.
pub struct Sharing(());

/// Tells the user that something waits, until it is dropped.
pub struct Notice {
    /// The line, if it was held back. It is not worth printing once the wait is over.
    held_line: Option<Vec<u8>>,
}

impl Sharing {
    pub fn start() -> Self {
        STATE.lock().is_shared = io::stderr().is_terminal();
        Self(())
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        let mut state = STATE.lock();
        state.is_shared = false;
        state.print_held();
    }
}

impl Notice {
    pub fn show(text: &str) -> Self {
        let mut state = STATE.lock();
        if !state.is_screen_in_use() {
            drop(state);
            tracing::warn!(target: NOTICE_TARGET, "{text}");
            return Self { held_line: None };
        }
        let line = format!("keyweir: {text}\n").into_bytes();
        state.hold(line.clone());
        let save = if state.alerts == 0 { SAVE_TITLE } else { "" };
        state.alerts += 1;
        print([save, ALERT].concat().as_bytes());
        Self { held_line: Some(line) }
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        let Some(line) = &self.held_line else { return };
        let mut state = STATE.lock();
        state.held.retain(|held| held != line);
        state.alerts -= 1;
        if state.alerts == 0 {
            print(RESTORE_TITLE.as_bytes());
        }
    }
}

impl Write for Stderr {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        let mut state = STATE.lock();
        if state.is_screen_in_use() {
            state.hold(lines.into());
        } else {
            state.print_held();
            print(lines);
        }
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        printer::flush();
        Ok(())
    }
}

impl State {
    fn is_screen_in_use(&self) -> bool {
        let line_mode = LocalFlags::ICANON | LocalFlags::ECHO;
        self.is_shared && tcgetattr(io::stderr()).is_ok_and(|settings| !settings.local_flags.contains(line_mode))
    }

    fn hold(&mut self, line: Vec<u8>) {
        if self.held.len() == MAX_HELD_LINES {
            self.held.pop_front();
        }
        self.held.push_back(line);
        // Without the thread, the lines are still printed at the end.
        self.is_watched = self.is_watched || thread::Builder::new().spawn(print_when_free).is_ok();
    }

    fn print_held(&mut self) {
        self.held.drain(..).for_each(|line| print(&line));
    }
}

/// A terminal does not announce a change of its mode, so this polls.
fn print_when_free() {
    loop {
        thread::sleep(POLL_INTERVAL);
        let mut state = STATE.lock();
        if state.held.is_empty() || !state.is_screen_in_use() {
            state.print_held();
            state.is_watched = false;
            return;
        }
    }
}
