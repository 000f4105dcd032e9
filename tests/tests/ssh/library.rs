//! What a client library may send, and OpenSSH's client never does.

use std::sync::Arc;

use russh::{ChannelMsg, client, keys::PublicKeyOrCertificate};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::*;

/// Holds the public key that the session has published.
struct Client(String);

impl client::Handler for Client {
    type Error = russh::Error;

    async fn check_server_key(&mut self, shown: &PublicKeyOrCertificate) -> Result<bool, russh::Error> {
        Ok(self.0.contains(&shown.public_key().to_openssh().unwrap()))
    }
}

/// Logs in with a password, through the proxy on a new session's socket.
async fn log_in(world: &World) -> client::Handle<Client> {
    let known_hosts =
        host(world, "keyweir session create task --socket task.sock >&2; keyweir session known-hosts task");
    let mut stream = UnixStream::connect(world.path("task.sock")).await.unwrap();
    stream.write_all(b"CONNECT box.test:22 HTTP/1.1\r\nHost: box.test:22\r\n\r\n").await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap());
    }
    let mut client = client::connect_stream(Arc::default(), stream, Client(known_hosts)).await.unwrap();
    assert!(client.authenticate_password("anyone", "made-up").await.unwrap().success());
    client
}

#[test]
fn a_command_gets_all_its_input_though_its_client_closes_at_once() {
    isolated(|world| {
        let _sshd = start(world, "commands = ['dd of=*']");
        let _gateway = world.serve();
        let _client = world.runtime.block_on(async {
            let client = log_in(world).await;
            // The first makes the login, so that the second does not race with it.
            for name in ["first", "second"] {
                let mut channel = client.channel_open_session().await.unwrap();
                channel.exec(false, format!("dd of={name}")).await.unwrap();
                channel.data_bytes(vec![b'a'; 300_000]).await.unwrap();
                if name == "first" {
                    channel.eof().await.unwrap();
                    while channel.wait().await.is_some() {}
                }
                channel.close().await.unwrap();
            }
            // The connection stays open. Returned bare, it would look like a future that was not awaited.
            Some(client)
        });
        until("the input", || (fs::metadata(world.path("server/second")).ok()?.len() == 300_000).then_some(()));
    });
}

#[test]
fn input_that_comes_before_its_command_reaches_it_or_is_refused() {
    isolated(|world| {
        let _sshd = start(world, "commands = ['wc -c']");
        let _gateway = world.serve();
        world.runtime.block_on(async {
            let client = log_in(world).await;
            for (length, expected) in [(0, "0\n"), (100_000, "100000\n"), (600_000, "at most 512 KiB of input")] {
                let mut channel = client.channel_open_session().await.unwrap();
                channel.data(&vec![b'a'; length][..]).await.unwrap();
                channel.eof().await.unwrap();
                channel.exec(false, "wc -c").await.unwrap();
                let mut output = Vec::new();
                while let Some(message) = channel.wait().await {
                    if let ChannelMsg::Data { data } | ChannelMsg::ExtendedData { data, .. } = message {
                        output.extend(data);
                    }
                }
                assert_has(&String::from_utf8(output).unwrap(), expected);
            }
        });
        world.record(json!({ "event": "response", "reason": "too_large" }));
    });
}

#[test]
fn a_second_command_on_a_channel_is_dropped_and_extended_data_ends_the_connection() {
    isolated(|world| {
        let _sshd = start(world, "commands = ['cat']");
        let _gateway = world.serve();
        world.runtime.block_on(async {
            let client = log_in(world).await;
            let mut channel = client.channel_open_session().await.unwrap();
            channel.exec(false, "cat").await.unwrap();
            channel.exec(false, "touch made").await.unwrap();
            channel.data_bytes("hello").await.unwrap();
            while !matches!(channel.wait().await.unwrap(), ChannelMsg::Data { .. }) {}

            channel.extended_data_bytes(1, "odd").await.unwrap();
            while channel.wait().await.is_some() {}
        });
        world.record(json!({ "event": "connection", "reason": "unreadable_body" }));
        assert!(!world.path("server/made").exists());
    });
}
