//! What the end-to-end tests share: a world with no way out, stand-ins for remote services, and the real binary.

pub mod cluster;
pub mod feed;
pub mod fleet;
pub mod git_server;
pub mod identity_provider;
mod isolation;
pub mod models;
pub mod origin;
pub mod postgres;
mod process;
mod resolver;
pub mod sshd;
mod world;

use std::time::{Duration, Instant};

pub use isolation::{isolate, isolated};
pub use process::{Background, Done, Finish, Shell, binary, have, tool, tool_path};
pub use world::{ANTHROPIC, ANTHROPIC_KEY, MESSAGE, OPEN_SITE, ORIGIN, OTHER_KEY, PRIVATE, World};

/// Waits for something that another process does. The limit only keeps a broken test from hanging.
#[track_caller]
pub fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match look() {
            Some(found) => return found,
            None => assert!(Instant::now() < deadline, "gave up waiting for {what}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
