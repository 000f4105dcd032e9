//! A client whose sockets are made in a running session's network, for what curl cannot be made to send.

use std::{fs::File, io, net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use keyweir_tests::{Shell, World};
use nix::sched::{CloneFlags, setns};
use parking_lot::Mutex;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

pub type Body = BoxBody<Bytes, io::Error>;

pub const H1: Version = Version::HTTP_11;
pub const H2: Version = Version::HTTP_2;
/// A provider with a credential, so its replies are scrubbed.
pub const KEYED: &str = "[providers.keyed]\nhosts = ['keyed.test', 'h1.keyed.test']\nallow = ['* /**']\n\
                         secret = 'env:OTHER_KEY'\ninject = ['bearer']\nenv = ['TOKEN']\n";

pub struct Workload {
    pub shell: Mutex<Shell>,
    network: File,
    authority: String,
}

pub struct Client {
    sender: Sender,
    host: String,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

/// Starts a session under `configuration`, and runs `test` beside it. The time limit only ends a broken test.
pub fn session(world: &World, configuration: &str, test: impl AsyncFnOnce(&Workload)) {
    world.configure(configuration);
    beside(world, world.workload(), test);
}

/// Gives the shell back. Dropping it kills its gateway.
pub fn beside(world: &World, mut shell: Shell, test: impl AsyncFnOnce(&Workload)) -> Shell {
    let name = shell.sh("readlink /proc/self/ns/net").ok();
    let mut links = std::fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path().join("ns/net"));
    let link = links.find(|link| link.read_link().is_ok_and(|target| target.as_os_str() == name.trim())).unwrap();
    let authority = shell.sh("cat $NODE_EXTRA_CA_CERTS").ok();
    let workload = Workload { shell: shell.into(), network: File::open(link).unwrap(), authority };
    let limited = async { tokio::time::timeout(Duration::from_secs(300), test(&workload)).await };
    world.runtime.block_on(limited).expect("the test does not hang");
    workload.shell.into_inner()
}

impl Workload {
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.shell.lock().sh(script).ok()
    }

    pub fn variable(&self, name: &str) -> String {
        self.sh(&format!("printf %s \"${name}\""))
    }

    /// The status and the reason of a refusal, as in `403 host_not_allowed`, or just `200`.
    #[track_caller]
    pub fn verdict(&self, curl_arguments: &str) -> String {
        let curl = "curl -sS -g --path-as-is -o /dev/null -w '%{http_code} %header{x-keyweir-reason}'";
        self.sh(&format!("{curl} {curl_arguments}")).trim().into()
    }

    pub fn tcp(&self, host: &str, port: u16) -> TcpStream {
        let found = self.sh(&format!("getent ahostsv4 {host}"));
        let address: IpAddr = found.split_whitespace().next().unwrap().parse().unwrap();
        #[expect(clippy::disallowed_methods, reason = "this is the workload's side")]
        let connect = || {
            setns(&self.network, CloneFlags::CLONE_NEWNET).unwrap();
            std::net::TcpStream::connect((address, port)).unwrap()
        };
        let stream = std::thread::scope(|scope| scope.spawn(connect).join().unwrap());
        stream.set_nonblocking(true).unwrap();
        stream.set_nodelay(true).unwrap();
        TcpStream::from_std(stream).unwrap()
    }

    pub fn connector(&self, version: Version) -> TlsConnector {
        connector(&self.authority, version)
    }

    pub async fn tls(&self, host: &str, version: Version) -> TlsStream<TcpStream> {
        self.connector(version).connect(host.to_owned().try_into().unwrap(), self.tcp(host, 443)).await.unwrap()
    }

    pub async fn client(&self, host: &str, version: Version) -> Client {
        Client::over(self.tls(host, version).await, host, version).await
    }
}

pub fn connector(authority: &str, version: Version) -> TlsConnector {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
    let builder = ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let mut config = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![if version == H2 { "h2" } else { "http/1.1" }.into()];
    Arc::new(config).into()
}

impl Client {
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        host: &str,
        version: Version,
    ) -> Self {
        let sender = if version == H2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection);
            Sender::Http2(sender)
        } else {
            let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection);
            Sender::Http1(sender)
        };
        Self { sender, host: host.into() }
    }

    /// Another handle on the same HTTP/2 connection.
    pub fn share(&self) -> Self {
        let Sender::Http2(sender) = &self.sender else { panic!("HTTP/1.1 has one request at a time") };
        Self { sender: Sender::Http2(sender.clone()), host: self.host.clone() }
    }

    /// `line` is a method and a path. Returns with the reply's head.
    pub async fn start(&mut self, line: &str, headers: &[(&str, &str)], body: Body) -> Response<Incoming> {
        self.try_start(line, headers, body).await.unwrap()
    }

    pub async fn try_start(
        &mut self,
        line: &str,
        headers: &[(&str, &str)],
        body: Body,
    ) -> hyper::Result<Response<Incoming>> {
        let (method, path) = line.split_once(' ').unwrap();
        let request = headers
            .iter()
            .fold(Request::builder().method(method), |head, (name, value)| head.header(*name, value.as_bytes()));
        match &mut self.sender {
            Sender::Http1(sender) => {
                sender.ready().await.expect("the connection is still open");
                sender.send_request(request.uri(path).header("host", &self.host).body(body).unwrap()).await
            }
            Sender::Http2(sender) => {
                sender.send_request(request.uri(format!("https://{}{path}", self.host)).body(body).unwrap()).await
            }
        }
    }

    pub async fn send(&mut self, line: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Answer {
        Answer::read(self.start(line, headers, whole(body)).await).await
    }

    pub async fn get(&mut self, path: &str) -> Answer {
        self.send(&format!("GET {path}"), &[], "").await
    }
}

impl Answer {
    pub async fn read(reply: Response<Incoming>) -> Self {
        let (head, body) = reply.into_parts();
        let body = body.collect().await.unwrap();
        let trailers = body.trailers().cloned().unwrap_or_default();
        Self { status: head.status.as_u16(), headers: head.headers, body: body.to_bytes(), trailers }
    }

    /// As [`Workload::verdict`].
    pub fn verdict(&self) -> String {
        let reason = self.headers.get("x-keyweir-reason").map_or("", |reason| reason.to_str().unwrap());
        format!("{} {reason}", self.status).trim().into()
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }
}

pub fn whole(body: impl Into<Bytes>) -> Body {
    Full::new(body.into()).map_err(|never| match never {}).boxed()
}

/// The next `length` bytes of a body, in however many pieces they come.
pub async fn next_bytes(body: &mut Incoming, length: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < length {
        bytes.extend(body.frame().await.unwrap().unwrap().into_data().unwrap());
    }
    bytes
}

/// Up to and with the empty line; less if the stream ends first.
pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n")
        && let Ok(byte) = stream.read_u8().await
    {
        head.push(byte.into());
    }
    head
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), bytes: impl AsRef<[u8]>) {
    stream.write_all(bytes.as_ref()).await.unwrap();
    stream.flush().await.unwrap();
}

/// What comes until the stream ends, in whatever way it does.
pub async fn read_rest(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut rest = Vec::new();
    let _ = stream.read_to_end(&mut rest).await;
    String::from_utf8_lossy(&rest).into()
}
