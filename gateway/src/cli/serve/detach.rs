//! `serve --detach`: the gateway runs as a child, and the command returns when that is ready.
//!
//! systemd's `ExecReload` needs this, since it waits for its command to end.

use std::{
    env,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::Command,
};

use anyhow::{Context, bail};

use crate::cli::output::tell;

/// Starts this same command again. The child's standard input is a socket, on which it says that it is ready.
pub fn start_child() -> anyhow::Result<u8> {
    let (mut own_end, childs_end) = UnixStream::pair()?;
    let mut child = Command::new(env::current_exe().context("cannot find this program's file")?)
        .args(env::args_os().skip(1))
        .arg("--is-detached")
        .stdin(OwnedFd::from(childs_end))
        .process_group(0)
        .spawn()
        .context("cannot start the gateway")?;
    if own_end.read_exact(&mut [0]).is_ok() {
        tell(format_args!("the gateway runs as process {}", child.id()));
        return Ok(0);
    }
    let status = child.wait()?;
    match status.code() {
        // It has said why.
        Some(1) => Ok(1),
        _ => bail!("the gateway ended before it was ready ({status})"),
    }
}

pub fn tell_parent() {
    let told = io::stdin().as_fd().try_clone_to_owned().and_then(|socket| UnixStream::from(socket).write_all(b"\n"));
    if let Err(error) = told {
        tracing::warn!("cannot tell the command that started this gateway that it is ready: {error}");
    }
}
