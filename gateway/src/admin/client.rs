//! The CLI's way to a running gateway's admin API.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http::{
    Method, Request, Response, StatusCode,
    header::{CONNECTION, CONTENT_TYPE, HOST, UPGRADE},
};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::UnixStream;

/// The value of `Upgrade` for a connection that becomes an airlock's.
pub(super) const AIRLOCK_PROTOCOL: &str = "keyweir-airlock";

/// The gateway's answer to a call that it did not carry out.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    pub status: StatusCode,
    pub message: String,
}

pub fn socket_path(state: &Path) -> PathBuf {
    state.join("admin.sock")
}

/// Whether a `keyweir serve` listens in the directory. A killed one leaves its socket behind.
pub fn has_gateway(state: &Path) -> bool {
    std::os::unix::net::UnixStream::connect(socket_path(state)).is_ok()
}

pub async fn call<T: DeserializeOwned>(
    socket: &Path,
    method: Method,
    route: &str,
    body: Option<Value>,
) -> anyhow::Result<T> {
    let answer = json_of(send(socket, method, route, body).await?).await?;
    serde_json::from_value(answer).context("the gateway's answer is of an unknown form")
}

/// Like [`call`], for a caller that reads the answer as it streams.
pub async fn send(
    socket: &Path,
    method: Method,
    route: &str,
    body: Option<Value>,
) -> anyhow::Result<Response<Incoming>> {
    let body = Full::new(body.map(|body| Bytes::from(body.to_string())).unwrap_or_default());
    let request =
        Request::builder().method(method).uri(route).header(HOST, "keyweir").header(CONTENT_TYPE, "application/json");
    exchange(socket, request.body(body)?).await
}

/// Calls a route that turns the connection into an airlock's, and returns the connection.
pub async fn upgrade_to_airlock(socket: &Path, route: &str) -> anyhow::Result<UnixStream> {
    let request = Request::post(route).header(HOST, "keyweir");
    let request = request.header(CONNECTION, "upgrade").header(UPGRADE, AIRLOCK_PROTOCOL).body(Full::default())?;
    let upgraded = hyper::upgrade::on(exchange(socket, request).await?).await?;
    let parts = upgraded.downcast::<TokioIo<UnixStream>>();
    Ok(parts.map_err(|_| anyhow!("the connection is not a Unix socket"))?.io.into_inner())
}

async fn exchange(socket: &Path, request: Request<Full<Bytes>>) -> anyhow::Result<Response<Incoming>> {
    let stream = UnixStream::connect(socket).await.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("{} is closed to you; run this as the gateway's user", socket.display()),
        _ => anyhow!(
            "no gateway answers at {}; start `keyweir serve`, or name its `--state-dir`: {error}",
            socket.display()
        ),
    })?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let reply = sender.send_request(request).await?;
    let status = reply.status();
    if !status.is_success() && status != StatusCode::SWITCHING_PROTOCOLS {
        let answer = json_of(reply).await?;
        let message = answer["error"].as_str().map_or_else(|| format!("the gateway answered {status}"), str::to_owned);
        return Err(Rejection { status, message }.into());
    }
    Ok(reply)
}

async fn json_of(reply: Response<Incoming>) -> anyhow::Result<Value> {
    Ok(serde_json::from_slice(&reply.collect().await?.to_bytes()).unwrap_or_default())
}
